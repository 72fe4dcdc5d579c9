"""Turns a reply's tokens into text as they come, and watches for stop strings."""

import codecs
from bisect import bisect_right
from collections.abc import Sequence

from paceline.text.tokenizer import Tokenizer

_LONGEST_UNFINISHED = 3  # bytes of a UTF-8 character, and so tokens too


class TextStream:
    """The text of one reply. What `push` and `finish` return, joined, always equals `text`."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]
    ) -> None:
        self.stopped = False
        self.decoded = 0  # characters, released or not
        self._tokenizer = tokenizer
        self._stops = sorted(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._prompt_tail = b"".join(map(tokenizer.token_bytes, prompt_ids[-_LONGEST_UNFINISHED:]))
        self._held = ""  # decoded, but possibly the start of a stop string
        self._released: list[str] = []

    @property
    def text(self) -> str:
        """All the text released so far. It ends before the stop string, if one came."""
        return "".join(self._released)

    def push(self, token: int, may_stop: bool = True) -> str:
        """Take the next token, and return the text that is now safe to show.

        Without `may_stop`, a stop string that this token completes is ordinary text.
        """
        if self.stopped:
            return ""
        pending = self._held + self._decode(token)
        self.decoded += len(pending) - len(self._held)
        stop = self._first_stop(pending) if may_stop else None
        self.stopped = stop is not None
        end = self._possible_stop(pending) if stop is None else stop
        self._held = "" if self.stopped else pending[end:]
        return self._release(pending[:end])

    def finish(self) -> str:
        """End the reply, and return what was held back. Half a character becomes U+FFFD."""
        if self.stopped:
            return ""
        rest, self._held = self._held + self._decoder.decode(b"", final=True), ""
        return self._release(rest)

    def _decode(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        if data and self._prompt_tail:
            if data[0] & 0xC0 == 0x80:  # the reply continues a character that the prompt began
                self._decoder.decode(self._prompt_tail)
            self._prompt_tail = b""
        return self._decoder.decode(data)

    def _first_stop(self, pending: str) -> int | None:
        """Find the earliest stop string that ends in the newest token's text."""
        present = (stop for stop in self._stops if stop in pending)
        starts = (pending.find(stop, max(0, len(self._held) - len(stop) + 1)) for stop in present)
        return min((start for start in starts if start >= 0), default=None)

    def _possible_stop(self, pending: str) -> int:
        """Find the earliest place from which later tokens could complete a stop string."""
        for start in range(len(pending)):
            tail = pending[start:]
            after = bisect_right(self._stops, tail)  # those that it starts come first from here
            if after < len(self._stops) and self._stops[after].startswith(tail):
                return start
        return len(pending)

    def _release(self, piece: str) -> str:
        self._released.append(piece)
        return piece
