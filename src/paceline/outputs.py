"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Stats:
    rounds: int  # target passes after the prompt
    drafted: int  # guesses that the target checked
    accepted: int
    acceptance_length: float  # tokens after the first, divided by `rounds`; 1 with no rounds
    accepted_per_position: list[int]  # how many rounds accepted a first guess, a second, ...
    cached_tokens: int  # of the prompt, taken from the prefix cache
    time_to_first_token: float  # seconds from submission
    tokens_per_second: float  # after the first; 0 if there is only one


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end token
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[dict[int, float]] | None  # before bias, penalties and temperature
    stats: Stats


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed reply. The pieces' texts and tokens join to the completion's."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None  # on the last piece


@dataclass(frozen=True)
class Description:
    """What an `LLM` ended up running."""

    model: str
    weight_format: str
    backend: str
    device: str
    threads: int
    draft: str
