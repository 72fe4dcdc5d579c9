"""Keeps the control tokens that a message spells out as text, so it cannot forge a turn.

Before rendering, each one in a message is swapped for a placeholder. The control tokens in the
rendered text are then the template's own. Those get aliases, the placeholders are swapped back,
and a tokenizer that knows only the aliases encodes the whole text at once.
"""

import re
import secrets
from functools import cached_property
from typing import Any

import tokenizers


class ControlGuard:
    """Separates a template's control tokens from look-alikes in its messages."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        added = backend.get_added_tokens_decoder()
        self.tokens = {token_id: token for token_id, token in added.items() if token.special}
        self._ids = {token.content: token_id for token_id, token in self.tokens.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._secret = secrets.token_hex(16)  # no message can imitate what it cannot guess
        self._placeholder = re.compile(rf"{self._secret}typed(\d+)_")

    def protect(self, value: Any) -> Any:
        """Put placeholders for the control tokens in every string within `value`."""
        if isinstance(value, str):
            return self._control.sub(lambda m: f"{self._secret}typed{self._ids[m[0]]}_", value)
        if isinstance(value, dict):
            return {self.protect(key): self.protect(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.protect(item) for item in value]
        return value

    def encode(self, rendered: str) -> list[int]:
        """Encode text that was rendered from protected messages."""
        if self._secret not in rendered:
            return list(self._backend.encode(rendered, add_special_tokens=False).ids)
        text = self._control.sub(lambda m: self._alias(self._ids[m[0]]), rendered)
        text = self._placeholder.sub(lambda m: self.tokens[int(m[1])].content, text)
        literal, originals = self._literal_tokenizer
        return [originals.get(i, i) for i in literal.encode(text, add_special_tokens=False).ids]

    def _alias(self, token_id: int) -> str:
        return f"<{self._secret}control{token_id}>"

    @cached_property
    def _literal_tokenizer(self) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """A copy that reads control tokens as text, and the real id of each of its aliases."""
        literal = tokenizers.Tokenizer.from_str(self._backend.to_str())
        literal.encode_special_tokens = True
        literal.add_tokens(
            [
                tokenizers.AddedToken(
                    self._alias(token_id),
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized,
                )
                for token_id, token in self.tokens.items()
            ]
        )
        ids = {token.content: i for i, token in literal.get_added_tokens_decoder().items()}
        return literal, {ids[self._alias(token_id)]: token_id for token_id in self.tokens}
