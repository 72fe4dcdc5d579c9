"""One request inside the engine: its tokens, its pages, and when it stops."""

from collections.abc import Callable
from collections.abc import Sequence as Items

import numpy as np

from paceline.backends.batch import Place
from paceline.drafting.scout import Scout
from paceline.engine.counters import Tally
from paceline.outputs import Chunk, Completion, FinishReason, Source, Stats
from paceline.sampling.sampler import Sampler, log_probabilities
from paceline.text.reply import Parts, ReplyParser
from paceline.text.stream import TextStream


class Sequence:
    def __init__(
        self,
        prompt: Items[int],
        sampler: Sampler,
        text: TextStream,
        max_tokens: int,
        parser: ReplyParser | None = None,
        speculate: bool = True,
        cache_salt: bytes = b"",
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_tokens
        self.sampler, self.text, self.parser, self.speculate = sampler, text, parser, speculate
        self.scout = Scout(sampler.grammar) if sampler.grammar else None
        self.pieces: list[str] = []  # the text that each token of the reply released
        self.sources: list[Source] = []
        self.tokens_read = 0
        self.logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[dict[int, float] | None] = [None]  # nothing predicts the first
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

        self.place = Place([])
        self.cache_salt = cache_salt  # only sequences with the same one share pages
        self.page_keys: list[bytes] = []
        self.computed = 0  # tokens in the cache; all but the newest, while decoding

        self.cached_tokens, self.tally = 0, Tally()
        self.submitted_at = self.first_token_at = self.last_token_at = 0.0  # by the engine's clock

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def prefill_length(self) -> int:
        """Tokens to compute in chunks. After preemption the newest is left for an ordinary round,
        so that rejection sampling and the figures go on as if nothing had happened.
        """
        return len(self.tokens) - (self.generated > 0)

    @property
    def decoding(self) -> bool:
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def room(self) -> int:
        """How many guesses could still be accepted, with one token of the target's after them."""
        return self.max_length - len(self.tokens) - 1 if self.speculate else 0

    @property
    def scoring(self) -> bool:
        """Whether it still needs the logits of its prompt's rows."""
        wanted = self.sampler.params.prompt_logprobs is not None
        return wanted and len(self.prompt_logprobs) < self.prompt_length

    @property
    def has_news(self) -> bool:
        """Whether there is anything to `read`."""
        return self.generated > self.tokens_read or self.finished

    @property
    def accepted_per_position(self) -> list[int]:
        positions = range(len(self.tally.drafted_per_position))
        return [self.tally.accepted_per_position[position] for position in positions]

    def append(self, token: int, now: float, source: Source = "target") -> None:
        sampler, text = self.sampler, self.text
        sampler.record(token)
        self.tokens.append(token)
        self.sources.append(source)
        self.last_token_at, generated = now, len(self.sources)
        if generated == 1:
            self.first_token_at = now
        ends = token in sampler.end_tokens
        piece = "" if ends else text.push(token, generated >= sampler.params.min_tokens)
        if ends or text.stopped or (sampler.grammar and sampler.grammar.complete):
            self.finish_reason = "stop"
        elif len(self.tokens) == self.max_length:
            self.finish_reason = "length"
        if last := self.finish_reason is not None:
            piece += text.finish()
        self.pieces.append(piece)
        if self.parser:
            self.parser.push(None if ends else token, piece, text.decoded, last)

    def score(self, logits: Callable[[int], np.ndarray], stop: int) -> None:
        """Notes the prompt's log-probabilities from `logits(position)`, for positions to `stop`."""
        alternatives = self.sampler.params.prompt_logprobs or 0
        try:
            for at in range(len(self.prompt_logprobs), min(stop + 1, self.prompt_length)):
                row = log_probabilities(logits(at - 1), self.tokens[at], alternatives)
                self.prompt_logprobs.append(row)
        except Exception as error:  # noqa: BLE001 (its reader raises it, and the others go on)
            self.error = error

    def read(self) -> Chunk:
        """What is new since the last call. Raises the request's error. Needs the engine's turn."""
        completion = self.completion() if self.finished else None
        first, self.tokens_read = self.tokens_read, self.generated
        text = "".join(pieces := self.pieces[first:])
        parts = self.parser.read() if self.parser else Parts(text, "", [])
        return Chunk(
            text=text,
            token_ids=self.tokens[self.prompt_length + first :],
            completion=completion,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
            logprobs=None if self.sampler.params.logprobs is None else self.logprobs[first:],
            pieces=pieces,
            sources=self.sources[first:],
        )

    def completion(self) -> Completion:
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None
        later, seconds = self.generated - 1, self.last_token_at - self.first_token_at
        rounds = self.tally.rounds
        stats = Stats(
            rounds=rounds,
            drafted=self.tally.drafted,
            accepted=self.tally.accepted,
            acceptance_length=later / rounds if rounds else 1.0,
            accepted_per_position=self.accepted_per_position,
            cached_tokens=self.cached_tokens,
            time_to_first_token=self.first_token_at - self.submitted_at,
            tokens_per_second=later / seconds if seconds > 0 else 0.0,
        )
        text, params = self.text.text, self.sampler.params
        parts = self.parser.whole() if self.parser else Parts(text, "", [])
        called = parts.tool_calls and self.finish_reason == "stop"
        return Completion(
            text=text,
            token_ids=self.tokens[self.prompt_length :],
            prompt_token_ids=self.tokens[: self.prompt_length],
            finish_reason="tool_calls" if called else self.finish_reason,
            logprobs=None if params.logprobs is None else self.logprobs,
            prompt_logprobs=None if params.prompt_logprobs is None else self.prompt_logprobs,
            stats=stats,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )
