"""A hit in the prefix cache restores the draft's keys too, or the draft computes them."""

import numpy as np
import pytest

from paceline.drafting.tree import Node
from support.engines import load
from support.replies import answers, greedy, random_prompts
from support.scripted import driven_by
from support.subjects import overheard

[PROMPT, OTHER] = random_prompts(100, 120)
KINDS = ["dflash", "dflash2", "sibling"]
CHAIN = {"num_speculative_tokens": 4}


@pytest.fixture(params=KINDS)
def pair(request, tiny_target, drafts):
    """Two of the same `LLM`, both new, so that neither draft remembers a page."""
    return [load(tiny_target, drafts[request.param], CHAIN, max_model_len=256) for _ in range(2)]


def assert_as_if_cold(llm, cold, prompts, params):
    replies, scores = overheard(llm, prompts, params)
    expected, expected_scores = [], {}
    for prompt in prompts:
        cold.reset_prefix_cache()
        cold.generate([prompt[:1] * 200], greedy(3))  # overwrites whatever the draft had kept
        cold.reset_prefix_cache()
        own, own_scores = overheard(cold, [prompt], params)
        expected, expected_scores = expected + own, expected_scores | own_scores
    assert answers(replies) == answers(expected)
    assert scores == expected_scores
    return replies


@pytest.mark.parametrize("first_reply", [1, 30], ids=["never drafted", "drafted"])
def test_a_hit_changes_neither_the_reply_nor_the_drafts_scores(pair, first_reply):
    llm, cold = pair
    for cache in llm.engine.target.caches:
        for layer in cache.layers:
            layer[:64] = float("nan")
    llm.generate(OTHER, greedy(10))
    llm.reset_prefix_cache()
    [turn] = llm.generate(PROMPT, greedy(first_reply))
    llm.generate(OTHER, greedy(10))
    prompts = [PROMPT, PROMPT + turn.token_ids + OTHER[:9], PROMPT[:48]]
    replies = assert_as_if_cold(llm, cold, prompts, greedy(12))
    assert [reply.stats.cached_tokens for reply in replies] == [
        96,
        128 if first_reply > 1 else 96,
        32,
    ]


def test_pages_that_keep_changing_hands_never_give_stale_scores(pair):
    llm, cold = pair
    llm, random, hits = driven_by(llm, llm.engine.speculator, pages=9), np.random.default_rng(0), 0
    stems = random_prompts(70, 70, 70)
    for _ in range(30):
        prompts = [
            stems[random.integers(3)][: random.integers(14, 70)]
            for _ in range(random.integers(1, 4))
        ]
        # A reply of one or two tokens fills the target's pages with no guess asked for.
        replies = assert_as_if_cold(llm, cold, prompts, greedy(random.choice([1, 2, 6, 20])))
        hits += sum(reply.stats.cached_tokens > 0 for reply in replies)
    assert hits > 15


def test_the_small_model_does_not_read_a_cached_prompt_again(tiny_target, drafts, monkeypatch):
    llm = load(tiny_target, drafts["sibling"], CHAIN)
    llm.generate(PROMPT, greedy(8))
    drafter, needs = llm.engine.speculator.drafter, []
    monkeypatch.setattr(
        drafter, "read_prompt", lambda s: needs.append(drafter.rows_needed(Node.root(s)))
    )
    llm.generate(PROMPT, greedy(8))
    assert needs == [len(PROMPT) - 96]


def test_a_page_that_was_overwritten_is_not_trusted_when_its_prefix_returns(pair):
    llm, cold = pair
    # Each new pool hands out the same pages. The second request fills none of them.
    for prompt, tokens in [(PROMPT, 8), (OTHER[:3], 4), (PROMPT, 1)]:
        llm = driven_by(llm, llm.engine.speculator)
        llm.generate(prompt, greedy(tokens))
    [reply] = assert_as_if_cold(llm, cold, [PROMPT], greedy(8))
    assert reply.stats.cached_tokens == 96
