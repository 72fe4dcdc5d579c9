"""Chooses among the few sizes of round that are captured, by what each has been timed at."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

PLAIN = 0  # the budget of a round with no draft
# The rows of a step's trees together. One more would take the next size of graph.
BUDGETS = (15, 31, 63, 127, 255)
_FIRST_TIMINGS = 2  # a graph's first replay is slow
_STALE = 256  # rounds


@dataclass
class _Timings:
    latest: deque[float] = field(default_factory=lambda: deque(maxlen=3))
    round: int = 0  # of the last


class Budgets:
    """For steps of about one number of sequences."""

    def __init__(self) -> None:
        self.timings = {budget: _Timings() for budget in (PLAIN, *BUDGETS)}
        self.rounds = 0

    def choose(self, tokens: Mapping[int, float], timed: bool) -> int:
        """`tokens` gives what each possible budget should yield; they rise from PLAIN.

        A round that will be timed tries the neighbours of the best now and then.
        """
        options = list(tokens)
        known = [budget for budget in options if len(self.timings[budget].latest) >= _FIRST_TIMINGS]
        if not known:
            return options[min(1, len(options) - 1)]
        # A hiccup only ever adds time, so the least of a few timings is the true one.
        best = max(known, key=lambda budget: tokens[budget] / min(self.timings[budget].latest))
        if timed:
            at = options.index(best)
            for budget in options[max(at - 1, 0) : at + 2]:
                if budget not in known or self.rounds - self.timings[budget].round > _STALE:
                    return budget
        return best

    def observe(self, budget: int, seconds: float) -> None:
        self.rounds += 1
        self.timings[budget].latest.append(seconds)
        self.timings[budget].round = self.rounds
