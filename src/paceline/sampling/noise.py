"""Randomness that belongs to a position: a hash of (seed, choice, token index, purpose, token).

Nothing here has state, so it does not matter who asks, how often, or in what order.
"""

import hashlib
from enum import IntEnum

import numpy as np

# Gumbel noise from 32 bits lies above -3.2, and passes 4 only when they reach `_LUCKY_BITS`.
_NOISE_FLOOR, _LUCKY_NOISE = -3.2, 4.0
_LUCKY_BITS = int(np.exp(-np.exp(-_LUCKY_NOISE)) * 2**16) << 16
_MULTIPLIERS = np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B), np.uint32(0xC2B2AE35)


class Purpose(IntEnum):
    """Rejection sampling is exact only if its three draws are independent."""

    CHOICE = 0  # the target's, which a coupled draft shares
    DRAFT = 1
    ACCEPT = 2
    RESAMPLE = 3


class Noise:
    def __init__(
        self, seed: int, choice: int, index: int, purpose: Purpose, depth: int = 0
    ) -> None:
        message = f"{seed:x} {choice} {index} {int(purpose)} {depth}".encode()
        self.keys = np.frombuffer(hashlib.blake2b(message, digest_size=8).digest(), "<u4")

    def uniform(self) -> float:
        return (int(self.keys[0]) + 0.5) / 2**32

    def gumbel(self, tokens: np.ndarray) -> np.ndarray:
        return _gumbel(self._bits(tokens))

    def sample(self, tokens: np.ndarray, scores: np.ndarray) -> int:
        """The token with the largest score + noise: a draw from softmax(scores)."""
        bits = self._bits(tokens)
        # Logarithms are the cost, and only a token that is near the top or lucky can win.
        near = scores > scores.max() + (_NOISE_FLOOR - _LUCKY_NOISE)
        able = (near | (bits >= _LUCKY_BITS)).nonzero()[0]
        return int(tokens[able[(scores[able] + _gumbel(bits[able])).argmax()]])

    def _bits(self, tokens: np.ndarray) -> np.ndarray:
        """The hash but for its last step, which changes only the low 16 bits."""
        bits = tokens.astype(np.uint32, copy=False) ^ self.keys[0]
        bits *= _MULTIPLIERS[0]
        bits ^= bits >> 15
        bits ^= self.keys[1]
        bits *= _MULTIPLIERS[1]
        bits ^= bits >> 15
        bits *= _MULTIPLIERS[2]
        return np.asarray(bits)


def _gumbel(bits: np.ndarray) -> np.ndarray:
    return np.asarray(-np.log(-np.log(((bits ^ (bits >> 16)) + 0.5) / 2**32)))
