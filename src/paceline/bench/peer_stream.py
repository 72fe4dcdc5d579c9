"""Turns the timed chunks of a streamed chat completion into a `Reply`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from paceline.bench.errors import PeerError
from paceline.bench.records import Reply

# Chunks that follow the first this closely were made with it, and only sent apart.
_BURST_SECONDS = 0.002


class _Delta(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Stats(BaseModel):
    rounds: int | None = None
    accepted_per_position: list[int] = []


class _Choice(BaseModel):
    delta: _Delta = _Delta()
    finish_reason: str | None = None
    stats: _Stats | None = None  # Paceline's own addition


class _Usage(BaseModel):
    completion_tokens: int


class Chunk(BaseModel):
    """The parts of a streamed event that a timing needs."""

    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None

    @property
    def text(self) -> str:
        deltas = (choice.delta for choice in self.choices)
        return "".join(
            (delta.reasoning_content or delta.reasoning or "") + (delta.content or "")
            for delta in deltas
        )

    @property
    def finishes(self) -> bool:
        return any(choice.finish_reason for choice in self.choices)


class Arrival(NamedTuple):
    """A chunk and when it came."""

    seconds: float  # since submission
    chunk: Chunk


def reply_from_stream(arrivals: Sequence[Arrival], count_tokens: Callable[[str], int]) -> Reply:
    """Times the tokens that came after the first delivery of text, up to the finish.

    A server may deliver several tokens at first, or hold the first back. Those were made before
    the clock starts, so all of them are left out, not just one. The clock stops at the finish and
    not at the last text, since the end token is counted and has no text.
    """
    finish, tokens = _finish_and_token_count(arrivals)
    pieces = [(seconds, chunk.text) for seconds, chunk in arrivals if chunk.text]
    if not pieces:
        return Reply("", tokens, finish, decode_tokens=0, decode_seconds=0.0)

    burst_end = pieces[0][0] + _BURST_SECONDS
    opening = [(seconds, text) for seconds, text in pieces if seconds <= burst_end]
    start = opening[-1][0]
    opening_tokens = count_tokens("".join(text for _, text in opening))
    decode_tokens = max(tokens - opening_tokens, 0) if finish > burst_end else 0
    reported = (choice.stats for _, chunk in arrivals for choice in chunk.choices if choice.stats)
    return Reply(
        text="".join(text for _, text in pieces),
        tokens=tokens,
        time_to_first_token=start,
        decode_tokens=decode_tokens,
        decode_seconds=finish - start if decode_tokens else 0.0,
        **next(reported, _Stats()).model_dump(),
    )


def _finish_and_token_count(arrivals: Sequence[Arrival]) -> tuple[float, int]:
    errors = [chunk.error for _, chunk in arrivals if chunk.error]
    if errors:
        raise PeerError(f"it reported the error {errors[0]!r}. See the server's log.")
    finishes = [seconds for seconds, chunk in arrivals if chunk.finishes]
    if not finishes:
        raise PeerError("its stream ended without a `finish_reason`. See the server's log.")
    usages = [chunk.usage for _, chunk in arrivals if chunk.usage]
    if not usages:
        raise PeerError(
            "its stream has no `usage`, so its tokens cannot be counted. "
            "Use a version of the server that supports `stream_options.include_usage`."
        )
    return finishes[0], usages[-1].completion_tokens
