"""What every drafter does: say which tokens may follow a node."""

import logging
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple, Protocol

import numpy as np

from paceline.drafting.tree import Node, Subject
from paceline.sampling.filters import Scores

logger = logging.getLogger("paceline")


class Guesses(NamedTuple):
    scores: Scores
    matches: Sequence[int] = ()  # from lookup: how many tokens of context each guess repeats

    def only(self, wanted: np.ndarray) -> "Guesses":
        return Guesses(self.scores.take(wanted), list(compress(self.matches, wanted)))


class Drafter(Protocol):
    """A round asks about roots first, then about their children, and so on down."""

    def rows_needed(self, node: Node) -> int | None:
        """How many rows of its network the answer takes: 0 if it is free, None if there is none."""

    def guess(self, nodes: Sequence[Node]) -> list[Guesses | None]:
        """Only for nodes that it can answer."""

    def read_prompt(self, subject: Subject) -> None:
        """Does ahead of time what the first round would have to."""

    def forget(self, subject: Subject) -> None:
        """The sequence has given up its pages."""


class FiniteCheck:
    """A draft whose scores overflow costs speed and nothing else, so it must be reported."""

    def __init__(self, draft: str) -> None:
        self.draft, self.failures = draft, 0

    def passes(self, scores: np.ndarray) -> bool:
        if np.count_nonzero(np.isfinite(scores)) == scores.size:  # quicker than `all`
            return True
        self.report()
        return False

    def report(self) -> None:
        if not self.failures:
            logger.warning(
                "The draft %s gave scores that are not finite, so those guesses are dropped. "
                "Replies stay right, but are slower. Its weights are damaged, or overflow FP16.",
                self.draft,
            )
        self.failures += 1
