"""Each field of `SamplingParams`, against a calculation that shares no code with the sampler."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from paceline import SamplingParams
from paceline.sampling.filters import largest
from paceline.sampling.sampler import Sampler
from support.replies import greedy, random_prompts, seeded
from support.statistics import next_token_chances, p_value

SIZE = 40
LOGITS = np.random.default_rng(0).normal(0, 2, SIZE).astype(np.float32)
TOKENS = st.integers(0, SIZE - 1)
FIELDS = {
    "top_p": st.floats(0.01, 0.99),
    "top_k": st.integers(-1, SIZE + 2),
    "min_p": st.floats(0, 1),
    "repetition_penalty": st.floats(0.5, 3),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "logit_bias": st.dictionaries(TOKENS, st.floats(-5, 5), max_size=5),
    "min_tokens": st.integers(0, 12),
    "stop_token_ids": st.lists(TOKENS, max_size=20),
}


def after(params, prompt=(), reply=()):
    sampler = Sampler(params, prompt, end_tokens=())
    for token in reply:
        sampler.record(token)
    return sampler


def chances_of(sampler, logits):
    kept = sampler.distribution(logits)
    return dict(zip(kept.tokens.tolist(), kept.probabilities().tolist(), strict=True))


@pytest.mark.parametrize("names", [*([name] for name in FIELDS), list(FIELDS)], ids="-".join)
@given(data=st.data(), prompt=st.lists(TOKENS), reply=st.lists(TOKENS, max_size=12))
def test_the_next_tokens_distribution_is_as_calculated(names, data, prompt, reply):
    fields = {name: data.draw(FIELDS[name]) for name in names}
    logits = LOGITS.copy()
    params = SamplingParams(temperature=data.draw(st.floats(0.2, 3)), **fields)
    expected = next_token_chances(LOGITS, params, prompt, reply)
    found = chances_of(after(params, prompt, reply), logits)
    assert [found.get(t, 0) for t in range(SIZE)] == pytest.approx(
        [expected.get(t, 0) for t in range(SIZE)], abs=1e-4
    )
    params = SamplingParams(temperature=0, **fields)
    [best] = next_token_chances(LOGITS, params, prompt, reply)
    assert after(params, prompt, reply).choose(logits) == best
    assert (logits == LOGITS).all()


def test_successive_choices_are_draws_from_that_distribution():
    params = SamplingParams(temperature=1.5, top_p=0.95, seed=0)
    sampler, counts = after(params), Counter()
    for _ in range(4000):
        token = sampler.choose(LOGITS)
        sampler.record(token)
        counts[token] += 1
    assert p_value(counts, next_token_chances(LOGITS, params)) > 1e-3


def test_of_equal_logits_the_first_tokens_are_kept():
    level = np.zeros(SIZE, np.float32)
    assert after(SamplingParams(temperature=0)).choose(level) == 0
    assert list(chances_of(after(SamplingParams(temperature=1, top_k=3)), level)) == [0, 1, 2]
    assert list(chances_of(after(SamplingParams(temperature=1, top_p=0.06)), level)) == [0, 1, 2]


@given(st.integers(1, 3000), st.integers(1, 100), st.sampled_from([3, 10**6]))
def test_the_largest_are_the_start_of_a_stable_sort(size, count, levels):
    values = np.random.default_rng(size).integers(0, levels, size).astype(np.float32)
    expected = np.argsort(-values, kind="stable")[:count]
    assert largest(values, len(expected)).tolist() == expected.tolist()


def test_a_fork_leaves_its_originals_penalties_alone():
    params = SamplingParams(temperature=1, repetition_penalty=2, frequency_penalty=1)
    sampler = after(params, prompt=[1], reply=[2])
    before, twin = chances_of(sampler, LOGITS), sampler.fork()
    for token in (2, 3):
        twin.record(token)
    assert chances_of(sampler, LOGITS) == before
    assert chances_of(twin, LOGITS) == chances_of(after(params, [1], [2, 2, 3]), LOGITS)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 5e-324},
        {"temperature": 1e-30, "top_p": 0.5, "min_p": 1e-320},
        {"temperature": 1e-30, "repetition_penalty": 1e6, "logit_bias": {0: -1e9}},
        {"temperature": 1e6, "top_k": 1},
        {"temperature": 1, "top_p": 1e-300},
        {"temperature": 1, "min_p": 1},
    ],
    ids=str,
)
def test_extreme_settings_take_the_best_token_without_overflow(fields):
    assert after(SamplingParams(**fields), prompt=[0]).choose(LOGITS) == LOGITS.argmax()


def test_a_bias_against_every_token_leaves_the_choice_as_it_was(plain):
    biased = seeded(logit_bias=dict.fromkeys(range(288), -100))
    first, second = plain.generate([[1], [1]], [seeded(), biased])
    assert first.token_ids == second.token_ids


@pytest.mark.parametrize(
    "params",
    [greedy(logprobs=5), seeded(logprobs=5, temperature=2, logit_bias={9: 6}, presence_penalty=1)],
    ids=["greedy", "adjusted"],
)
def test_speculated_tokens_have_the_models_own_log_probabilities(tiny_target, drafted, params):
    [prompt] = random_prompts(12)
    [reply] = drafted("itself", 5).generate(prompt, params)
    assert reply.stats.accepted > 10
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_target)
    with torch.no_grad():
        rows = model(torch.tensor([prompt + reply.token_ids])).logits[0, 11:-1].log_softmax(-1)
    for token, found, row in zip(reply.token_ids, reply.logprobs, rows, strict=True):
        assert next(iter(found)) == token
        assert list(found.values()) == pytest.approx(row[list(found)].tolist(), abs=0.03)
        best = sorted(found.values(), reverse=True)[:5]
        assert best == pytest.approx(row.topk(5).values.tolist(), abs=0.03)


@pytest.mark.parametrize(("wanted", "count"), [(0, 1), (1, 1), (7, 7), (1024, 288)])
def test_logprobs_counts_the_alternatives(plain, wanted, count):
    [reply] = plain.generate([1], greedy(3, logprobs=wanted))
    assert [len(row) for row in reply.logprobs] == [count] * 3


def test_logprobs_are_left_out_unless_asked_for(plain):
    without, asked = plain.generate([[1], [1]], [greedy(logprobs=None), greedy()])
    assert (without.logprobs, without.token_ids) == (None, asked.token_ids)
