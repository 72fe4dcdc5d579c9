"""A recorded graph: the buffers that its calls address, and the tape that replays them."""

import weakref
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.backends.base import Fill, Limits
from paceline.backends.batch import PAGE_SIZE, Batch
from paceline.backends.cpu.memory import aligned_bytes
from paceline.backends.cpu.team import Argument, Stage, Tape, Team

_RUN_ROWS = 24  # rows that attend together, and so share the keys that they fetch
_ROW_PADDING = 128  # bytes: room for the last panel's surplus outputs


class BatchBuffers:
    """The batch, at addresses that stay the same from step to step."""

    def __init__(self, limits: Limits) -> None:
        self.counts = np.zeros(4, np.int64)
        self.rows, self.output_count, self.run_count, self.span_count = (
            self.counts.ctypes.data + 8 * index for index in range(4)
        )
        self.starts = np.zeros(limits.rows + 1, np.int64)
        self.recordable = limits.rows  # only certain rows may come after this many
        self.fields = np.zeros((Batch.FIELDS, limits.rows), np.int64)
        self.outputs = np.zeros(limits.rows, np.int64)
        self.runs = np.zeros((limits.rows, 2), np.int64)
        self.tables = np.zeros(2 * limits.sequences * -(-limits.tokens // PAGE_SIZE), np.int64)

    def field(self, which: int) -> Argument:
        return Argument(self.fields[which].ctypes.data, 8)

    def fill(self, batch: Batch) -> None:
        runs = [
            (row, min(_RUN_ROWS, stop - row))
            for start, stop in zip(batch.starts, batch.starts[1:], strict=False)
            for row in range(start, stop, _RUN_ROWS)
        ]
        self.counts[:] = batch.rows, len(batch.outputs), len(runs), len(batch.spans)
        if batch.rows > self.recordable:
            assert batch.row_fields[Batch.MASK, self.recordable :].max() <= 1
        self.starts[: len(batch.starts)] = batch.starts
        self.fields[:, : batch.rows] = batch.row_fields
        self.outputs[: len(batch.outputs)] = batch.outputs
        self.runs[: len(runs)] = runs
        self.tables[: len(batch.tables)] = batch.tables


class Activations:
    """Hands out buffers, and reuses one as soon as the graph has dropped its tensor.

    A buffer is reused only at the same width, so a row is overwritten only by the same row, and
    calls that each touch one row can share a stage.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.free: defaultdict[int, list[np.ndarray]] = defaultdict(list)
        self.counts: dict[int, int] = {}  # by buffer: the address of its number of rows
        self.buffers: dict[int, np.ndarray] = {}
        self.scratches: dict[int, np.ndarray] = {}

    def scratch(self, row_bytes: int) -> int:
        """The address of room that one stage fills and the next has done with."""
        if row_bytes not in self.scratches:
            self.scratches[row_bytes] = aligned_bytes(self.rows * row_bytes)
        return int(self.scratches[row_bytes].ctypes.data)

    def new(self, count: int, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = width * dtype.itemsize
        # An odd number of cache lines, so that rows do not compete for the same cache sets.
        stride = size + -size % _ROW_PADDING + 64
        free = self.free[stride]
        buffer = free.pop() if free else aligned_bytes(self.rows * stride, huge=False)
        lease = buffer.reshape(self.rows, stride)
        weakref.finalize(lease, free.append, buffer).atexit = False
        self.counts[buffer.ctypes.data], self.buffers[buffer.ctypes.data] = count, buffer
        return torch.from_numpy(lease).view(dtype)[:, :width]

    def count_of(self, x: Tensor) -> int:
        return self.counts[x.untyped_storage().data_ptr()]

    def alias(self, x: Tensor) -> Tensor:
        """The same memory, through a tensor that does not keep the buffer from being reused."""
        whole = torch.from_numpy(self.buffers[x.untyped_storage().data_ptr()]).view(x.dtype)
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())


class Pause(NamedTuple):
    """A break in the tape, in which ranks exchange results."""

    stages: int  # that come before it
    count_at: int  # the address of its number of rows
    fill: Fill
    x: Tensor
    out: Tensor


class CpuProgram:
    def __init__(
        self,
        team: Team,
        stages: Sequence[Stage],
        pauses: Sequence[Pause],
        batch: BatchBuffers,
        results: Sequence[tuple[Tensor, int]],
        addressed: object,
    ) -> None:
        self.team, self.batch = team, batch
        bounds = [0, *(pause.stages for pause in pauses), len(stages)]
        *tapes, self.last_tape = (Tape(stages[a:b], team.threads) for a, b in pairwise(bounds))
        self.paused_tapes = list(zip(tapes, pauses, strict=True))
        self.results = [(result, (count - batch.rows) // 8) for result, count in results]
        self.slices: dict[tuple[int, ...], list[Tensor]] = {}  # slicing is slow beside a step
        self.addressed = addressed  # keeps alive whatever the tape points to

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        self.batch.fill(batch)
        counts = batch.rows, len(batch.outputs)
        for tape, pause in self.paused_tapes:
            self.team.replay(tape)
            rows = counts[(pause.count_at - self.batch.rows) // 8]
            pause.fill(pause.x[:rows], pause.out[:rows])
        self.team.replay(self.last_tape)
        if counts not in self.slices:
            self.slices[counts] = [result[: counts[which]] for result, which in self.results]
        return self.slices[counts]
