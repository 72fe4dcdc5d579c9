"""What a benchmark times, and Paceline's own engine as one such thing."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Protocol

from paceline import LLM, Completion, SamplingParams
from paceline.bench.records import Reply, Sampling
from paceline.text.prompt_file import Prompt

SPECULATIVE = "speculative"
PLAIN = "plain"

# Stated outright, because every engine has other defaults for these.
FILTERS_OFF: dict[str, float] = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class Contender(Protocol):
    """Something that answers prompts and times its answers."""

    @property
    def name(self) -> str: ...

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Reply]:
        """Answers all the prompts at once, with nothing from a prefix cache."""
        ...


@dataclass(frozen=True)
class LocalContender:
    """An engine in this process, timed by its own statistics."""

    name: str
    llm: LLM

    def answer(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Reply]:
        completions = self.llm.chat(
            [prompt.messages for prompt in prompts], sampling_params(sampling)
        )
        return [_as_reply(completion) for completion in completions]


def sampling_params(sampling: Sampling) -> SamplingParams:
    return SamplingParams(**asdict(sampling), **FILTERS_OFF, cache_prompt=False)


def local_contenders(llm: LLM, with_plain: bool) -> list[Contender]:
    """The engine as it was loaded, then the same weights without the draft."""
    if llm.description.draft == "none":
        return [LocalContender(PLAIN, llm)]
    speculative = LocalContender(SPECULATIVE, llm)
    if not with_plain:
        return [speculative]
    return [speculative, LocalContender(PLAIN, llm.without_draft())]


def _as_reply(completion: Completion) -> Reply:
    stats = completion.stats
    decode_tokens = len(completion.token_ids) - 1
    return Reply(
        text=completion.text,
        tokens=len(completion.token_ids),
        time_to_first_token=stats.time_to_first_token,
        decode_tokens=decode_tokens,
        decode_seconds=decode_tokens / stats.tokens_per_second if decode_tokens else 0.0,
        rounds=stats.rounds,
        accepted_per_position=list(stats.accepted_per_position),
    )
