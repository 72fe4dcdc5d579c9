"""Puts a model in the user's seat, so that it writes prompts of the kind that it was tuned on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from random import Random
from typing import Any, NamedTuple

from paceline.sampling.params import SamplingParams
from paceline.text.tokenizer import Tokenizer
from paceline.training.topics import Seed

Message = dict[str, str]

_MIN_P = 0.03  # cuts the tail, where a small model's text falls apart


class Request(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    is_answer: bool


def sampling(random: Random, temperature: float, most: int, least: int = 0) -> SamplingParams:
    return SamplingParams(
        top_p=1.0,  # these three are stated, since a model may have other defaults
        top_k=0,
        repetition_penalty=1.0,
        min_p=_MIN_P,
        temperature=temperature,
        min_tokens=least,
        max_tokens=most,
        seed=random.getrandbits(63),
    )


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    raw: bool = False  # plain text, for a model with no chat template

    def encode(self, messages: Sequence[Message], thinking: bool | None = None) -> list[int]:
        """With `thinking` unset, the template decides."""
        if self.raw:
            return self.tokenizer.encode("".join(f"{each['content']}\n\n" for each in messages))
        arguments: dict[str, Any] = {} if thinking is None else {"enable_thinking": thinking}
        return self.tokenizer.encode_chat(messages, **arguments)

    def can_think(self) -> bool:
        greeting = [user_message("Hello")]
        return self.encode(greeting, thinking=True) != self.encode(greeting, thinking=False)

    def invention(self, earlier: Sequence[Message], seed: Seed, random: Random) -> Request:
        """Asks the model to go on with a user's turn that has only its opening words."""
        # Whatever the template, a turn and a longer one agree up to where the first ends.
        short, long = (
            self.encode([*earlier, user_message(seed.opening + more)]) for more in ("", " x")
        )
        agreeing = takewhile(lambda pair: pair[0] == pair[1], zip(short, long, strict=False))
        prompt = [token for token, _ in agreeing] or short  # raw text can begin with nothing
        params = sampling(random, seed.temperature, seed.most_tokens, seed.least_tokens)
        return Request(prompt, params, is_answer=False)

    def invented(self, seed: Seed, tokens: Sequence[int]) -> Message:
        text = b"".join(map(self.tokenizer.token_bytes, tokens)).decode(errors="ignore")
        return user_message(seed.opening + text)


def user_message(text: str) -> Message:
    return {"role": "user", "content": text}
