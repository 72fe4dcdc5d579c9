"""What a benchmark records. Every reported figure is derived from these."""

from dataclasses import dataclass, field

from paceline.outputs import Description


@dataclass(frozen=True)
class Sampling:
    """The settings that every contender gets. Filters and penalties are always off."""

    max_tokens: int
    temperature: float
    seed: int


@dataclass(frozen=True)
class Setup:
    """What was measured, and on what."""

    model: str
    engine: Description | None  # the one in this process
    cpu: str
    sampling: Sampling
    streams: int
    repeats: int
    peers: dict[str, str]  # name to URL


@dataclass(frozen=True)
class Reply:
    """One answer. Its decoding is the `decode_seconds` that follow `time_to_first_token`."""

    text: str
    tokens: int
    time_to_first_token: float
    decode_tokens: int
    decode_seconds: float
    rounds: int | None = None  # of the peers, only Paceline's server tells
    accepted_per_position: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Trial:
    """One batch of prompts, answered by each contender in turn."""

    task: str
    batch: int
    repeat: int
    replies: dict[str, list[Reply]]  # by contender, then in the batch's order
