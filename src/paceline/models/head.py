"""How a draft finds its likeliest tokens."""

from dataclasses import dataclass

from torch import Tensor

from paceline.backends.base import Matrix, Ops

SHORTLIST_FACTOR = 2  # survivors of a compact head for each token wanted


@dataclass(frozen=True)
class CandidateHead:
    """An output head, or a compact copy of one together with its exact rows."""

    matrix: Matrix
    exact_rows: Tensor | None = None  # [vocabulary, hidden]

    def top(self, ops: Ops, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The k largest logits of each row, falling, and their tokens."""
        if self.exact_rows is None:
            return self.best(ops, hidden, k)
        _, shortlist = self.best(ops, hidden, SHORTLIST_FACTOR * k)
        exact = ops.dot_rows(hidden, self.exact_rows, shortlist)
        return ops.top_k(exact, min(k, shortlist.shape[1]), shortlist)

    def best(self, ops: Ops, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The same by `matrix` alone."""
        logits = ops.linear(hidden, self.matrix)
        return ops.top_k(logits, min(k, logits.shape[1]))
