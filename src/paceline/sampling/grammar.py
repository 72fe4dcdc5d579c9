"""Where one reply stands in its grammar, and so which tokens may come next.

Where the grammar leaves no choice of text, it leaves none of tokens either: they are the ones that
the tokenizer would make. That is the spelling that the model knows, and it is certain in advance.
"""

import copy
from collections.abc import Collection
from typing import TYPE_CHECKING, Self

import numpy as np

from paceline.errors import RequestError

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Grammar:
    """`ends` are the tokens that would end the reply, which only a whole match may do."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int, model_ends: Collection[int]) -> None:
        self.matcher, self.vocab_size, self.model_ends = matcher, vocab_size, model_ends
        self.tokens: list[int] = []
        self.forced = matcher.compute_ff_tokens()  # the next tokens, as far as they are certain
        self.complete = False  # nothing can follow

    def allows(self, token: int, ends: Collection[int]) -> bool:
        """Far cheaper than `allowed`. Neither is for a token that is forced."""
        return self._continues(token) or (token in ends and self.matcher.is_accepting())

    def allowed(self, ends: Collection[int]) -> np.ndarray:
        """The tokens that may come next, rising; never none."""
        if self.complete:  # rejection sampling looks one token past the end
            return np.arange(self.vocab_size)
        if self.forced:
            return np.array(self.forced[:1])
        mask = allowed_mask(self.matcher, self.vocab_size)
        self._check()
        if self.matcher.is_accepting():
            mask[list(ends if ends or mask.any() else self.model_ends)] = True
        if not mask.any():
            raise RequestError("No token of this model can continue the grammar. Change it.")
        return np.flatnonzero(mask)

    def advance(self, token: int) -> None:
        if self.complete or not (self.forced or self._continues(token)):  # an end token
            self._check()
            self.complete = True
            return
        self.matcher.consume_token(token)
        self.tokens.append(token)
        self.complete = self.matcher.is_stopped()
        self.forced = self.forced[1:] or ([] if self.complete else self.matcher.compute_ff_tokens())
        self._check()

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.matcher, twin.tokens = self.matcher.deep_copy(), self.tokens.copy()
        return twin

    def _continues(self, token: int) -> bool:
        return self.matcher.validate_tokens([token]) == 1

    def _check(self) -> None:
        if self.matcher.is_error():
            reason = summary(self.matcher.get_error())
            when = "during the reply" if self.tokens else "at its start"
            raise RequestError(
                f"The grammar failed {when}: {reason}. Simplify it, and let any recursion end."
            )


def allowed_mask(matcher: "LLMatcher", vocab_size: int) -> np.ndarray:
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    return np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)


def summary(error: str) -> str:
    """llguidance quotes the grammar, which may be long."""
    text = " ".join(error.split())
    return text if len(text) <= 400 else f"{text[:250]} ... {text[-150:]}"
