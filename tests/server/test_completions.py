"""Raw completions, the tokenizer's endpoints, and the list of models."""

import openai
import pytest

from paceline import SamplingParams
from support.servers import MODEL, RAW_COMPLETIONS, reciting
from support.tiny import EOS

pytestmark = RAW_COMPLETIONS


def complete(served, prompt, **fields):
    return served.client.completions.create(model=MODEL, prompt=prompt, max_tokens=16, **fields)


@pytest.mark.parametrize("prompt", ["Once", [5, 6, 7], ["Once", "Twice"], [[5, 6, 7], [8]]])
def test_prompts_are_text_or_tokens_alone_or_in_batches(both, plain, prompt):
    expected = plain.generate(prompt, SamplingParams(max_tokens=16))
    for served in both:
        reply = complete(served, prompt)
        assert [choice.text for choice in reply.choices] == [each.text for each in expected]
        assert reply.usage.prompt_tokens == sum(len(each.prompt_token_ids) for each in expected)
        assert reply.usage.completion_tokens == sum(len(each.token_ids) for each in expected)


def test_a_batchs_choices_come_prompt_by_prompt_as_each_would_alone(with_draft):
    fields = {"n": 2, "seed": 1, "temperature": 1.0, "echo": True}
    alone = [c.text for p in ("One", "Two") for c in complete(with_draft, p, **fields).choices]
    streamed = [""] * 4
    for chunk in complete(with_draft, ["One", "Two"], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == alone
    assert [text[:3] for text in alone] == ["One", "One", "Two", "Two"]
    assert len(set(alone)) == 4


def test_log_probabilities_have_the_older_shape_whole_or_streamed(both, plain):
    [expected] = plain.generate("Once", SamplingParams(max_tokens=16, logprobs=3))
    rows = list(zip(expected.token_ids, expected.logprobs, strict=True))
    for served in both:
        whole = complete(served, "Once", logprobs=3)
        openai.types.Completion.model_validate(whole.to_dict(), strict=True)
        logprobs = whole.choices[0].logprobs
        assert logprobs.token_logprobs == [row[token] for token, row in rows]
        for spelling, top, (token, row) in zip(
            logprobs.tokens, logprobs.top_logprobs, rows, strict=True
        ):
            assert top[spelling] == row[token]
            assert sorted(top.values()) == sorted(row.values())
        parts = [c.choices[0].logprobs for c in complete(served, "Once", logprobs=3, stream=True)]
        for name, values in logprobs:
            assert [value for part in parts for value in getattr(part, name)] == values


def test_an_echoed_prompt_has_log_probabilities_whole_or_streamed(with_draft, plain):
    prompts, fields = ["Once upon", "a"], {"echo": True, "logprobs": 1}
    expected = plain.generate(prompts, SamplingParams(max_tokens=16, logprobs=1, prompt_logprobs=1))
    choices = complete(with_draft, prompts, **fields).choices
    for prompt, choice, own in zip(prompts, choices, expected, strict=True):
        tokens, rows = own.prompt_token_ids + own.token_ids, own.prompt_logprobs + own.logprobs
        found = choice.logprobs
        assert found.token_logprobs == [r and r[t] for t, r in zip(tokens, rows, strict=True)]
        assert [top and max(top.values()) for top in found.top_logprobs] == [
            row and max(row.values()) for row in rows
        ]
        assert found.tokens[: len(prompt)] == list(prompt)
        assert found.text_offset[: len(prompt) + 1] == list(range(len(prompt) + 1))
    parts = [c.choices[0].logprobs for c in complete(with_draft, prompts[0], stream=True, **fields)]
    for name, values in choices[0].logprobs:
        assert [value for part in parts for value in getattr(part, name)] == values


def test_offsets_count_characters_and_half_characters_are_spelled_as_bytes(serve, plain):
    [choice] = complete(serve(reciting(plain, "aé!", len("Once"))), "Once", logprobs=0).choices
    assert choice.text == "aé!"
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "!", "<|im_end|>"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 3]


def test_text_survives_tokenizing_and_detokenizing(with_draft):
    counted = with_draft.http.post("/tokenize", json={"prompt": "hé<|im_end|>"}).json()
    assert counted == {"count": 4, "max_model_len": 1024, "tokens": [*"hé".encode(), EOS]}
    text = with_draft.http.post("/detokenize", json={"tokens": counted["tokens"]}).json()
    assert text == {"prompt": "hé<|im_end|>"}


def test_the_model_is_listed_under_each_of_its_names(serve, plain):
    client = serve(plain, model_names=["org/first", "second"]).client
    first, second = client.models.list()
    assert (first.id, second.id) == ("org/first", "second")
    assert (first.max_model_len, first.weight_format, first.device) == (1024, "f32", "cpu")
    assert first.draft == "none"
    assert client.models.retrieve("org/first") == first
    assert client.completions.create(model="second", prompt="a", max_tokens=1).model == "second"
    with pytest.raises(openai.NotFoundError, match="org/first") as caught:
        client.completions.create(model="third", prompt="a")
    assert (caught.value.code, caught.value.param) == ("model_not_found", "model")
