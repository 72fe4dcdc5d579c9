"""Temperature, then min-p, top-k and top-p, in that order."""

import math
from typing import NamedTuple

import numpy as np

from paceline.sampling.params import SamplingParams


class Scores(NamedTuple):
    """Logits for some tokens. Every other token's is minus infinity."""

    tokens: np.ndarray  # int64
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
    """What the filters keep of `tempered` scores."""
    if params.min_p:
        scores = scores.take(scores.values >= math.log(params.min_p))
    if params.top_k and 0 < params.top_k < len(scores.values):
        floor = np.partition(scores.values, -params.top_k)[-params.top_k]
        scores = _falling(scores, scores.values >= floor).take(np.arange(params.top_k))
    if params.top_p and params.top_p < 1:
        total = float(np.exp(scores.values).sum())
        # Tokens below this add up to less than what is cut, so they need no sorting.
        floor = math.log((1 - params.top_p) * total / len(scores.values))
        scores = _falling(scores, scores.values >= min(floor, 0))
        running = np.cumsum(np.exp(scores.values), dtype=np.float64)
        kept = int(np.searchsorted(running, params.top_p * total)) + 1
        scores = Scores(scores.tokens[:kept], scores.values[:kept])
    return scores


def _falling(scores: Scores, wanted: np.ndarray) -> Scores:
    scores = scores.take(np.flatnonzero(wanted))
    return scores.take(np.argsort(-scores.values, kind="stable"))
