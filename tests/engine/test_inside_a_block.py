"""Whatever ends or shapes a reply works at every offset of an accepted run."""

import numpy as np
import pytest

from paceline import SamplingParams
from paceline.engine.speculation import FixedChain
from support.engines import load
from support.replies import answers, assert_idle, greedy, random_prompts, seeded
from support.scripted import FunctionDrafter, TableTarget, driven_by, scripted_chain
from support.tiny import EOS, edit_json, make_draft

WIDTH = 5
[PROMPT] = random_prompts(21)
LETTERS = dict.fromkeys(range(ord("a"), ord("z") + 1), 50)
# No letter comes twice, so a stop is met only at the offset that it was taken from.
DISTINCT = {"logit_bias": LETTERS, "repetition_penalty": 100}


@pytest.fixture(scope="module")
def whole(plain):
    [reply] = plain.generate(PROMPT, greedy(20, **DISTINCT))
    assert len(set(reply.text)) == 20
    return reply


def both_ways(plain, guessed, params, speculator=None):
    """The plain reply, once a draft that follows `guessed` has given the same, streamed."""
    [expected] = plain.generate(PROMPT, params)
    llm = driven_by(plain, speculator or scripted_chain([guessed], WIDTH, WIDTH))
    chunks = list(llm.stream(PROMPT, params))
    assert answers([chunks[-1].completion]) == answers([expected])
    assert "".join(chunk.text for chunk in chunks) == expected.text
    assert [token for chunk in chunks for token in chunk.token_ids] == expected.token_ids
    assert_idle(llm)
    return expected


@pytest.mark.parametrize("offset", range(14))
def test_a_stop_token_ends_the_reply(plain, whole, offset):
    params = greedy(20, stop_token_ids=[whole.token_ids[offset]], **DISTINCT)
    reply = both_ways(plain, whole, params)
    assert reply.token_ids == whole.token_ids[: offset + 1]
    assert (reply.text, reply.finish_reason) == (whole.text[:offset], "stop")


def test_the_models_end_token_ends_the_reply_unless_ignored(target_copy, whole):
    for offset in range(WIDTH + 3):
        edit_json(target_copy / "generation_config.json", eos_token_id=whole.token_ids[offset])
        llm = load(target_copy)
        reply = both_ways(llm, whole, greedy(20, ignore_eos=False, **DISTINCT))
        assert (reply.token_ids, reply.finish_reason) == (whole.token_ids[: offset + 1], "stop")
    assert answers(llm.generate(PROMPT, greedy(20, **DISTINCT))) == answers([whole])


@pytest.mark.parametrize("length", [1, 3, 8])
def test_a_stop_string_ends_the_reply_within_and_across_blocks(plain, whole, length):
    for offset in range(12):
        stop = whole.text[offset : offset + length]
        reply = both_ways(plain, whole, greedy(20, stop=["#", stop], **DISTINCT))
        assert reply.token_ids == whole.token_ids[: offset + length]
        assert (reply.text, reply.finish_reason) == (whole.text[:offset], "stop")


@pytest.mark.parametrize("limit", range(1, 9))
def test_a_stop_wins_over_the_limit_only_if_it_is_complete(plain, whole, limit):
    for offset in range(7):
        stop = whole.text[offset : offset + 2]
        reply = both_ways(plain, whole, greedy(limit, stop=stop, **DISTINCT))
        stopped = offset + 2 <= limit
        assert reply.finish_reason == ("stop" if stopped else "length")
        assert reply.text == whole.text[: offset if stopped else limit]
        assert len(reply.token_ids) == min(limit, offset + 2)


@pytest.mark.parametrize("least", range(9))
def test_the_end_token_comes_only_after_min_tokens(plain, whole, least):
    params = SamplingParams(min_tokens=least, logit_bias=LETTERS | {EOS: 99}, logprobs=1)
    ending = FixedChain(FunctionDrafter(lambda node: {EOS: 0.0}), WIDTH)
    reply = both_ways(plain, whole, params, ending)
    assert reply.token_ids[least:] == [EOS]
    both_ways(plain, reply, params)


def test_a_stop_string_before_min_tokens_is_ordinary_text(plain, whole):
    stops = [whole.text[2], whole.text[9]]
    reply = both_ways(plain, whole, greedy(20, stop=stops, min_tokens=5, **DISTINCT))
    assert reply.text == whole.text[:9]


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"presence_penalty": 2}, {"frequency_penalty": 0.7}]
)
def test_penalties_see_each_accepted_token(plain, penalty):
    bias = {"logit_bias": {65: 7}}
    [looping] = plain.generate(PROMPT, greedy(**bias))
    reply = both_ways(plain, looping, greedy(**bias, **penalty))
    assert 0 < reply.token_ids.count(65) < looping.token_ids.count(65)
    repeating = FixedChain(FunctionDrafter(lambda node: {65: 0.0}), WIDTH)
    both_ways(plain, looping, greedy(**bias, **penalty), repeating)
    both_ways(plain, reply, greedy(**bias, **penalty))


@pytest.mark.parametrize("offset", range(1, 8))
def test_a_guess_that_a_bias_excludes_is_never_emitted(plain, whole, offset):
    banned = whole.token_ids[offset]
    params = greedy(20, **DISTINCT | {"logit_bias": LETTERS | {banned: -100}})
    reply = both_ways(plain, whole, params)
    assert reply.token_ids[:offset] == whole.token_ids[:offset]
    assert banned not in reply.token_ids


@pytest.mark.parametrize("seed", range(4))
def test_a_guess_that_min_p_excludes_is_never_emitted(plain, seed):
    [unfiltered] = plain.generate(PROMPT, seeded(seed=seed))
    reply = both_ways(plain, unfiltered, seeded(seed=seed, min_p=0.37))
    assert reply.token_ids != unfiltered.token_ids
    for token, row in zip(reply.token_ids, reply.logprobs, strict=True):
        assert row[token] > max(row.values()) - 1


@pytest.mark.parametrize("width", [1, 2, 4, 5])
def test_blocks_that_end_inside_a_character_stream_whole_characters(plain, width):
    text = "é🙂語🙂🙂a"
    spelt = list(text.encode())
    chain = FixedChain(
        FunctionDrafter(lambda node: {spelt[node.subject.generated + node.depth]: 0.0}), width
    )
    target = TableTarget(plain, lambda token, position: np.arange(288) == spelt[position])
    chunks = list(driven_by(plain, chain, target=target).stream([0], greedy(len(spelt))))
    assert "".join(chunk.text for chunk in chunks) == chunks[-1].completion.text == text
    assert len(chunks[1].token_ids) == width + 1


@pytest.mark.parametrize("width", [None, WIDTH])
@pytest.mark.parametrize("kind", ["dflash2", "itself", "short draft"])
def test_replies_end_cleanly_at_the_context_limit(
    tmp_path, tiny_target, drafts, plain, kind, width
):
    draft = drafts.get(kind) or make_draft(tmp_path, tiny_target, max_position_embeddings=32)
    config = {"num_speculative_tokens": width}
    llm = load(tiny_target, draft, config, max_model_len=64, max_num_seqs=1)
    for prompt in random_prompts(20, *range(56, 64)):
        replies = llm.generate(prompt, greedy(None))
        assert answers(replies) == answers(plain.generate(prompt, greedy(64 - len(prompt))))
        assert_idle(llm)
