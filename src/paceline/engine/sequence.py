"""One request inside the engine: its tokens, its pages, and when it stops."""

from collections.abc import Sequence as Items

from paceline.backends.batch import Place
from paceline.drafting.scout import Scout
from paceline.outputs import Chunk, Completion, FinishReason, Source, Stats
from paceline.sampling.sampler import Sampler
from paceline.text.reply import Parts, ReplyParser
from paceline.text.stream import TextStream


class Sequence:
    def __init__(
        self,
        prompt: Items[int],
        sampler: Sampler,
        text: TextStream,
        max_tokens: int,
        now: float,
        parser: ReplyParser | None = None,
        speculate: bool = True,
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
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

        self.place = Place([])
        self.cache_salt = b""  # only sequences with the same one share pages
        self.page_keys: list[bytes] = []
        self.computed = 0  # tokens in the cache; all but the newest, while decoding

        self.cached_tokens = self.rounds = self.drafted = 0
        self.accepted_per_position: list[int] = []
        self.submitted_at = self.first_token_at = self.last_token_at = now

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
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def room(self) -> int:
        """How many guesses could still be accepted, with one token of the target's after them."""
        return self.max_length - len(self.tokens) - 1 if self.speculate else 0

    def append(self, token: int, now: float, source: Source = "target") -> None:
        self.sampler.record(token)
        self.tokens.append(token)
        self.sources.append(source)
        self.last_token_at = now
        if self.generated == 1:
            self.first_token_at = now
        piece = ""
        if ends := token in self.sampler.end_tokens:
            self.finish_reason = "stop"
        else:
            may_stop = self.generated >= self.sampler.params.min_tokens
            piece = self.text.push(token, may_stop)
            if self.text.stopped or (self.sampler.grammar and self.sampler.grammar.complete):
                self.finish_reason = "stop"
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
        if self.finished:
            piece += self.text.finish()
        self.pieces.append(piece)
        if self.parser:
            self.parser.push(None if ends else token, piece, self.text.decoded, self.finished)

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

    def count_round(self, drafted: int, depth: int, accepted: int) -> None:
        self.rounds += 1
        self.drafted += drafted
        self.accepted_per_position += [0] * (depth - len(self.accepted_per_position))
        for position in range(accepted):
            self.accepted_per_position[position] += 1

    def completion(self) -> Completion:
        if self.error is not None:
            raise self.error
        assert self.finish_reason is not None
        later, seconds = self.generated - 1, self.last_token_at - self.first_token_at
        stats = Stats(
            rounds=self.rounds,
            drafted=self.drafted,
            accepted=sum(self.accepted_per_position),
            acceptance_length=later / self.rounds if self.rounds else 1.0,
            accepted_per_position=self.accepted_per_position,
            cached_tokens=self.cached_tokens,
            time_to_first_token=self.first_token_at - self.submitted_at,
            tokens_per_second=later / seconds if seconds > 0 else 0.0,
        )
        text = self.text.text
        parts = self.parser.whole() if self.parser else Parts(text, "", [])
        called = parts.tool_calls and self.finish_reason == "stop"
        return Completion(
            text=text,
            token_ids=self.tokens[self.prompt_length :],
            prompt_token_ids=self.tokens[: self.prompt_length],
            finish_reason="tool_calls" if called else self.finish_reason,
            logprobs=None if self.sampler.params.logprobs is None else self.logprobs,
            stats=stats,
            content=parts.content,
            reasoning=parts.reasoning,
            tool_calls=parts.tool_calls,
        )
