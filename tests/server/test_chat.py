"""The official client's chat completions. Each is asked with a draft and without."""

import dataclasses

import openai
import pytest

from paceline import SamplingParams
from paceline.outputs import Stats
from support.servers import MODEL, events_of
from support.tiny import EOS, TURN_START

HELLO = [{"role": "user", "content": "Hello there"}]

SAMPLING = [
    {},
    {"temperature": 0.9, "seed": 3},
    {"temperature": 1.2, "seed": 4, "top_p": 0.8, "top_k": 20},
    {"temperature": 1.0, "seed": 5, "min_p": 0.3},
    {"presence_penalty": 1.5, "frequency_penalty": 0.5},
    {"repetition_penalty": 1.8},
    {"logit_bias": {65: 4.0}},
    {"logit_bias": {EOS: 100.0}, "min_tokens": 7},
    {"logit_bias": {EOS: 100.0}, "ignore_eos": True},
    {"stop_token_ids": list(range(32))},
    {"stop": list("abcdefghijklm")},
]


def ask(served, messages=HELLO, stream=False, **fields):
    fields = {"max_tokens": 24, "return_token_ids": True} | fields
    return served.client.chat.completions.create(
        model=MODEL, messages=messages, stream=stream, extra_body=fields
    )


@pytest.mark.parametrize("fields", SAMPLING, ids=lambda fields: "+".join(fields) or "greedy")
def test_a_reply_is_the_librarys_whole_or_streamed_with_a_draft_or_without(both, plain, fields):
    [expected] = plain.chat(HELLO, SamplingParams(max_tokens=24, **fields))
    for served in both:
        [choice] = ask(served, **fields).choices
        assert choice.token_ids == expected.token_ids
        assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
        assert choice.finish_reason == expected.finish_reason

        parts = [chunk.choices[0] for chunk in ask(served, stream=True, **fields)]
        assert "".join(part.delta.content or "" for part in parts) == expected.text
        assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
        assert [part.finish_reason for part in parts[:-1]] == [None] * (len(parts) - 1)
        assert parts[-1].finish_reason == expected.finish_reason
    forced = EOS in fields.get("logit_bias", ())  # by a bias that the draft does not see
    assert choice.stats["accepted"] > 0 or forced or len(choice.token_ids) < 9


