"""A matrix as a checkpoint stores it, for a back end to read a few rows at a time."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from paceline.checkpoint.formats import BLOCK, AnyBlocks, Format, Quantization, quantize
from paceline.checkpoint.source import Checkpoint
from paceline.checkpoint.stored import StoredTensor
from paceline.errors import OptionError


@dataclass(frozen=True)
class MatrixSource:
    """Checkpoint tensors that, stacked, make one matrix; or a part of that matrix."""

    checkpoint: Checkpoint
    names: tuple[str, ...]
    quantization: Quantization | None  # None keeps the weights as they are stored
    preserve_range: bool = True  # False lets a device without BF16 overflow in plain FP16
    rows: tuple[range, ...] | None = None  # of the whole stack; see `cut`
    columns: range | None = None

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self._rows)), len(self._columns)

    @property
    def dtype(self) -> torch.dtype:
        """The type of `read`'s result: 16 bits where the checkpoint is quantized."""
        dtypes = {tensor.dtype for tensor in self._tensors}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    @property
    def stored_format(self) -> Format | None:
        """The format that holds every stacked tensor as it is stored. None stands for floats."""
        formats = {tensor.format for tensor in self._tensors}
        if formats == {"q8_0", "q4_0"}:
            return "q8_0"  # the codes of q4_0 are among those of q8_0
        return formats.pop() if len(formats) == 1 else None

    @property
    def format(self) -> Format | None:
        """What a back end is to hold."""
        return self.quantization or self.stored_format

    @property
    def block(self) -> int | None:
        """How many inputs share a scale in `format`. None for floats, and for FP8 by row."""
        if self.quantization:
            return BLOCK
        blocks = [tensor.block for tensor in self._tensors if tensor.block]
        return blocks[0] if blocks and self.stored_format else None

    @property
    def identity(self) -> Hashable:
        """With the checkpoint's fingerprint, this decides the content. Its `repr` is stable."""
        return self.names, self._rows, self._columns, self.format

    def cut(self, rows: Iterable[range] | None = None, columns: range | None = None) -> Self:
        """Some of this matrix's rows, in the order given, and a run of its columns."""
        kept = self.rows
        if rows is not None:
            kept = tuple(part for run in rows for _, part in _select(self._rows, run))
        if columns is None:
            return replace(self, rows=kept)
        source = replace(self, rows=kept, columns=self._columns[columns.start : columns.stop])
        source._scale_columns()
        return source

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop` as floats of `dtype`, before any `quantization`."""
        return self._floats(start, stop, self.dtype)

    def blocks(self, start: int = 0, stop: int | None = None) -> AnyBlocks:
        """Rows `start` to `stop` in `format`: as stored if they are stored so, else rounded."""
        assert self.format is not None
        if self.quantization and self.quantization != self.stored_format:
            return quantize(self._floats(start, stop, torch.float32), self.quantization)
        columns, scale_columns = _slice(self._columns), self._scale_columns()
        parts = []
        for tensor, rows in self._pieces(start, stop):
            stored = tensor.blocks(rows)
            scales = stored.scales
            if tensor.block:
                scales = scales[:, _slice(scale_columns)]
            elif self.block:  # FP8 by row, stacked with FP8 by block
                scales = scales.expand(-1, len(scale_columns))
            parts.append(stored._replace(codes=stored.codes[:, columns], scales=scales))
        return type(parts[0])(*map(torch.cat, zip(*parts, strict=True)))

    @property
    def _tensors(self) -> list[StoredTensor]:
        return [self.checkpoint.tensors[name] for name in self.names]

    @property
    def _rows(self) -> tuple[range, ...]:
        return self.rows or (range(sum(tensor.shape[0] for tensor in self._tensors)),)

    @property
    def _columns(self) -> range:
        return self.columns or range(self._tensors[0].shape[1])

    def _scale_columns(self) -> range:
        block, columns = self.block or 1, self._columns
        if columns.start % block or (
            columns.stop % block and columns.stop != self._tensors[0].shape[1]
        ):
            raise OptionError(
                f"{self.checkpoint.name}: {self.names[0]} has {self.format} blocks of {block} "
                f"inputs, so inputs {columns.start} to {columns.stop} cannot be split off. Use "
                "fewer devices."
            )
        return range(columns.start // block, math.ceil(columns.stop / block))

    def _floats(self, start: int, stop: int | None, dtype: torch.dtype) -> Tensor:
        columns, pieces = _slice(self._columns), self._pieces(start, stop)
        return torch.cat([tensor.read(rows)[:, columns].to(dtype) for tensor, rows in pieces])

    def _pieces(self, start: int, stop: int | None) -> Iterator[tuple[StoredTensor, slice]]:
        tensors = self._tensors
        heights = [range(tensor.shape[0]) for tensor in tensors]
        for _, run in _select(self._rows, range(self.shape[0])[start:stop]):
            for index, rows in _select(heights, run):
                yield tensors[index], _slice(rows)


def _select(runs: Sequence[range], wanted: range) -> Iterator[tuple[int, range]]:
    """With `runs` laid end to end, the part of each that falls within `wanted`, and its index."""
    offset = 0
    for index, run in enumerate(runs):
        if part := run[max(wanted.start - offset, 0) : max(wanted.stop - offset, 0)]:
            yield index, part
        offset += len(run)


def _slice(run: range) -> slice:
    return slice(run.start, run.stop)
