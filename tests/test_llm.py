import pickle

import numpy as np
import pytest
import torch

from paceline import LLM, SamplingParams, Stats
from paceline.errors import RequestError
from paceline.outputs import Description
from support.clock import FakeClock, Metered
from support.engines import load
from support.replies import answers, assert_idle, greedy, seeded
from support.scripted import driven_by, scripted_chain
from support.tiny import EOS, TURN_START, write_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def llm(tiny_target, tiny_draft):
    return load(tiny_target, tiny_draft, {"num_speculative_tokens": 3}, max_model_len=128)


@pytest.mark.parametrize(
    "prompt",
    ["ab", ["ab"], [97, 98], [[97, 98]], ((97, 98),), np.array([97, 98]), torch.tensor([[97, 98]])],
    ids=repr,
)
def test_a_prompt_is_text_or_token_ids_alone_or_in_a_list(llm, prompt):
    [reply] = llm.generate(prompt, greedy(1))
    assert reply.prompt_token_ids == [97, 98]
    assert {type(token) for token in reply.prompt_token_ids + reply.token_ids} == {int}


def test_replies_come_in_the_order_of_their_prompts_each_with_its_own_params(llm):
    replies = llm.generate(["a", [1, 2], "c"], [greedy(9), greedy(1), seeded(4)])
    found = [(reply.prompt_token_ids, len(reply.token_ids)) for reply in replies]
    assert found == [([97], 9), ([1, 2], 1), ([99], 4)]
    assert llm.generate([]) == []


def test_chat_applies_the_template_to_one_conversation_or_several(llm):
    [reply] = llm.chat(HELLO, greedy())
    opening = [TURN_START, *b"user\nHello", EOS, *b"\n", TURN_START, *b"assistant\n"]
    assert reply.prompt_token_ids == opening
    longer, same = llm.chat([HELLO * 2, HELLO], greedy())
    assert answers([same]) == answers([reply]) != answers([longer])


def test_further_keywords_go_to_the_chat_template(target_copy):
    write_tokenizer(target_copy, chat_template="{{ mood }}")
    llm = load(target_copy)
    assert llm.chat(HELLO, greedy(1), mood="ok")[0].prompt_token_ids == list(b"ok")
    assert next(llm.stream(HELLO, greedy(1), mood="ok")).completion.prompt_token_ids == list(b"ok")


@pytest.mark.parametrize(
    ("prompt", "method"), [(HELLO, "chat"), ("a", "generate"), ([1], "generate")]
)
def test_a_streams_chunks_join_to_the_whole_reply(llm, prompt, method):
    [whole] = getattr(llm, method)(prompt, seeded(60))
    *earlier, last = chunks = list(llm.stream(prompt, seeded(60)))
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert whole.text == llm.tokenizer.decode(whole.token_ids)
    assert [token for chunk in chunks for token in chunk.token_ids] == whole.token_ids
    assert [chunk.completion for chunk in earlier] == [None] * whole.stats.rounds
    assert answers([last.completion]) == answers([whole])


def test_a_reply_runs_to_the_end_of_the_context_and_no_further(llm):
    for reply in llm.generate([[1] * 28] * 2, [greedy(None), greedy(10**9)]):
        assert (len(reply.token_ids), reply.finish_reason) == (100, "length")


def test_the_end_token_is_in_the_ids_but_not_in_the_text(llm):
    [reply] = llm.generate("a", SamplingParams(min_tokens=2, logit_bias={EOS: 99, 65: 50}))
    assert (reply.token_ids, reply.text, reply.finish_reason) == ([65, 65, EOS], "AA", "stop")


