"""Targets with recurrent or sliding layers, through the whole engine."""

import numpy as np
import pytest

from support.engines import load
from support.replies import alone, answers, assert_idle, greedy, random_prompts, seeded, spy
from support.scripted import RandomTrees, driven_by, scripted_chain
from support.tiny import make_draft, make_target

[PROMPT, OTHER, THIRD] = random_prompts(70, 70, 300)
PROMPTS = [PROMPT, OTHER[:9], THIRD, PROMPT[:50] + OTHER]
WIDE = {"num_speculative_tokens": 15}  # makes room for the trees of these tests


@pytest.fixture(scope="module", params=["qwen3_5", "muse_glimmer"])
def folder(request, tmp_path_factory):
    return make_target(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def llm(folder):
    return load(folder, "lookup", WIDE, max_num_seqs=4)


@pytest.fixture(scope="module")
def undrafted(llm):
    return llm.without_draft()


@pytest.fixture(scope="module")
def expected(undrafted):
    return alone(undrafted, PROMPTS, seeded())


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return load(make_target(tmp_path_factory.mktemp("hybrid"), "qwen3_5"), max_num_seqs=2)


@pytest.fixture(scope="module")
def cramped(folder, tmp_path_factory):
    """One request at a time, so with the fewest states and window pages."""
    draft = make_draft(tmp_path_factory.mktemp("draft"), folder, sliding_window=32)
    return load(folder, draft, {"num_speculative_tokens": 1}, max_num_seqs=1)


def cached(llm, prompt):
    return llm.generate(prompt, greedy(1))[0].stats.cached_tokens


@pytest.mark.parametrize("right", range(8))
def test_every_accepted_length_gives_the_plain_answer(llm, expected, right):
    twin = driven_by(llm, scripted_chain(expected, right, width=7))
    replies = twin.generate(PROMPTS, seeded())
    assert answers(replies) == answers(expected)
    assert replies[0].stats.rounds == -(-39 // (right + 1))
    assert_idle(twin)


@pytest.mark.parametrize("pages", [None, 32], ids=["roomy", "starved"])
def test_trees_give_the_plain_answer(llm, expected, pages):
    twin = driven_by(llm, RandomTrees(expected, seed=1, nodes=16), pages)
    for _ in range(2):  # the second time from what the first has left
        assert answers(twin.generate(PROMPTS, seeded())) == answers(expected)
    assert twin.engine.counters.accepted > 50
    assert twin.engine.counters.preemptions if pages else twin.engine.counters.cached_tokens
    assert_idle(twin)


def test_the_planner_and_a_dflash_draft_give_the_plain_answer(folder, tmp_path, expected):
    llm = load(folder, make_draft(tmp_path, folder, sliding_window=32), max_num_seqs=2)
    replies = llm.generate(PROMPTS, seeded())
    assert answers(replies) == answers(expected)
    assert sum(reply.stats.drafted for reply in replies)
    assert_idle(llm)


@pytest.mark.parametrize("length", range(8, 29, 2))
def test_a_turn_that_ends_inside_a_block_is_reused(llm, undrafted, length):
    [whole] = alone(undrafted, [PROMPT], seeded(temperature=5.0))
    length = whole.token_ids.index(whole.token_ids[length - 1]) + 1
    turn = PROMPT + whole.token_ids[:length]
    [cold] = alone(undrafted, [turn + OTHER], greedy(5))
    twin = driven_by(llm, scripted_chain([whole, cold], right=6, width=6))
    twin.generate(PROMPT, seeded(temperature=5.0, stop_token_ids=turn[-1:]))
    [reply] = twin.generate(turn + OTHER, greedy(5))
    assert reply.stats.cached_tokens == (len(turn) - 1) // 16 * 16
    assert answers([reply]) == answers([cold])


def test_only_the_uncached_tail_of_a_prompt_is_computed(hybrid, monkeypatch):
    hybrid.reset_prefix_cache()
    steps = spy(monkeypatch, hybrid.engine.target, "run")
    assert [cached(hybrid, prompt) for prompt in (PROMPT, PROMPT, PROMPT + OTHER)] == [0, 64, 64]
    assert [batch.rows for (batch,) in steps] == [64, 6, 6, 64, 12]


@pytest.mark.parametrize("length", [289, 292, 293, 300])
def test_a_prompt_outlasts_a_reply_that_the_next_turn_leaves_out(cramped, undrafted, length):
    """Templates drop an earlier turn's reasoning, and the few tokens that opened it."""
    cramped.reset_prefix_cache()
    cramped.generate(THIRD[:length], greedy(400))
    following = THIRD[: length - 4] + OTHER
    [reply] = cramped.generate(following, greedy(5))
    assert reply.stats.cached_tokens == (length - 4) // 16 * 16
    assert answers([reply]) == answers(alone(undrafted, [following], greedy(5)))
    assert_idle(cramped)


def test_a_shared_start_outlasts_the_long_prompts_that_follow_it(cramped):
    cramped.reset_prefix_cache()
    prompts = [THIRD[:100] + own for own in random_prompts(500, 500, 500, seed=1)]
    assert [cached(cramped, prompt) for prompt in prompts][-1] == 96


def test_a_start_that_was_computed_again_serves_the_next_turn(cramped):
    """Its first copy, which could not be resumed from, is forgotten meanwhile."""
    cramped.reset_prefix_cache()
    first, second, more = random_prompts(600, 600, 50, seed=2)
    cached(cramped, THIRD + first)
    cached(cramped, THIRD + second)
    assert cached(cramped, THIRD + second + more) == 896


def test_a_state_is_saved_where_two_prompts_part(hybrid):
    hybrid.reset_prefix_cache()
    prompts = [THIRD[:100] + own for own in random_prompts(60, 60, 60, seed=1)]
    assert [cached(hybrid, prompt) for prompt in prompts] == [0, 0, 96]


def test_a_few_states_that_keep_changing_hands_never_change_an_answer(hybrid):
    cold, random, hits = hybrid.without_draft(), np.random.default_rng(0), 0
    assert hybrid.engine.pool.states.size == 6
    for _ in range(12):
        stems = random.integers(3, size=3)
        prompts = [(PROMPT, OTHER, THIRD)[stem][: random.integers(30, 120)] for stem in stems]
        params = greedy(int(random.integers(1, 40)))
        replies = hybrid.generate(prompts, params)
        assert answers(replies) == answers(alone(cold, prompts, params))
        hits += sum(reply.stats.cached_tokens > 0 for reply in replies)
    assert hits > 8
    assert_idle(hybrid)


def test_an_interrupted_step_leaves_other_streams_right(llm, expected, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    twin = driven_by(llm, scripted_chain(expected, right=2, width=3))
    stream = twin.stream(PROMPTS[0], seeded())
    next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(twin.engine.target, "keep", interrupt)  # the states have moved on by then
        with pytest.raises(KeyboardInterrupt):
            twin.generate(PROMPTS[1], seeded())
    assert answers([list(stream)[-1].completion]) == answers(expected[:1])
    assert_idle(twin)


def test_turns_that_join_and_leave_a_starved_engine_keep_their_answers(folder, tmp_path, undrafted):
    draft = make_draft(tmp_path, folder, sliding_window=32)
    llm = load(folder, draft, {"num_speculative_tokens": 3}, max_num_seqs=3)
    llm, random = driven_by(llm, llm.engine.speculator, pages=22), np.random.default_rng(0)
    texts, streams, finished = [PROMPT, THIRD[:150]], [], []
    while len(finished) < 12:
        if len(streams) < 4:
            text = texts[random.integers(len(texts))]
            prompt = text[: min(len(text) - random.integers(30), 250)] + OTHER[:35]
            streams.append(llm.stream(prompt, greedy(45)))
        stream = streams.pop(random.integers(len(streams)))
        if reply := next(stream).completion:
            finished.append(reply)
            texts.append(reply.prompt_token_ids + reply.token_ids)
        if reply or random.random() < 0.01:
            stream.close()
        else:
            streams.append(stream)
    for stream in streams:
        stream.close()
    prompts = [reply.prompt_token_ids for reply in finished]
    assert answers(finished) == answers(alone(undrafted, prompts, greedy(45)))
    assert llm.engine.counters.preemptions
    assert llm.engine.counters.cached_tokens
    assert_idle(llm)
