"""Whole replies have the target's distribution, however they were drafted and verified."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest

from paceline import SamplingParams
from paceline.engine.speculation import FixedChain
from paceline.sampling import rejection
from paceline.sampling.sampler import Sampler
from support.replies import alone, answers, random_prompts, seeded
from support.scripted import FunctionDrafter, TableTarget, driven_by
from support.statistics import next_token_chances, p_value, reply_chances

# Logits by the last token. The draft seldom thinks of token 2, and never of token 3.
TARGET = np.array(
    [
        [0.8, 1.1, -0.4, -0.8],
        [-0.9, -0.2, -1.2, -0.7],
        [-0.6, -0.1, 0.5, -0.8],
        [-0.9, -0.3, 0, -0.4],
    ]
)
DRAFT = TARGET[:, :3] + [-0.5, -0.2, -2.6]
METHODS = [
    ("coupled", "standard"),
    ("greedy", "standard"),
    ("probabilistic", "standard"),
    ("probabilistic", "block"),
]
OPEN = {"temperature": 0.8, "max_tokens": 800}
FILTERED = {"max_tokens": 4, "temperature": 1.3, "top_k": 3, "top_p": 0.85, "min_p": 0.15}
FILTERED |= {"frequency_penalty": 0.4, "repetition_penalty": 1.2, "logit_bias": {3: 0.5}}
FITS, FAILS = 1e-3, 1e-6


def sample(llm, prompt, fields, count):
    params = [SamplingParams(seed=seed, ignore_eos=True, **fields) for seed in range(count)]
    return llm.generate([prompt] * count, params)


def fit(replies, logits_after, fields):
    chances = reply_chances(logits_after, SamplingParams(**fields), replies[0].prompt_token_ids)
    return p_value(Counter(tuple(reply.token_ids) for reply in replies), chances)


def table_replies(plain, methods, fields, count, guessed=DRAFT):
    draft = FunctionDrafter(lambda node: dict(enumerate(guessed[node.token])))
    target = TableTarget(plain, lambda token, position: TARGET[token])
    llm = driven_by(plain, FixedChain(draft, 3, *methods), target=target)
    return sample(llm, [1], fields, count)


def pair_fit(plain, methods):
    """Of all neighbouring tokens in long replies, which shows a slight bias in few tokens."""
    replies = table_replies(plain, methods, OPEN, 8)
    assert all(0.05 < reply.stats.accepted / reply.stats.drafted < 0.9 for reply in replies)
    pairs = Counter(pair for reply in replies for pair in pairwise(reply.token_ids))
    firsts = Counter(first for first, _ in pairs.elements())
    chances = {
        (first, second): count / firsts.total() * chance
        for first, count in firsts.items()
        for second, chance in next_token_chances(TARGET[first], SamplingParams(**OPEN)).items()
    }
    return p_value(pairs, chances)


@pytest.mark.parametrize("methods", METHODS, ids="-".join)
def test_pairs_of_tokens_follow_the_target_under_a_skewed_draft(plain, methods):
    assert pair_fit(plain, methods) > FITS


@pytest.mark.parametrize("methods", METHODS, ids="-".join)
def test_whole_replies_follow_the_target_with_filters_and_penalties(plain, methods):
    replies = table_replies(plain, methods, FILTERED, 800)
    assert fit(replies, lambda tokens: TARGET[tokens[-1]], FILTERED) > FITS


def test_a_verifier_that_resamples_from_the_whole_target_fails(plain, monkeypatch):
    monkeypatch.setattr(rejection, "_or_target", lambda position, weight: position.target)
    assert pair_fit(plain, METHODS[2]) < FAILS


def test_a_verifier_that_reuses_a_positions_noise_in_the_next_round_fails(plain, monkeypatch):
    noise = Sampler.noise

    def by_position(sampler, purpose, ahead=0):
        later = sampler.fork()
        later.chosen += ahead
        return noise(later, purpose)

    monkeypatch.setattr(Sampler, "noise", by_position)
    assert pair_fit(plain, METHODS[3]) < FAILS


def test_block_verification_keeps_more_guesses_than_standard(plain):
    # It gains where a guess that the draft overrates is followed by one that it underrates.
    uneven, fields = TARGET + np.tile([0.8, -0.8], 2), OPEN | {"max_tokens": 400}
    standard, block = (
        sum(reply.stats.rounds for reply in table_replies(plain, methods, fields, 6, uneven))
        for methods in METHODS[2:]
    )
    assert block < 0.95 * standard


@pytest.mark.parametrize(("kind", "method"), [("sibling", "block"), ("dflash2", "standard")])
def test_rejection_sampling_with_real_drafts_follows_the_target(plain, drafted, kind, method):
    def logits_after(tokens):
        [row] = plain.generate(tokens, SamplingParams(max_tokens=1, logprobs=288))[0].logprobs
        return [row[token] for token in range(288)]

    llm = drafted(kind, 2, draft_sample_method="probabilistic", rejection_sample_method=method)
    fields = {"temperature": 1.0, "top_k": 3, "max_tokens": 4}
    assert fit(sample(llm, [5, 6], fields, 500), logits_after, fields) > FITS


@pytest.mark.parametrize("method", ["standard", "block"])
def test_the_target_as_its_own_draft_is_never_rejected(drafted, method):
    llm = drafted("itself", 4, draft_sample_method="probabilistic", rejection_sample_method=method)
    for reply in llm.generate(random_prompts(3, 30), seeded(41)):
        assert reply.stats.acceptance_length == 5


@pytest.mark.parametrize("kind", ["sibling", "dflash2", "lookup"])
def test_rejection_sampling_repeats_a_seed_and_leaves_greedy_alone(plain, drafted, kind):
    llm, prompts = drafted(kind, 4, draft_sample_method="probabilistic"), random_prompts(3, 30, 200)
    params = [seeded(), seeded(seed=8), seeded(temperature=0)]
    replies = llm.generate(prompts, params)
    assert answers(replies) == answers(alone(llm, prompts, params))
    assert answers(replies[2:]) == answers(plain.generate(prompts[2], params[2]))
    assert answers(llm.without_draft().generate(prompts, params)) == answers(
        plain.generate(prompts, params)
    )


@pytest.mark.parametrize("seeds", [[None] * 6, [0, 1, -1, 2**32, 2**64, 2**64 + 1]])
def test_other_seeds_and_no_seed_give_other_replies(plain, seeds):
    replies = plain.generate([[1]] * 6, [seeded(seed=seed) for seed in seeds])
    assert len({tuple(reply.token_ids) for reply in replies}) == 6
