"""Splits a reply into reasoning, content and tool calls as its tokens come.

A format is read by a generator, which yields whenever it needs more text. It never learns where
the pieces were cut, so a streamed reply parses exactly as a whole one.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from paceline.outputs import ToolCall
from paceline.text.markers import Markers

T = TypeVar("T")
Reading: TypeAlias = Generator[None, None, T]
Call: TypeAlias = tuple[str, str]  # a tool's name, and its arguments as JSON

SPACE = " \t\r\n"


class Parts(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCall]


class Scanner:
    """What a format reads from, and writes to."""

    def __init__(self) -> None:
        self.unread, self.ended = "", False
        self.trimmed = ""  # the white space that the last `until` left out
        self.content: list[str] = []
        self.reasoning: list[str] = []
        self.tool_calls: list[ToolCall] = []

    def add_calls(self, calls: Iterable[Call]) -> None:
        for name, arguments in calls:
            self.tool_calls.append(ToolCall(len(self.tool_calls), name, arguments))

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def skip(self, characters: str) -> Reading[str]:
        """Takes a run of these characters."""
        while not (rest := self.unread.lstrip(characters)) and not self.ended:
            yield
        return self.take(len(self.unread) - len(rest))

    def accept(self, marker: str) -> Reading[bool]:
        """Takes the marker if it comes next, white space aside."""
        while True:
            rest = self.unread.lstrip(SPACE)
            if rest.startswith(marker):
                self.unread = rest[len(marker) :]
                return True
            if self.ended or not marker.startswith(rest):
                return False
            yield

    def until(self, marker: str, into: list[str], trim: bool = False) -> Reading[bool]:
        """Moves text up to the marker, and takes that too. False if the reply ended first."""
        while (start := self.unread.find(marker)) < 0 and not self.ended:
            into.append(self.take(self._trim(self._possible_start(marker), trim)))
            yield
        if start < 0:
            yield from self.rest(into)
            return False
        end = self._trim(start, trim)
        into.append(self.take(end))
        self.trimmed = self.take(start - end)
        self.take(len(marker))
        return True

    def rest(self, into: list[str]) -> Reading[None]:
        while True:
            into.append(self.take(len(self.unread)))
            if self.ended:
                return
            yield

    def _possible_start(self, marker: str) -> int:
        start = self.unread.find(marker[0], max(0, len(self.unread) - len(marker)))
        while start >= 0 and not marker.startswith(self.unread[start:]):
            start = self.unread.find(marker[0], start + 1)
        return len(self.unread) if start < 0 else start

    def _trim(self, end: int, trim: bool) -> int:
        return len(self.unread[:end].rstrip(SPACE)) if trim else end


class ReplyParser:
    """One reply's parts. It follows the text that is released, so stop strings cut it too."""

    def __init__(self, markers: Markers, read: Callable[[Scanner], Reading[Any]]) -> None:
        self._markers, self._scanner = markers, Scanner()
        self._reading = read(self._scanner)
        self._waiting = ""  # released, but part of a marker that is not yet released in full
        self._passed = 0  # characters before those
        self._signs: deque[tuple[int, int, str]] = deque()  # markers' starts, ends and signs
        self._read = (0, 0, 0)
        self._tokens = 0
        self.reasoning_tokens = 0  # from the reply's start to the end of its reasoning

    def push(self, token: int | None, piece: str, decoded: int, last: bool) -> None:
        """`piece` is the text that the token released, of `decoded` characters so far in all.

        An end token is given as None.
        """
        if token is not None and (sign := self._markers.signs.get(token)):
            self._signs.append((decoded - len(self._markers.shown(token)), decoded, sign))
        self._waiting += piece
        while self._signs and self._signs[0][1] <= self._passed + len(self._waiting):
            start, end, sign = self._signs.popleft()
            self._scanner.unread += self._pass(start) + sign
            self._pass(end)
        whole = self._passed + len(self._waiting)
        stop = min(self._signs[0][0], whole) if self._signs and not last else whole
        self._scanner.unread += self._pass(stop)
        self._scanner.ended = last
        self._tokens += 1
        thoughts = len(self._scanner.reasoning)
        next(self._reading, None)
        if len(self._scanner.reasoning) > thoughts:
            self.reasoning_tokens = self._tokens

    def read(self) -> Parts:
        """What is new since the last call."""
        scanner, parts = self._scanner, self._parts(*self._read)
        self._read = len(scanner.content), len(scanner.reasoning), len(scanner.tool_calls)
        return parts

    def whole(self) -> Parts:
        return self._parts(0, 0, 0)

    def _parts(self, content: int, reasoning: int, calls: int) -> Parts:
        scanner, unmark = self._scanner, self._markers.unmark
        return Parts(
            unmark("".join(scanner.content[content:])),
            unmark("".join(scanner.reasoning[reasoning:])),
            scanner.tool_calls[calls:],
        )

    def _pass(self, end: int) -> str:
        count, self._passed = end - self._passed, end
        passed, self._waiting = self._waiting[:count], self._waiting[count:]
        return passed
