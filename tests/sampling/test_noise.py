from collections import Counter
from itertools import product

import numpy as np
import pytest

from paceline.sampling.noise import Noise, Purpose
from support.statistics import p_value

BINS = 6
KEY = {"seed": 3, "choice": 0, "index": 5, "purpose": Purpose.DRAFT, "depth": 0}


def uniforms(tokens, **changes):
    return np.exp(-np.exp(-Noise(**KEY | changes).gumbel(np.array(tokens))))


def assert_uniform_and_independent(*columns):
    cells = (np.column_stack(columns) * BINS).astype(int).tolist()
    chances = dict.fromkeys(product(range(BINS), repeat=len(columns)), BINS ** -len(columns))
    assert p_value(Counter(map(tuple, cells)), chances) > 1e-4


@pytest.mark.parametrize(
    "tokens", [(0, 1, 2), (0, 1 << 15, 1 << 16), (7, 7 + 256, 7 + 512), (151_000, 151_001, 13)]
)
@pytest.mark.parametrize("varied", ["seed", "index"])
def test_tokens_get_independent_noise(tokens, varied):
    assert_uniform_and_independent(
        *np.array([uniforms(tokens, **{varied: n}) for n in range(4000)]).T
    )


@pytest.mark.parametrize(
    "change",
    [{"seed": 4}, {"choice": 1}, {"index": 6}, {"purpose": Purpose.RESAMPLE}, {"depth": 1}],
)
def test_each_part_of_the_key_gives_fresh_noise(change):
    tokens = np.arange(60_000)
    assert_uniform_and_independent(uniforms(tokens), uniforms(tokens, **change))


def test_the_acceptance_draws_of_neighbouring_positions_are_independent():
    draws = [Noise(**KEY | {"index": index}).uniform() for index in range(12_000)]
    assert_uniform_and_independent(draws[0::3], draws[1::3], draws[2::3])


def test_a_tokens_noise_does_not_depend_on_which_others_are_asked_about():
    assert uniforms([900, 3]).tolist() == uniforms(range(1000))[[900, 3]].tolist()


@pytest.mark.parametrize("spread", [0.1, 2, 30])
def test_a_sample_is_the_largest_noisy_score_even_in_a_long_tail(spread):
    tokens = np.arange(5000)
    scores = np.random.default_rng(0).normal(0, spread, 5000).astype(np.float32)
    scores[0] = scores.max() + 7.5
    for index in range(200):
        noise = Noise(**KEY | {"index": index})
        assert noise.sample(tokens, scores) == (scores + noise.gumbel(tokens)).argmax()
