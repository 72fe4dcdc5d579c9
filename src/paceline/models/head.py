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
        logits = ops.linear(hidden, self.matrix)
        vocabulary = logits.shape[1]
        k = min(k, vocabulary)
        if self.exact_rows is None:
            return ops.top_k(logits, k)
        _, shortlist = ops.top_k(logits, min(SHORTLIST_FACTOR * k, vocabulary))
        return ops.top_k(ops.dot_rows(hidden, self.exact_rows, shortlist), k, shortlist)
