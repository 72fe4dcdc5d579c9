"""The odds that a guess is right, if its parent is: a logistic model, fitted as the text unfolds.

Each weight has a variance, as in a Kalman filter, so a few misses correct a weight that is little
known. Each sequence adds a bias of its own, since one text can be harder than another.
"""

import math
from collections.abc import Sequence
from operator import mul

from paceline.drafting.base import Guesses
from paceline.sampling.filters import Scores

BRANCHES = 3  # guesses that are taken from one drafter at one node
_LEAST_SHARE = 0.002  # of the draft's belief, for a guess and against it
_ABSENT = math.log(_LEAST_SHARE), 1.0

# A guess's features, where the draft was asked: 1; the log-odds that it gives the guess; whether
# the guess is not among its candidates; whether lookup agrees, and on what length of match; the
# length on which lookup disagrees.
_DRAFT_WEIGHTS = (-0.4, 0.8, 1.0, 0.8, 0.8, -0.4)
# Where it was not: 1; the log of lookup's match; the log of its share of the votes; a deep node.
_LOOKUP_WEIGHTS = (-1.0, 1.1, 1.2, 0.0)
_FIRST_DOUBT, _OTHER_DOUBT = (0.7, 2e-4), (0.04, 5e-6)  # a weight's variance, and its drift

Features = tuple[float, ...]


class Bias:
    """One sequence's own term."""

    __slots__ = ("mean", "variance")
    _MOST_VARIANCE, _DRIFT = 0.5, 0.004

    def __init__(self) -> None:
        self.mean, self.variance = 0.0, self._MOST_VARIANCE

    def age(self) -> None:
        self.variance = min(self.variance + self._DRIFT, self._MOST_VARIANCE)


class Logistic:
    def __init__(self, prior: Sequence[float]) -> None:
        self.means = list(prior)
        self.doubts = [_FIRST_DOUBT, *[_OTHER_DOUBT] * (len(prior) - 1)]
        self.variances = [variance for variance, _ in self.doubts]

    def odds(self, features: Features, bias: Bias) -> float:
        total = sum(map(mul, self.means, features), bias.mean)
        return 1 / (1 + math.exp(-total)) if total > -30 else 0.0

    def learn(self, features: Features, bias: Bias, odds: float, right: bool) -> None:
        means, variances, curvature = self.means, self.variances, odds * (1 - odds)
        gains = list(map(mul, variances, features))
        damping = 1 + curvature * sum(map(mul, gains, features), bias.variance)
        step, shrink = (right - odds) / damping, curvature / damping
        for index, gain in enumerate(gains):
            if gain:
                most, drift = self.doubts[index]
                means[index] += gain * step
                variances[index] = min(variances[index] - gain * gain * shrink + drift, most)
        bias.mean += bias.variance * step
        bias.variance -= bias.variance * bias.variance * shrink
        bias.age()


class Odds:
    def __init__(self) -> None:
        self.with_draft = Logistic(_DRAFT_WEIGHTS)
        self.lookup_alone = Logistic(_LOOKUP_WEIGHTS)


def is_drafts_own(features: Features) -> bool:
    """Whether the draft itself thought anything of the guess."""
    return len(features) == len(_DRAFT_WEIGHTS) and features[1] > -4


def lookup_features(found: Guesses | None, depth: int) -> dict[int, Features]:
    if found is None:
        return {}
    guesses = zip(
        found.scores.values.tolist(), found.scores.tokens.tolist(), found.matches, strict=True
    )
    return {
        token: (1.0, math.log(match), share, float(depth > 0))
        for share, token, match in sorted(guesses, reverse=True)[:BRANCHES]
    }


def draft_features(scores: Scores, lookup: dict[int, Features]) -> dict[int, Features]:
    """For the draft's best guesses and lookup's."""
    values, tokens = scores.values.tolist(), scores.tokens.tolist()
    best = sorted(range(len(values)), key=values.__getitem__, reverse=True)[:BRANCHES]
    top = values[best[0]]
    weights = [math.exp(value - top) for value in values]
    total = sum(weights)

    def log_odds(index: int) -> float:
        weight = weights[index] + _LEAST_SHARE * total
        return math.log(weight / (total - weights[index] + _LEAST_SHARE * total))

    backing = sum([own[1] * math.exp(own[2]) for own in lookup.values()])
    features: dict[int, Features] = {
        tokens[index]: (1.0, log_odds(index), 0.0, 0.0, 0.0, backing) for index in best
    }
    for token, (_, length, log_share, _) in lookup.items():
        share = math.exp(log_share)
        own = (log_odds(tokens.index(token)), 0.0) if token in tokens else _ABSENT
        features[token] = (1.0, *own, share, length * share, backing - length * share)
    return features
