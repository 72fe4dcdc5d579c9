"""Chooses one request's tokens, one at a time. It knows nothing of speculation."""

import copy
import secrets
from collections.abc import Callable, Collection, Sequence

import numpy as np

from paceline.sampling.filters import Scores, filtered, largest, tempered
from paceline.sampling.grammar import Grammar
from paceline.sampling.noise import Noise, Purpose
from paceline.sampling.params import SamplingParams
from paceline.sampling.penalties import Penalties

_COLDEST = 1e-20  # any logit divided by this still fits in float32


class Sampler:
    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        end_tokens: Collection[int],
        choice: int = 0,
        grammar: Grammar | None = None,
    ) -> None:
        self.params, self.choice, self.grammar = params, choice, grammar
        self.temperature = max(params.temperature, _COLDEST) if params.temperature else 0.0
        self.seed = secrets.randbits(64) if params.seed is None else params.seed
        self.end_tokens = frozenset(params.stop_token_ids).union(
            () if params.ignore_eos else end_tokens
        )
        self.penalties = Penalties(params, prompt)
        self.chosen = 0

    @property
    def is_stateless(self) -> bool:
        """Whether the next token follows from its row of logits and its position alone."""
        return not (self._adjusts or self.grammar)

    def shortcut(self, best: Callable[[], int]) -> int | None:
        """The next token, if no more of the row decides it than which logit is the largest."""
        if self.grammar and self.grammar.forced:
            return self.grammar.forced[0]
        if self.temperature or self._adjusts:
            return None
        token = best()
        return token if not self.grammar or self.grammar.allows(token, self.end_tokens) else None

    def choose(self, logits: np.ndarray) -> int:
        if self.temperature:
            return self.noise(Purpose.CHOICE).sample(*self.distribution(logits))
        if self.grammar:
            tokens, values = self._candidates(logits)
            return int(tokens[values.argmax()])
        return int(self._adjusted(logits).argmax())

    def distribution(self, logits: np.ndarray) -> Scores:
        """The next token is a draw from the softmax of these."""
        return filtered(tempered(self._candidates(logits), self.temperature), self.params)

    def record(self, token: int) -> None:
        if self.grammar:
            self.grammar.advance(token)
        self.chosen += 1
        self.penalties.record(token)

    def noise(self, purpose: Purpose, ahead: int = 0) -> Noise:
        """For the next token, or for the one `ahead` of it."""
        if purpose is Purpose.CHOICE:
            return Noise(self.seed, self.choice, self.chosen + ahead, purpose)
        # Fresh in each round: block verification has looked at the draws beyond those that it
        # keeps, so using them again would favour the guesses that fail.
        return Noise(self.seed, self.choice, self.chosen, purpose, ahead)

    def anticipate(self, guesses: Scores, ahead: int) -> Scores:
        """A draft's logits, shifted by the noise that will choose that token."""
        if not self.temperature:
            return guesses
        tokens, values = filtered(tempered(guesses, self.temperature), self.params)
        noisy = values + self.noise(Purpose.CHOICE, ahead).gumbel(tokens)
        return Scores(tokens, noisy * self.temperature)

    def fork(self) -> "Sampler":
        """A copy that can be run ahead over tokens that may not stand."""
        twin = copy.copy(self)
        twin.penalties = copy.copy(self.penalties)
        twin.grammar = self.grammar and self.grammar.fork()
        return twin

    def _candidates(self, logits: np.ndarray) -> Scores:
        if not self.grammar:
            return Scores(np.arange(len(logits), dtype=np.uint32), self._adjusted(logits))
        tokens = self.grammar.allowed(
            self.end_tokens if self.chosen >= self.params.min_tokens else ()
        )
        values = self._adjusted(logits).take(tokens)
        # The grammar outranks min_tokens, where that bars all that it allows.
        return Scores(tokens, values if values.max() > -np.inf else logits[tokens])

    @property
    def _adjusts(self) -> bool:
        return self.penalties.any or self.chosen < self.params.min_tokens

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        if not self._adjusts:
            return logits
        logits = self.penalties.applied(logits)
        if self.chosen < self.params.min_tokens:
            logits[list(self.end_tokens)] = -np.inf
        return logits


def log_probabilities(logits: np.ndarray, chosen: int, alternatives: int) -> dict[int, float]:
    """The chosen token's, then those of the likeliest tokens, falling."""
    shifted = logits - logits.max()
    offset = float(np.log(np.exp(shifted).sum()))
    count = min(alternatives, len(logits))
    tokens = [chosen, *largest(shifted, count).tolist()] if count else [chosen]
    pairs = zip(tokens, shifted[tokens].tolist(), strict=True)
    return {token: value - offset for token, value in pairs}
