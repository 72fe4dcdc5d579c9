"""A GGUF tensor, with the converter's changes to it undone."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from paceline.checkpoint.formats import BLOCK, AnyBlocks, Blocks, Format, dequantize
from paceline.checkpoint.gguf.filenames import CHOOSE_A_TYPE
from paceline.checkpoint.gguf.header import Entry
from paceline.checkpoint.stored import StoredTensor, map_bytes
from paceline.errors import CheckpointError

_FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_EXACT: Mapping[Type, Format] = {Type.Q8_0: "q8_0", Type.Q4_0: "q4_0"}
# A Q4_0 file keeps a few matrices in finer types, and which ones depends on who made it. No kernel
# reads these, so they are rounded to q8_0.
_ROUNDED = (Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q4_K, Type.Q5_K, Type.Q6_K)


class Shuffle(NamedTuple):
    """How the converter reordered an axis: it swapped the middle two of these dimensions."""

    outer: int
    first: int
    second: int
    inner: int
    start: int = 0  # the places before this one stayed

    @property
    def length(self) -> int:
        return self.start + self.outer * self.first * self.second * self.inner

    def places(self) -> Tensor:
        """For each original place, the one in the file."""
        stored = torch.arange(self.length)
        moved = stored[self.start :].view(self.outer, self.second, self.first, self.inner)
        return torch.cat([stored[: self.start], moved.transpose(1, 2).flatten()])


class Change(NamedTuple):
    """What it takes to get the original tensor back."""

    rows: Shuffle | None = None
    columns: Shuffle | None = None
    values: Callable[[Tensor], Tensor] | None = None
    squeezed: bool = False  # the original has a middle dimension of 1


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    entry: Entry
    change: Change

    def read(self, rows: slice | None = None) -> Tensor:
        if self.entry.type in _EXACT:
            return dequantize(self.blocks(rows or slice(None)))
        if self.format:
            values = torch.from_numpy(gguf.dequantize(self._rows(rows).numpy(), self.entry.type))
        else:
            values = self._rows(rows).view(_FLOATS[self.entry.type])
        if self.change.columns:
            values = values[:, self.change.columns.places()]
        if self.change.values:
            values = self.change.values(values.float())
        return values.unsqueeze(1) if self.change.squeezed else values

    def blocks(self, rows: slice) -> AnyBlocks:
        if self.entry.type not in _EXACT:
            return super().blocks(rows)
        data = self._rows(rows)
        data = data.view(len(data), self.shape[1] // BLOCK, -1)  # an FP16 scale, then the codes
        if self.change.columns:
            data = data[:, self.change.columns.places()[::BLOCK] // BLOCK]
        scales, codes = data.view(torch.float16)[..., 0], data[..., 2:]
        if self.entry.type == Type.Q4_0:  # the low nibbles are the block's first half
            codes = torch.cat([codes & 15, codes >> 4], dim=2).sub_(8)
        return Blocks(codes.view(torch.int8).flatten(1), scales)

    def _rows(self, rows: slice | None) -> Tensor:
        entry, rows = self.entry, rows or slice(None)
        data = map_bytes(entry.file, entry.offset, entry.byte_shape)
        if len(entry.shape) == 1:
            data = data.view(_FLOATS[entry.type])
        return data[self.change.rows.places()[rows] if self.change.rows else rows]


def check_main_type(layers: Sequence[Entry]) -> None:
    """Refuse a file whose layers would mostly be rounded: it would take up to twice its size."""
    weights: Counter[Type] = Counter()
    for entry in layers:
        weights[entry.type] += math.prod(entry.shape)
    if 2 * sum(weights[kind] for kind in _ROUNDED) > weights.total():
        main = max(_ROUNDED, key=weights.__getitem__)
        raise CheckpointError(
            f"{layers[0].file} has the type {main.name}, which is not supported. {CHOOSE_A_TYPE}"
        )


def describe_tensor(name: str, entry: Entry, change: Change) -> GgufTensor:
    """`name` is the file's own. Refuses a type that is not supported in that place."""
    weight_format: Format | None = "q8_0" if entry.type in _ROUNDED else _EXACT.get(entry.type)
    splits_blocks = entry.type in _EXACT and change.columns and change.columns.inner % BLOCK
    is_matrix = len(entry.shape) == 2 and not (change.values or change.squeezed or splits_blocks)
    if entry.type not in _FLOATS and not (weight_format and is_matrix):
        raise CheckpointError(
            f"{name!r:.80} in {entry.file} has the type {entry.type.name}, which is not supported "
            f"there. {CHOOSE_A_TYPE}"
        )
    for axis, shuffle in enumerate((change.rows, change.columns)):
        if shuffle and entry.shape[axis : axis + 1] != (shuffle.length,):
            raise CheckpointError(
                f"{name!r:.80} in {entry.file} is {list(entry.shape)}, which does not match the "
                "heads in the file's metadata. Convert or download the model again."
            )
    shape = (entry.shape[0], 1, *entry.shape[1:]) if change.squeezed else entry.shape
    dtype = torch.float32 if change.values else _FLOATS.get(entry.type, torch.float16)
    block = BLOCK if weight_format else None
    return GgufTensor(shape, dtype, entry.file, entry, change, format=weight_format, block=block)
