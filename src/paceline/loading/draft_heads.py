"""Which output head gives a draft its candidates, and what that takes in memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from torch import Tensor

from paceline.backends.base import Backend
from paceline.checkpoint.formats import BLOCK, Quantization
from paceline.checkpoint.matrix import MatrixSource
from paceline.models.decoder import Decoder
from paceline.models.dflash import DFlash
from paceline.models.head import CandidateHead
from paceline.models.weights import EMBEDDING, HEAD, Weights
from paceline.parallel.exchange import Exchange
from paceline.parallel.modules import SplitCandidateHead, SplitHead
from paceline.parallel.splitting import split_head

Owner: TypeAlias = Weights[Decoder] | Weights[DFlash]

COMPACT: Quantization = "q4_0"
# Where even a compact head is this share of the target, a draft keeps to the first quarter of the
# vocabulary: BPE numbers tokens by frequency. Larger vocabularies mix languages, and do not.
_COSTLY_HEAD, _ORDERED_VOCABULARIES = 0.05, range(16_384, 65_537)


@dataclass(frozen=True)
class HeadPlan:
    owner: Owner  # the model whose head it is
    copy: MatrixSource | None = None  # a cheaper one, in place of the one that the owner loads
    rescored: bool = False  # whether the shortlist is scored again with the checkpoint's rows
    exchange: Exchange | None = None  # set if each rank holds some of its rows

    def extra_bytes(self, backend: Backend) -> int:
        """Beyond the owner's. On a CPU the checkpoint's rows are read in place from the file."""
        copy, _ = self._own_part()
        total = backend.matrix_bytes(copy) if copy else 0
        if self.rescored and not _is_tied(self.owner) and backend.device.type != "cpu":
            [name] = self.owner.matrices[HEAD].names
            rows = self.owner.checkpoint.tensors[name]
            total += math.prod(rows.shape) * rows.dtype.itemsize
        return total

    def build(self, backend: Backend) -> CandidateHead:
        """Only once the owner is loaded."""
        loaded = self.owner.model.lm_head
        assert loaded is not None
        copy, runs = self._own_part()
        matrix = backend.load_matrix(copy) if copy else loaded.weight
        exact_rows = self._exact_rows(backend) if self.rescored else None
        if self.exchange:
            return SplitCandidateHead(matrix, exact_rows, runs=runs, exchange=self.exchange)
        return CandidateHead(matrix, exact_rows)

    def _own_part(self) -> tuple[MatrixSource | None, Sequence[range]]:
        """This rank's rows of the copy, and every rank's tokens."""
        if not self.exchange:
            return self.copy, ()
        if self.copy:
            return split_head(self.copy, self.exchange.rank)
        head = self.owner.model.lm_head
        assert isinstance(head, SplitHead)
        return None, head.runs

    def _exact_rows(self, backend: Backend) -> Tensor:
        if isinstance(self.owner.model, Decoder) and _is_tied(self.owner):
            return self.owner.model.embedding
        [name] = self.owner.matrices[HEAD].names
        return self.owner.checkpoint.tensor(name).to(backend.device)


def borrowed_head(target: Weights[Decoder], backend: Backend) -> HeadPlan:
    """The target's head, through a cheaper copy if there can be one."""
    head = target.matrices[HEAD]
    cheap = _shortlister(target)
    vocabulary = head.shape[0]
    costly = backend.matrix_bytes(cheap) > _COSTLY_HEAD * target.device_bytes(backend)
    if costly and vocabulary in _ORDERED_VOCABULARIES:
        cheap = cheap.cut([range(vocabulary // 4)])
    elif cheap.format == head.format:
        return HeadPlan(target)
    return HeadPlan(target, cheap, rescored=cheap.format != cheap.stored_format)


def own_head(draft: Owner) -> HeadPlan:
    """Sets the draft to load its head in the cheapest form that can be."""
    cheap = draft.matrices[HEAD] = _shortlister(draft)
    return HeadPlan(draft, rescored=cheap.format != cheap.stored_format)


def _shortlister(owner: Owner) -> MatrixSource:
    """The head in 4 bits if that is smaller, and rows of floats are at hand to rescore with.

    Otherwise the head as it is stored: floats made from a packed one would take gigabytes.
    """
    head = owner.matrices[HEAD]
    has_floats = head.stored_format is None or _is_tied(owner)
    shrinks = head.stored_format not in ("q4_0", "nvfp4") and head.shape[1] % BLOCK == 0
    return replace(head, quantization=COMPACT if has_floats and shrinks else None)


def _is_tied(owner: Owner) -> bool:
    return owner.layout[HEAD] == owner.layout.get(EMBEDDING)
