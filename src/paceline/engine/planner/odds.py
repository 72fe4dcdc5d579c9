"""The odds that a guess is right, if its parent is: a logistic model, fitted as the text unfolds.

Each weight has a variance, as in a Kalman filter, so a few misses correct a weight that is little
known. Each sequence adds a bias of its own, since one text can be harder than another.
"""

import math
from collections.abc import Sequence

from paceline.drafting.base import Guesses
from paceline.sampling.filters import Scores

BRANCHES = 3  # guesses that are taken from one drafter at one node
_SHARPNESS = 1.6  # a draft's best guess is right more often than its own softmax says

# A guess's features, where the draft was asked: 1; the log-odds that it gives the guess; whether
# lookup agrees, and on what length of match; the length on which lookup disagrees.
_DRAFT_WEIGHTS = (-0.4, 0.65, 0.5, 0.5, -0.2)
# Where it was not: 1; the log of lookup's match; the log of its share of the votes; a deep node.
_LOOKUP_WEIGHTS = (-1.5, 1.2, 1.0, 0.0)

Features = tuple[float, ...]


class Weight:
    __slots__ = ("drift", "mean", "most_variance", "variance")

    def __init__(self, mean: float, variance: float, drift: float) -> None:
        self.mean, self.variance, self.most_variance, self.drift = mean, variance, variance, drift

    def age(self) -> None:
        self.variance = min(self.variance + self.drift, self.most_variance)


def sequence_bias() -> Weight:
    return Weight(0.0, variance=0.5, drift=0.004)


class Logistic:
    def __init__(self, prior: Sequence[float]) -> None:
        bias, *others = prior
        self.weights = [Weight(bias, 0.7, 2e-4), *(Weight(mean, 0.02, 5e-6) for mean in others)]

    def odds(self, features: Features, bias: Weight) -> float:
        total = bias.mean
        for weight, feature in zip(self.weights, features, strict=True):
            total += weight.mean * feature
        return 1 / (1 + math.exp(-max(total, -30)))

    def learn(self, features: Features, bias: Weight, odds: float, right: bool) -> None:
        terms = [
            (bias, 1.0),
            *(term for term in zip(self.weights, features, strict=True) if term[1]),
        ]
        curvature = odds * (1 - odds)
        damping = 1 + curvature * sum(weight.variance * x * x for weight, x in terms)
        for weight, feature in terms:
            gain = weight.variance * feature / damping
            weight.mean += gain * (right - odds)
            weight.variance *= 1 - gain * feature * curvature
            weight.age()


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
    ranked = sorted(zip(scores.values.tolist(), scores.tokens.tolist(), strict=True), reverse=True)
    top = ranked[0][0]
    weights = {token: math.exp((value - top) * _SHARPNESS) for value, token in ranked}
    total = sum(weights.values())
    best = [token for _, token in ranked[:BRANCHES]]
    strength = {token: (own[1], math.exp(own[2])) for token, own in lookup.items()}
    backing = sum(length * share for length, share in strength.values())
    features: dict[int, Features] = {}
    for token in (*best, *lookup):
        chance = min(max(weights.get(token, 0.0) / total, 0.002), 0.998)
        length, share = strength.get(token, (0.0, 0.0))
        own = length * share
        features[token] = (1.0, math.log(chance / (1 - chance)), share, own, backing - own)
    return features
