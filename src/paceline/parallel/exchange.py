"""How a graph joins the ranks' results: each rank gets every part, and joins them in rank order.

An all-reduce would add in an order that depends on the size of the message, and so on the batch.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from paceline.backends.base import Ops
from paceline.parallel.link import talking
from paceline.parallel.rank import Rank


class Exchange:
    def __init__(self, rank: Rank, group: Any) -> None:
        """`group` is a process group of Gloo or NCCL."""
        self.rank, self._group = rank, group

    def connect(self, device: torch.device) -> None:
        """NCCL connects at its first exchange, which a CUDA graph could not capture."""
        self._from_every_rank(torch.zeros(1, 1, device=device), 1)

    def sum(self, ops: Ops, x: Tensor) -> Tensor:
        def fill(own: Tensor, out: Tensor) -> None:
            total, (first, *others) = _array(out), self._from_every_rank(own, own.shape[1])
            total[:] = first
            for part in others:
                total += part

        return ops.exchange(x, x.shape[1], fill)

    def concat(self, ops: Ops, x: Tensor, widths: Sequence[int], add: int = 0) -> Tensor:
        """Side by side, each rank's `x + add`. `widths` are those of every rank's `x`."""

        def fill(own: Tensor, out: Tensor) -> None:
            parts = self._from_every_rank(own + add if add else own, max(widths))
            for part, place in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
                _array(place)[:] = part[:, : place.shape[1]]

        return ops.exchange(x, sum(widths), fill)

    def _from_every_rank(self, own: Tensor, width: int) -> Any:
        """[ranks, rows, width], of which each rank fills as many columns as it has."""
        sent, received = own.new_empty(2, self.rank.size, len(own), width)
        if len(own):
            _array(sent)[:, :, : own.shape[1]] = _array(own)
            # One hop for any number of ranks. An all-gather goes round a ring.
            with talking():
                self._group.alltoall_base(received, sent, [], []).wait()
        return _array(received)


def _array(x: Tensor) -> Any:
    """On a CPU, NumPy's view: PyTorch would wake threads that then spin on the ranks' cores."""
    return x.numpy() if x.is_cpu else x
