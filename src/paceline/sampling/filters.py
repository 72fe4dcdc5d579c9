"""Temperature, then min-p, top-k and top-p, in that order."""

import math
from typing import NamedTuple

import numpy as np

from paceline.sampling.params import SamplingParams

_GROUP = 32  # values that one maximum stands for, in the search for the largest


class Scores(NamedTuple):
    """Logits for some tokens. Every other token's is minus infinity."""

    tokens: np.ndarray  # integers
    values: np.ndarray  # float32

    def probabilities(self) -> np.ndarray:
        weights = np.exp(self.values - self.values.max(), dtype=np.float64)
        return np.asarray(weights / weights.sum())

    def take(self, index: np.ndarray) -> "Scores":
        return Scores(self.tokens[index], self.values[index])


def tempered(scores: Scores, temperature: float) -> Scores:
    """With the best at 0, so that a small temperature overflows nothing."""
    return Scores(scores.tokens, (scores.values - scores.values.max()) / temperature)


def filtered(scores: Scores, params: SamplingParams) -> Scores:
    """What the filters keep of `tempered` scores. Of equals, the first are kept."""
    if params.min_p:
        scores = scores.take((scores.values >= math.log(params.min_p)).nonzero()[0])
    if params.top_k and 0 < params.top_k < len(scores.values):
        scores = scores.take(largest(scores.values, params.top_k))
    if params.top_p and params.top_p < 1:
        scores = scores.take(_nucleus(scores.values, params.top_p))
    return scores


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The indices of that many values, from the largest down."""
    group = min(len(values) // count, _GROUP)
    maxima = values[: len(values) // group * group].reshape(group, -1).max(axis=0)
    near = (values >= np.partition(maxima, -count)[-count]).nonzero()[0]
    return np.asarray(near[(-values[near]).argsort(kind="stable")[:count]])


def _nucleus(values: np.ndarray, share: float) -> np.ndarray:
    """The indices of the fewest values that hold this share of the probability."""
    total = float(np.exp(values).sum())
    # Values below this add up to less than what is cut, so they need no sorting.
    near = (values >= min(math.log((1 - share) * total / len(values)), 0)).nonzero()[0]
    values = values[near]
    falling = -np.sort(-values)  # far faster than a stable sort of their indices
    running = np.exp(falling).astype(np.float64).cumsum()
    count = min(int(running.searchsorted(share * total)) + 1, len(values))
    kept = values >= falling[count - 1]
    if surplus := np.count_nonzero(kept) - count:
        kept[(values == falling[count - 1]).nonzero()[0][-surplus:]] = False
    return near.compress(kept)
