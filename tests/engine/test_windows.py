"""Sliding layers hold only their last window, and lose nothing by it."""

import numpy as np
import pytest

from paceline.engine.windows import WindowPool
from support.engines import load
from support.replies import alone, answers, assert_idle, greedy, random_prompts
from support.scripted import driven_by
from support.subjects import overheard
from support.tiny import make_draft

WINDOW, CHAIN = 40, {"num_speculative_tokens": 4}
[LONG, OTHER] = random_prompts(700, 500)


@pytest.fixture(scope="module")
def sliding_draft(tmp_path_factory, tiny_target):
    return make_draft(tmp_path_factory.mktemp("draft"), tiny_target, sliding_window=WINDOW)


@pytest.fixture
def llm(tiny_target, sliding_draft):
    return load(tiny_target, sliding_draft, CHAIN, max_num_seqs=2)


@pytest.fixture(scope="module")
def keeping_all(tiny_target, sliding_draft):
    """Its sliding layers keep every page."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline.loading.memory.Caches.window", lambda *_: None)
        return load(tiny_target, sliding_draft, CHAIN)


def assert_as_if_all_were_kept(llm, keeping_all, prompts, params):
    replies, scores = overheard(llm, prompts, params)
    keeping_all.reset_prefix_cache()
    expected, expected_scores = overheard(keeping_all, prompts, params)
    assert answers(replies) == answers(expected)
    assert scores == expected_scores
    assert_idle(llm)
    return replies


def test_a_sliding_drafts_cache_does_not_grow_with_the_context(tiny_target, sliding_draft):
    def sizes(context):
        llm = load(tiny_target, sliding_draft, CHAIN, max_model_len=context)
        return [sum(layer.nbytes for layer in cache.layers) for cache in llm.engine.target.caches]

    (target, draft), (longer_target, same_draft) = sizes(512), sizes(2048)
    assert longer_target > 3 * target
    assert same_draft == draft


def test_pages_behind_the_window_are_never_read(llm, keeping_all, monkeypatch):
    pool, give_back = llm.engine.pool.windows, WindowPool.give_back

    def spoil(pool, page, *expendable):
        give_back(pool, page, *expendable)
        llm.engine.target.caches[1].paged[True][page] = float("nan")

    pool.idle_limit = 0
    monkeypatch.setattr(WindowPool, "give_back", spoil)
    assert pool.size * 16 < len(LONG)
    assert_as_if_all_were_kept(llm, keeping_all, [LONG, OTHER], greedy(60))


def test_the_next_turn_needs_only_the_last_window(llm, keeping_all):
    [turn] = llm.generate(LONG, greedy(30))
    following = LONG + turn.token_ids + OTHER[:20]
    [reply] = assert_as_if_all_were_kept(llm, keeping_all, [following], greedy(10))
    assert reply.stats.cached_tokens == 720


def test_a_prefix_whose_window_is_gone_is_computed_again(llm, keeping_all):
    llm.generate(LONG, greedy(1))
    [reply] = assert_as_if_all_were_kept(llm, keeping_all, [LONG[:100]], greedy(10))
    assert reply.stats.cached_tokens == 0


def test_requests_that_contend_for_window_pages_give_their_own_answers(
    tiny_target, sliding_draft, keeping_all, plain
):
    llm = load(tiny_target, sliding_draft, CHAIN)
    llm.engine.pool.windows = windows = WindowPool(20, 20, WINDOW, llm.engine.target.limits.rows)
    llm, random = driven_by(llm, llm.engine.speculator), np.random.default_rng(0)
    for _ in range(6):
        prompts = [(LONG, OTHER)[random.integers(2)][: random.integers(5, 260)] for _ in range(4)]
        replies = assert_as_if_all_were_kept(llm, keeping_all, prompts, greedy(40))
    assert answers(replies) == answers(alone(plain, prompts, greedy(40)))
    assert llm.engine.pool.windows is windows
    assert llm.engine.counters.preemptions
    assert llm.engine.counters.cached_tokens
