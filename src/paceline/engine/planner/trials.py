"""Which sizes of step to try, so that their costs are known and not only supposed."""

from collections import Counter

_TRIED, _STALE = 2, 96  # timings of one size; timings of others since
_DOUBT = 1.25  # how far the estimate of a plain step may rise above its last timing
_PLAIN_INTERVALS = (24, 384)  # steps; at first, and at most


class Trials:
    def __init__(self) -> None:
        self.steps = self.widest = 0
        self.times_seen: Counter[int] = Counter()  # by rows
        self.last_seen: Counter[int] = Counter()
        self.plain_seconds: dict[int, float] = {}  # the last such step, by number of sequences
        self.since_plain, self.plain_interval = 0, _PLAIN_INTERVALS[0]

    @property
    def most_rows(self) -> int:
        """A step goes about twice as wide as has been timed, at most."""
        return 2 * self.widest + 2

    def is_untried(self, rows: int) -> bool:
        return self.times_seen[rows] < _TRIED or self.steps - self.last_seen[rows] > _STALE

    def needs_plain_step(self, sequences: int, estimate: float) -> bool:
        """Only a step with no guesses tells a slow machine from costly rows."""
        timed = self.plain_seconds.get(sequences)
        return timed is None or self.since_plain >= self.plain_interval or estimate > _DOUBT * timed

    def note(self, rows: int, sequences: int, seconds: float) -> None:
        self.last_seen[rows] = self.steps = self.steps + 1
        self.times_seen[rows] += 1
        self.widest = max(self.widest, rows)
        self.since_plain += 1
        if rows == sequences:
            if self.since_plain > self.plain_interval:
                self.plain_interval = min(4 * self.plain_interval, _PLAIN_INTERVALS[1])
            self.plain_seconds[sequences], self.since_plain = seconds, 0
