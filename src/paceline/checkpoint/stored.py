"""A tensor as a checkpoint's headers describe it, whatever the file and the weight format."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.formats import AnyBlocks, Format, quantize
from paceline.errors import CheckpointError

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_WEIGHTS_AT_A_TIME = 1 << 20  # bounds the temporary memory


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A quantized matrix counts as one tensor, of its unpacked shape, scales included."""

    shape: tuple[int, ...]
    dtype: torch.dtype  # if quantized, the 16-bit type to widen it to
    file: Path
    format: Format | None = field(default=None, kw_only=True)
    block: int | None = field(default=None, kw_only=True)  # inputs to a scale; None for all

    @abstractmethod
    def read(self, rows: slice | None = None) -> Tensor:
        """The exact values: in `dtype`, or in float32 if quantized."""

    def blocks(self, rows: slice) -> AnyBlocks:
        """The rows in `format`. A type that no kernel reads has the format q8_0, and gets here."""
        return quantize(self.read(rows), "q8_0")

    def whole(self) -> Tensor:
        """All of it in `dtype`."""
        if self.format is None:
            return self.read()
        widened = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        step = max(1, _WEIGHTS_AT_A_TIME // self.shape[1])
        for start in range(0, self.shape[0], step):
            widened[start : start + step] = self.read(slice(start, start + step))
        return widened


def map_bytes(file: Path, offset: int, shape: tuple[int, ...]) -> Tensor:
    """One tensor's bytes, on their own: a shared mapping would keep every page read resident."""
    try:
        return torch.from_numpy(np.memmap(file, np.uint8, "c", offset, shape))
    except (OSError, ValueError) as error:
        raise unmappable(file, error) from error


def unmappable(file: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Cannot map {file} ({error}). Check its permissions and the memory limits."
    )


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
