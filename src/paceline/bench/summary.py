"""Derives the reported figures from trials.

The first contender is the subject: speedups are its speed over another's, and other texts are
compared with its text. A figure is None where nothing was measured, as for replies of one token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median

from paceline.bench.records import Reply, Trial


@dataclass(frozen=True)
class Measure:
    """A figure over several trials, with the extremes among single trials."""

    value: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Figures:
    """One contender's results over some trials."""

    replies: int
    tokens: int
    tokens_per_second: Measure | None
    speedup: Measure | None  # of the subject over this contender
    identical: int | None  # replies with the subject's text
    time_to_first_token: float  # the median
    acceptance_length: float | None
    acceptance_by_position: list[float]  # the share of rounds that accepted a guess at each depth


@dataclass(frozen=True)
class Summary:
    """Every contender's figures, overall and by task."""

    overall: dict[str, Figures]  # by contender
    tasks: dict[str, dict[str, Figures]]  # by task, then contender

    @property
    def subject(self) -> str:
        return next(iter(self.overall))

    @property
    def groups(self) -> list[tuple[str, dict[str, Figures]]]:
        """Each task, then all of them together where there are several."""
        groups = list(self.tasks.items())
        return [*groups, ("overall", self.overall)] if len(groups) > 1 else groups


def summarize(trials: Sequence[Trial]) -> Summary:
    tasks: dict[str, list[Trial]] = {}
    for trial in trials:
        tasks.setdefault(trial.task, []).append(trial)
    return Summary(_compare(trials), {task: _compare(group) for task, group in tasks.items()})


def _compare(trials: Sequence[Trial]) -> dict[str, Figures]:
    names = list(trials[0].replies)
    return {name: _figures(trials, name, subject=names[0]) for name in names}


def _figures(trials: Sequence[Trial], name: str, subject: str) -> Figures:
    replies = _replies(trials, name)
    same = [a.text == b.text for a, b in zip(replies, _replies(trials, subject), strict=True)]
    rounds = sum(reply.rounds or 0 for reply in replies)
    by_depth = zip_longest(*(reply.accepted_per_position for reply in replies), fillvalue=0)
    return Figures(
        replies=len(replies),
        tokens=sum(reply.tokens for reply in replies),
        tokens_per_second=_measure(trials, lambda group: _speed(group, name)),
        speedup=(
            None
            if name == subject
            else _measure(trials, lambda group: _speedup(group, subject, name))
        ),
        identical=None if name == subject else sum(same),
        time_to_first_token=median(reply.time_to_first_token for reply in replies),
        acceptance_length=sum(r.tokens - 1 for r in replies if r.rounds) / rounds
        if rounds
        else None,
        acceptance_by_position=[sum(counts) / rounds for counts in by_depth if any(counts)],
    )


def _replies(trials: Sequence[Trial], name: str) -> list[Reply]:
    return [reply for trial in trials for reply in trial.replies[name]]


def _measure(
    trials: Sequence[Trial], figure: Callable[[Sequence[Trial]], float | None]
) -> Measure | None:
    value = figure(trials)
    if value is None:
        return None
    singles = [single for trial in trials if (single := figure([trial])) is not None]
    return Measure(value, min(singles, default=value), max(singles, default=value))


def _speed(trials: Sequence[Trial], name: str) -> float | None:
    """Total tokens over total time: a mean of rates would overweight short, lucky replies."""
    timed = [_timed(trial.replies[name]) for trial in trials]
    tokens, seconds = sum(count for count, _ in timed), sum(span for _, span in timed)
    return tokens / seconds if tokens else None


def _speedup(trials: Sequence[Trial], subject: str, other: str) -> float | None:
    ours, theirs = _speed(trials, subject), _speed(trials, other)
    return ours / theirs if ours and theirs else None


def _timed(batch: Sequence[Reply]) -> tuple[int, float]:
    """One reply's tokens after the first, or all of a batch's, and the seconds that they took.

    A batch is timed from submission, since engines read its prompts in different orders.
    """
    if len(batch) == 1:
        return batch[0].decode_tokens, batch[0].decode_seconds if batch[0].decode_tokens else 0.0
    last = max(reply.time_to_first_token + reply.decode_seconds for reply in batch)
    return sum(reply.tokens for reply in batch), last