def test_stats_are_as_defined(llm):
    prompt, clock = list(range(20)), FakeClock()
    chain = scripted_chain(llm.generate(prompt, greedy(12)), right=2, width=4)
    target = Metered(llm.engine.target, "run", clock, lambda batch: 0.5)
    timed = driven_by(llm, chain, clock=clock, target=target)
    # 1 + 3 + 3 + 3 + 2 tokens; the last round has room for one guess only.
    assert timed.generate(prompt, greedy(12))[0].stats == Stats(
        rounds=4,
        drafted=4 + 4 + 4 + 1,
        accepted=7,
        acceptance_length=11 / 4,
        accepted_per_position=[4, 3, 0, 0],
        cached_tokens=0,
        time_to_first_token=0.5,
        tokens_per_second=11 / 2,
    )
    assert timed.generate(prompt, greedy(1))[0].stats == Stats(0, 0, 0, 1.0, [], 16, 0.5, 0.0)


def test_without_draft_decodes_plainly_beside_the_original(llm, tiny_target):
    plain = llm.without_draft()
    stream = llm.stream("a", seeded())
    next(stream)
    [reply] = plain.generate("a", seeded())
    drafted = list(stream)[-1].completion
    assert answers([reply]) == answers([drafted])
    assert reply.stats.drafted == 0 < drafted.stats.drafted
    assert plain.description == Description(str(tiny_target), "f32", "cpu", "cpu", 1, "none")


@pytest.mark.parametrize(
    ("method", "arguments", "complaint"),
    [
        ("generate", [""], "empty"),
        ("generate", [["a", []]], "empty"),
        ("generate", [[1] * 128], "128 tokens.*max_model_len"),
        ("generate", ["a" * 10**6], "1000000 characters"),
        ("generate", [[288]], "token 288.*0 to 287"),
        ("generate", [[-1]], "token -1"),
        ("generate", [[1, 2.5]], "list of token ids"),
        ("generate", [[[True]]], "list of token ids"),
        ("generate", [[1, "a"]], "list of token ids"),
        ("generate", [HELLO], "use `chat`"),
        ("generate", [None], "not NoneType"),
        ("generate", [b"a"], "not bytes"),
        ("generate", [[b"a"]], "list of token ids"),
        ("generate", [{"a"}], "not set"),
        ("generate", ["a", {"max_tokens": 1}], "SamplingParams, not dict"),
        ("generate", [["a", "b"], [greedy()]], "2 prompts, but 1"),
        ("chat", ["Hello"], "Invalid conversation"),
        ("chat", [[]], "Invalid conversation"),
        ("chat", [HELLO[0]], "not dict"),
        ("stream", [[]], "empty"),
        ("stream", [["a", "b"]], "list of token ids"),
        ("stream", ["a", [greedy()]], "SamplingParams, not list"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_refused_before_any_of_it_runs(llm, method, arguments, complaint):
    with pytest.raises(RequestError, match=complaint):
        getattr(llm, method)(*arguments)
    assert_idle(llm)


@pytest.mark.parametrize(
    ("method", "prompt", "keyword"),
    [("chat", HELLO, "sampling_params"), ("stream", HELLO, "max_tokens"), ("stream", "a", "mood")],
)
def test_a_keyword_that_would_be_ignored_is_refused(llm, method, prompt, keyword):
    with pytest.raises(RequestError, match=keyword):
        getattr(llm, method)(prompt, **{keyword: 1})


def test_a_refusal_can_be_sent_back_from_a_worker_process(llm):
    with pytest.raises(RequestError) as caught:
        llm.generate([1] * 128)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_real_model_gives_the_same_answer_with_the_default_draft(smollm):
    llm = LLM(smollm, device="cpu", quantization="q8_0", max_model_len=256)
    messages = [{"role": "user", "content": "Repeat exactly: The café in Zürich opens at nine. 🙂"}]
    params = SamplingParams(max_tokens=32, logprobs=1)
    [reply] = llm.chat(messages, params)
    assert answers([reply]) == answers(llm.without_draft().chat(messages, params))
    assert "Zürich opens" in reply.text
    assert reply.stats.accepted > 0
