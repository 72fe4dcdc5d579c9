"""Classic rejection sampling, for drafts that draw their guesses with noise of their own.

The reply has exactly the target's distribution, but is not the text that plain decoding draws.
`standard` judges each guess alone. `block` (Sun et al., arXiv 2403.10444) judges whole prefixes,
and keeps at least as many on average.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from paceline.sampling.filters import Scores, tempered
from paceline.sampling.noise import Purpose
from paceline.sampling.sampler import Sampler

RejectionMethod = Literal["standard", "block"]


class Draw(NamedTuple):
    """A guess, and the draft's logits that it was drawn from, before temperature."""

    token: int
    scores: Scores


class _Position(NamedTuple):
    target: np.ndarray  # p, [vocabulary]
    draft: np.ndarray  # q, [vocabulary]; zeros after the last guess

    def residual(self, weight: float) -> np.ndarray:
        return np.asarray(weight * self.target - self.draft).clip(min=0)


def draw(sampler: Sampler, scores: Scores, ahead: int) -> Draw:
    noise = sampler.noise(Purpose.DRAFT, ahead)
    return Draw(noise.sample(*tempered(scores, sampler.temperature)), scores)


def verify(
    method: RejectionMethod,
    sampler: Sampler,
    draws: Sequence[Draw],
    logits: Callable[[int], np.ndarray],
) -> list[int]:
    """The guesses that stand, and one token more. `logits(i)` is the target's after i guesses."""
    judge = _standard if method == "standard" else _block
    uniforms = [sampler.noise(Purpose.ACCEPT, ahead).uniform() for ahead in range(len(draws))]
    tokens = [guess.token for guess in draws]
    kept, weights = judge(_positions(sampler, draws, logits), tokens, uniforms)
    possible = np.flatnonzero(weights)
    last = sampler.noise(Purpose.RESAMPLE, kept).sample(possible, np.log(weights[possible]))
    return [*tokens[:kept], last]


def _positions(
    sampler: Sampler, draws: Sequence[Draw], logits: Callable[[int], np.ndarray]
) -> Iterator[_Position]:
    sampler = sampler.fork()
    for index in range(len(draws) + 1):
        row = logits(index)
        position = _Position(np.zeros(len(row)), np.zeros(len(row)))
        kept = sampler.distribution(row)
        position.target[kept.tokens] = kept.probabilities()
        if index < len(draws):
            token, scores = draws[index]
            position.draft[scores.tokens] = tempered(scores, sampler.temperature).probabilities()
            sampler.record(token)
        yield position


def _standard(
    positions: Iterator[_Position], tokens: Sequence[int], uniforms: Sequence[float]
) -> tuple[int, np.ndarray]:
    for index, token in enumerate(tokens):
        position = next(positions)
        if uniforms[index] * position.draft[token] >= position.target[token]:
            return index, _or_target(position, 1.0)
    return len(tokens), next(positions).target


def _block(
    positions: Iterator[_Position], tokens: Sequence[int], uniforms: Sequence[float]
) -> tuple[int, np.ndarray]:
    position, weight = next(positions), 1.0
    verdict = 0, _or_target(position, weight)
    for index, token in enumerate(tokens):
        weight = min(1.0, weight * position.target[token] / position.draft[token])
        position = next(positions)
        # After the last guess the draft is all zeros, so this chance comes to `weight`.
        mass = position.residual(weight).sum()
        if uniforms[index] * (mass + 1 - weight) <= mass:
            verdict = index + 1, _or_target(position, weight)
    return verdict


def _or_target(position: _Position, weight: float) -> np.ndarray:
    """The residual, which is empty only where draft and target agree to the last bit."""
    residual = position.residual(weight)
    return residual if residual.any() else position.target
