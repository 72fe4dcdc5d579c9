"""Log-probabilities in the two shapes that OpenAI has for them."""

import codecs
from typing import Any

from paceline.engine.sequence import Sequence
from paceline.outputs import Chunk
from paceline.text.tokenizer import Tokenizer

_LOWEST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class ChatLogprobs:
    """For one choice. The chosen token is among the alternatives only if it ranks there."""

    def __init__(self, tokenizer: Tokenizer, alternatives: int) -> None:
        self._tokenizer, self._alternatives = tokenizer, alternatives

    def of(self, chunk: Chunk) -> dict[str, Any]:
        content = []
        for token, row in zip(chunk.token_ids, chunk.logprobs or (), strict=True):
            top = [self._entry(*pair) for pair in _ranked(row)[: self._alternatives]]
            content.append(self._entry(token, row[token]) | {"top_logprobs": top})
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> dict[str, Any]:
        return {
            "token": _spelling(self._tokenizer, token),
            "logprob": max(logprob, _LOWEST),
            "bytes": list(self._tokenizer.token_bytes(token)) or None,
        }


class TextLogprobs:
    """For one choice. The chosen token is always among the alternatives."""

    def __init__(self, tokenizer: Tokenizer, sequence: Sequence, echo: str | None) -> None:
        """With `echo`, the text of the sequence's prompt, that prompt's tokens come first."""
        self._tokenizer, self._offset = tokenizer, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._prompt: list[tuple[int, dict[int, float] | None]] = []
        self._prompt_offsets: list[int] = []
        if echo is not None:
            prompt = sequence.tokens[: sequence.prompt_length]
            self._prompt = list(zip(prompt, sequence.prompt_logprobs, strict=True))
            self._prompt_offsets = list(map(self._advance, prompt))
            self._offset = len(echo)  # which may spell out special tokens

    def of(self, chunk: Chunk) -> dict[str, Any]:
        rows = [*self._prompt, *zip(chunk.token_ids, chunk.logprobs or (), strict=True)]
        offsets = [*self._prompt_offsets, *map(self._advance, chunk.token_ids)]
        self._prompt, self._prompt_offsets = [], []
        return {
            "tokens": [_spelling(self._tokenizer, token) for token, _ in rows],
            "token_logprobs": [row and max(row[token], _LOWEST) for token, row in rows],
            "top_logprobs": [row and self._by_spelling(row) for _, row in rows],
            "text_offset": offsets,
        }

    def _by_spelling(self, row: dict[int, float]) -> dict[str, float]:
        return {_spelling(self._tokenizer, t): max(value, _LOWEST) for t, value in _ranked(row)}

    def _advance(self, token: int) -> int:
        start = self._offset
        self._offset += len(self._decoder.decode(self._tokenizer.token_bytes(token)))
        return start


def _ranked(row: dict[int, float]) -> list[tuple[int, float]]:
    return sorted(row.items(), key=lambda pair: -pair[1])


def _spelling(tokenizer: Tokenizer, token: int) -> str:
    """Different for every token, even those that add no text or part of a character."""
    data = tokenizer.token_bytes(token)
    try:
        return data.decode() or tokenizer.decode([token], special=True) or f"token_id:{token}"
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
