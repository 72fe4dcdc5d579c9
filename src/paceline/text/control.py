"""Keeps the control tokens that a message spells out as text, so it cannot forge a turn.

Before rendering, each one in a message is swapped for a placeholder. The control tokens in the
rendered text are then the template's own. Those get aliases, the placeholders are swapped back,
and a tokenizer that knows only the aliases encodes the whole text at once.

Control tokens are the special ones, and the added ones that are tags, such as `<tool_call>`.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import tokenizers

_TAG = re.compile(r"<\S+>|\[\S+\]")


class ControlGuard:
    """Separates a template's control tokens from look-alikes in its messages."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.special = {token_id for token_id, token in added.items() if token.special}
        self.tokens = {i: t for i, t in added.items() if t.special or _TAG.fullmatch(t.content)}
        self._ids = {token.content: token_id for token_id, token in self.tokens.items()}
        self._control = _any_of(self._ids)
        self._special = _any_of(added[token_id].content for token_id in self.special)
        self._secret = secrets.token_hex(16)  # no message can imitate what it cannot guess
        self._placeholder = re.compile(rf"{self._secret}typed(\d+)_")

    def protect(self, value: Any) -> Any:
        """Put placeholders for the control tokens in every string within `value`."""
        if isinstance(value, str):
            return self._control.sub(self._hold_place, value)
        if isinstance(value, Mapping):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value

    def protect_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier reply keeps its tags: templates look for `</think>` in it."""
        protected: dict[str, Any] = self.protect(message)
        if message["role"] == "assistant":
            protected["content"] = self._special.sub(self._hold_place, message["content"])
        return protected

    def encode(self, rendered: str) -> list[int]:
        """Encode text that was rendered from protected messages."""
        if self._secret not in rendered:
            return encode(self._backend, rendered)
        text = self._control.sub(lambda m: self._alias(self._ids[m[0]]), rendered)
        text = self._placeholder.sub(lambda m: self.tokens[int(m[1])].content, text)
        literal, originals = self._literal_tokenizer
        return [originals.get(i, i) for i in encode(literal, text)]

    def _hold_place(self, match: re.Match[str]) -> str:
        return f"{self._secret}typed{self._ids[match[0]]}_"

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}control{token_id}>"

    @cached_property
    def _literal_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """One that reads control tokens as text, and the real id of each of its added tokens."""
        literal = tokenizers.Tokenizer(self._backend.model)  # shared, not copied
        literal.normalizer = self._backend.normalizer
        literal.pre_tokenizer = self._backend.pre_tokenizer
        added = self._backend.get_added_tokens_decoder() | {
            token_id: tokenizers.AddedToken(
                self._alias(token_id),
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized,
            )
            for token_id, token in self.tokens.items()
        }
        literal.add_tokens(list(added.values()))
        ids = {token.content: i for i, token in literal.get_added_tokens_decoder().items()}
        return literal, {ids[token.content]: i for i, token in added.items()}


def encode(backend: tokenizers.Tokenizer, text: str, start: bool = False) -> list[int]:
    """As a batch of one, since only those let other threads run meanwhile."""
    return list(backend.encode_batch_fast([text], add_special_tokens=start)[0].ids)


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")
