"""A program while it is being recorded: its stages, and the memory that their calls address."""

import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.backends.base import Fill, Limits, Norm
from paceline.backends.cpu.compiler import Compiler, Generator
from paceline.backends.cpu.memory import aligned_bytes
from paceline.backends.cpu.program import Activations, BatchBuffers, Pause
from paceline.backends.cpu.team import Argument, Call, Stage

# A tensor stands for its item's row, a float for its bits, and None for the address 0.
Given = Tensor | Argument | int | float | None
ITEM = Argument(0, per_item=1)
_PAGE = 4096


def stride(x: Tensor) -> int:
    return x.stride(0) * x.itemsize


def argument(given: Given) -> Argument:
    if isinstance(given, Argument):
        return given
    if isinstance(given, Tensor):
        return Argument(given.data_ptr(), stride(given))
    if isinstance(given, float):
        return Argument(struct.unpack("I", struct.pack("f", given))[0])
    return Argument(given or 0)


class Script:
    def __init__(self, compiler: Compiler, limits: Limits, threads: int) -> None:
        self.compiler, self.limits, self.threads = compiler, limits, threads
        self.batch = BatchBuffers(limits)
        self.activations = Activations(limits.rows)
        self.stages: list[Stage] = []
        self.pauses: list[Pause] = []
        self.addressed: list[object] = [compiler, self.activations]
        self._open_count: int | None = None  # set while the last stage can take more row calls
        self._tables: dict[tuple[int, ...], int] = {}
        self._scratches: dict[int, Argument] = {}

    def like(
        self, x: Tensor, width: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        return self.activations.new(self.activations.count_of(x), width or x.shape[1], dtype)

    def address(self, constant: Tensor | np.ndarray) -> int:
        """Where a weight or a cache is. It then lives as long as the program."""
        self.addressed.append(constant)
        return constant.data_ptr() if isinstance(constant, Tensor) else constant.ctypes.data

    def norm(self, norm: Norm | None) -> tuple[int, float]:
        return (0, 0.0) if norm is None else (self.address(norm.weight), float(norm.eps))

    def table(self, words: Iterable[int]) -> int:
        """The address of these int64. Layers share equal ones, which so stay in the caches."""
        key = tuple(words)
        if key not in self._tables:
            self._tables[key] = self.address(np.array(key, np.int64))
        return self._tables[key]

    def job(self, record: np.dtype[Any], **fields: Given) -> int:
        """The address of one of `records`. A tensor stands for its first row."""
        return self.table(argument(fields[name]).first for name in record.names or ())

    def tiles(self, generator: Generator, most: int, **constants: Any) -> int:
        """The address of a table of kernels, for 1 to `most` rows."""
        counts = range(1, most + 1)
        return self.table(self.compiler.address(generator, rows=n, **constants) for n in counts)

    def scratch(self, size: int) -> Argument:
        """Bytes of each thread's own, for the length of a call."""
        if size not in self._scratches:
            apart = size + -size % _PAGE + _PAGE  # out of the reach of a neighbour's prefetcher
            room = self.address(aligned_bytes(self.threads * apart, huge=False))
            self._scratches[size] = Argument(room, per_thread=apart)
        return self._scratches[size]

    def stage(self, count: int, factor: int, kernel: int, *arguments: Given) -> None:
        self.stages.append(Stage(count, factor, [Call(kernel, list(map(argument, arguments)))]))
        self._open_count = None

    def across_rows(self, rows_of: Tensor, kernel: int, *arguments: Given) -> Tensor:
        """A call for each row that reads other rows too, and so needs a stage to itself."""
        self.stage(self.activations.count_of(rows_of), 1, kernel, *arguments)
        return rows_of

    def each_row(self, rows_of: Tensor, kernel: int, *arguments: Given) -> Tensor:
        """A call for each row that touches that row alone. Neighbouring ones share a stage."""
        count = self.activations.count_of(rows_of)
        if self._open_count != count:
            self.stages.append(Stage(count, 1, []))
            self._open_count = count
        self.stages[-1].calls.append(Call(kernel, list(map(argument, arguments))))
        return rows_of

    def pause(self, fill: Fill, x: Tensor, out: Tensor) -> None:
        operands = map(self.activations.alias, (x, out))
        self.pauses.append(Pause(len(self.stages), self.activations.count_of(x), fill, *operands))
        self._open_count = None
