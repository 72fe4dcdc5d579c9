"""One request inside the engine: its tokens, its pages, and when it stops."""

from collections.abc import Sequence as Items

from paceline.backends.batch import Place
from paceline.errors import PacelineError
from paceline.outputs import Completion, FinishReason, Stats
from paceline.sampling.sampler import Sampler
from paceline.text.stream import TextStream


class Sequence:
    def __init__(
        self, prompt: Items[int], sampler: Sampler, text: TextStream, max_tokens: int, now: float
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.max_length = len(prompt) + max_tokens
        self.sampler, self.text = sampler, text
        self.unread: list[str] = []  # text that no reader has taken yet
        self.logprobs: list[dict[int, float]] = []
        self.finish_reason: FinishReason | None = None
        self.error: PacelineError | None = None

        self.place = Place([])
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
        return self.max_length - len(self.tokens) - 1

    def append(self, token: int, now: float) -> None:
        self.tokens.append(token)
        self.sampler.record(token)
        self.last_token_at = now
        if self.generated == 1:
            self.first_token_at = now
        if token in self.sampler.end_tokens:
            self.finish_reason = "stop"
        else:
            may_stop = self.generated >= self.sampler.params.min_tokens
            self.unread.append(self.text.push(token, may_stop))
            if self.text.stopped:
                self.finish_reason = "stop"
            elif len(self.tokens) == self.max_length:
                self.finish_reason = "length"
        if self.finished:
            self.unread.append(self.text.finish())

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
        return Completion(
            text=self.text.text,
            token_ids=self.tokens[self.prompt_length :],
            prompt_token_ids=self.tokens[: self.prompt_length],
            finish_reason=self.finish_reason,
            logprobs=None if self.sampler.params.logprobs is None else self.logprobs,
            stats=stats,
        )
