"""What a request gives back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls"]
Source = Literal["target", "draft", "lookup", "grammar"]  # who guessed a token; "target" if nobody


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
class ToolCall:
    index: int  # among the reply's calls
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Completion:
    text: str  # as the model wrote it, with any reasoning and calls
    token_ids: list[int]  # with the end token
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[dict[int, float]] | None  # before bias, penalties and temperature
    stats: Stats
    content: str = ""  # the text without its reasoning and calls
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    prompt_logprobs: list[dict[int, float] | None] | None = None  # None for the first token


@dataclass(frozen=True)
class Chunk:
    """A piece of a streamed reply. Each field joins to the completion's of the same name."""

    text: str
    token_ids: list[int]
    completion: Completion | None = None  # on the last piece
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # each comes whole
    logprobs: list[dict[int, float]] | None = None
    pieces: list[str] = field(default_factory=list)  # `text`, by the token that released it
    sources: list[Source] = field(default_factory=list)  # for each token


@dataclass(frozen=True)
class Description:
    """What an `LLM` ended up running."""

    model: str
    weight_format: str
    backend: str
    device: str
    threads: int
    draft: str