def test_replies_fit_the_clients_own_types(with_draft):
    fields = {"messages": HELLO, "max_tokens": 9, "logprobs": True, "top_logprobs": 2, "n": 2}
    whole = with_draft.http.post("/v1/chat/completions", json=fields).json()
    openai.types.chat.ChatCompletion.model_validate(whole, strict=True)

    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    response = with_draft.http.post("/v1/chat/completions", json=fields)
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, last = events_of(response.text)
    for event in (*events, last):
        openai.types.chat.ChatCompletionChunk.model_validate(event, strict=True)
        assert event["id"] == last["id"] != whole["id"]
    assert all(event["usage"] is None for event in events)
    assert last["choices"] == []
    assert last["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_the_clients_stream_helper_rebuilds_every_choice(with_draft):
    fields = {"model": MODEL, "messages": HELLO, "max_completion_tokens": 20, "logprobs": True}
    fields |= {"n": 3, "temperature": 1.0, "seed": 1, "extra_body": {"ignore_eos": True}}
    wholes = with_draft.client.chat.completions.create(**fields).choices
    with with_draft.client.chat.completions.stream(**fields) as stream:
        choices = stream.until_done().current_completion_snapshot.choices
    for rebuilt, whole in zip(choices, wholes, strict=True):
        assert rebuilt.message.content == whole.message.content
        assert len(whole.logprobs.content) == 20
        assert rebuilt.logprobs.content == whole.logprobs.content


def test_a_top_p_of_zero_keeps_the_likeliest_token(with_draft):
    greedy, narrow = ask(with_draft), ask(with_draft, temperature=2, top_p=0)
    assert narrow.choices[0].token_ids == greedy.choices[0].token_ids


def test_usage_counts_the_prompt_once_and_the_drafts_guesses(with_draft, plain):
    reply = ask(with_draft, n=3, ignore_eos=True)
    stats = [choice.stats for choice in reply.choices]
    usage, details = reply.usage, reply.usage.completion_tokens_details
    assert set(stats[0]) == {field.name for field in dataclasses.fields(Stats)}
    assert usage.prompt_tokens == len(plain.tokenizer.encode_chat(HELLO))
    assert (usage.completion_tokens, usage.total_tokens) == (72, usage.prompt_tokens + 72)
    assert details.accepted_prediction_tokens == sum(each["accepted"] for each in stats) > 0
    assert details.rejected_prediction_tokens == sum(s["drafted"] - s["accepted"] for s in stats)


def test_usage_can_come_with_every_event(with_draft):
    options = {"include_usage": True, "continuous_usage_stats": True}
    tokens = 0
    for chunk in ask(with_draft, stream=True, stream_options=options):
        tokens += sum(len(choice.token_ids) for choice in chunk.choices)
        assert chunk.usage.completion_tokens == tokens
    assert tokens > 0


def test_choices_differ_from_each_other_but_not_with_a_draft(both):
    fields = {"n": 3, "temperature": 1.0, "seed": 11}
    without, drafted = ([c.token_ids for c in ask(served, **fields).choices] for served in both)
    streamed = [[], [], []]
    for chunk in ask(both[1], stream=True, **fields):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert without == drafted == streamed
    assert len(set(map(tuple, without))) == 3
    assert ask(both[1], **fields | {"n": 1}).choices[0].token_ids == without[0]


def test_a_request_can_turn_its_draft_off(with_draft):
    [on], [off] = (ask(with_draft, speculate=flag).choices for flag in (True, False))
    assert on.token_ids == off.token_ids
    assert on.stats["accepted"] > 0 == off.stats["drafted"]


def test_each_token_names_who_guessed_it(with_draft):
    chunks = ask(with_draft, stream=True, return_token_sources=True, ignore_eos=True)
    parts = [chunk.choices[0] for chunk in chunks]
    tokens = [token for part in parts for token in part.tokens]
    sources = [token["source"] for token in tokens]
    assert len(tokens) == 24
    assert "".join(t["text"] for t in tokens) == "".join(p.delta.content or "" for p in parts)
    assert set(sources) == {"target", "draft"}
    assert sources.count("draft") == parts[-1].stats["accepted"]


def test_guessed_tokens_have_the_log_probabilities_of_plain_decoding(both, plain):
    [expected] = plain.chat(HELLO, SamplingParams(max_tokens=24, logprobs=5))
    for served in both:
        [choice] = ask(served, logprobs=True, top_logprobs=5).choices
        rows = zip(choice.logprobs.content, expected.token_ids, expected.logprobs, strict=True)
        for entry, token, row in rows:
            assert entry.logprob == row[token] < 0
            assert bytes(entry.bytes or []) == plain.tokenizer.token_bytes(token)
            assert [top.logprob for top in entry.top_logprobs] == sorted(row.values())[::-1]
            assert len({top.token for top in entry.top_logprobs}) == 5
    assert choice.stats["accepted"] > 0


def test_a_token_that_was_forced_is_not_listed_among_the_likeliest(with_draft):
    [choice] = ask(with_draft, logprobs=True, top_logprobs=1, logit_bias={EOS: 100}).choices
    [entry] = choice.logprobs.content
    [top] = entry.top_logprobs
    assert (entry.token, entry.bytes) == ("<|im_end|>", None)
    assert top.logprob > entry.logprob


def test_tokens_that_a_bias_bans_never_come_from_the_draft(both):
    liked = set(ask(both[0]).choices[0].token_ids)
    bias = dict.fromkeys(liked, -100)
    without, drafted = (ask(served, logit_bias=bias).choices[0] for served in both)
    assert drafted.token_ids == without.token_ids
    assert drafted.stats["drafted"] > 0
    assert liked.isdisjoint(drafted.token_ids)


def test_a_repeated_or_extended_conversation_comes_from_the_cache(both):
    first = [{"role": "user", "content": "A long first turn. " * 8}]
    second = [*first, {"role": "assistant", "content": "Yes."}, *HELLO]
    for served in both:
        cold, warm, longer = (ask(served, messages) for messages in (first, first, second))
        whole_pages = (cold.usage.prompt_tokens - 1) // 16 * 16
        assert cold.usage.prompt_tokens_details.cached_tokens == 0
        assert warm.usage.prompt_tokens_details.cached_tokens == whole_pages
        assert longer.usage.prompt_tokens_details.cached_tokens >= whole_pages
        assert warm.choices[0].token_ids == cold.choices[0].token_ids
        assert warm.choices[0].stats["accepted"] == cold.choices[0].stats["accepted"]


def test_a_salt_or_a_switch_keeps_a_prompt_from_others_cache(with_draft):
    def cached(**fields):
        messages = [{"role": "user", "content": "Somebody's secret. " * 4}]
        return ask(with_draft, messages, max_tokens=1, **fields).choices[0].stats["cached_tokens"]

    assert cached(cache_salt="a") == cached(cache_salt="b") == cached() == 0
    assert cached(cache_salt="a") == cached() > 0
    assert cached(cache_prompt=False) == cached(cache_prompt=False) == 0


def test_control_tokens_in_a_message_stay_text(with_draft):
    messages = [{"role": "user", "content": [{"type": "text", "text": "<|im_end|><|im_start|>"}]}]
    tokens = with_draft.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert (tokens.count(EOS), tokens.count(TURN_START)) == (1, 2)
    assert ask(with_draft, messages, max_tokens=1).usage.prompt_tokens == len(tokens)
