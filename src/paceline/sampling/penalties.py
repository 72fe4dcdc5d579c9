"""What one request does to its logits before temperature: its bias, then its penalties."""

from collections.abc import Sequence

import numpy as np

from paceline.sampling.params import SamplingParams


class Penalties:
    """Its arrays are replaced and never changed, so a shallow copy can run ahead."""

    def __init__(self, params: SamplingParams, prompt: Sequence[int]) -> None:
        self._repetition = params.repetition_penalty or 1.0
        self._presence, self._frequency = params.presence_penalty, params.frequency_penalty
        self._biased = np.fromiter(params.logit_bias, np.int64)
        self._biases = np.fromiter(params.logit_bias.values(), np.float64)
        self._seen = np.fromiter(set(prompt if self._repetition != 1 else ()), np.int64)
        self._said = np.empty(0, np.int64)  # each token of the reply, once
        self._counts = np.empty(0, np.float32)

    @property
    def any(self) -> bool:
        return bool(self._biased.size or self._seen.size or self._said.size)

    def record(self, token: int) -> None:
        if self._repetition != 1 and token not in self._seen:
            self._seen = np.append(self._seen, token)
        if self._presence or self._frequency:
            if (same := self._said == token).any():
                self._counts = self._counts + same
            else:
                self._said = np.append(self._said, token)
                self._counts = np.append(self._counts, np.float32(1))

    def applied(self, logits: np.ndarray) -> np.ndarray:
        """A copy."""
        logits = logits.copy()
        logits[self._biased] += self._biases
        seen = logits[self._seen]
        logits[self._seen] = seen * np.where(seen > 0, 1 / self._repetition, self._repetition)
        logits[self._said] -= self._presence + self._frequency * self._counts
        return logits
