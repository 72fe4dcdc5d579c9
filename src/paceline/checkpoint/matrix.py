"""A matrix as a checkpoint stores it, for a back end to read a few rows at a time."""

from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.checkpoint.formats import Quantization
from paceline.checkpoint.source import Checkpoint


@dataclass(frozen=True)
class MatrixSource:
    """Checkpoint tensors that, stacked, make one matrix."""

    checkpoint: Checkpoint
    names: tuple[str, ...]
    quantization: Quantization | None
    preserve_range: bool = True  # False lets a device without BF16 overflow in plain FP16
    height: int | None = None  # to take only the first rows

    @property
    def shape(self) -> tuple[int, int]:
        shapes = [self.checkpoint.tensors[name].shape for name in self.names]
        return self.height or sum(shape[0] for shape in shapes), shapes[0][1]

    @property
    def dtype(self) -> torch.dtype:
        dtypes = {self.checkpoint.tensors[name].dtype for name in self.names}
        return dtypes.pop() if len(dtypes) == 1 else torch.float32

    def read(self, start: int = 0, stop: int | None = None) -> Tensor:
        """Rows `start` to `stop`, unquantized, in `dtype`."""
        stop = self.shape[0] if stop is None else min(stop, self.shape[0])
        parts = []
        for name in self.names:
            height = self.checkpoint.tensors[name].shape[0]
            if start < height and stop > 0:
                parts.append(self.checkpoint.tensor(name)[max(start, 0) : stop].to(self.dtype))
            start, stop = start - height, stop - height
        return torch.cat(parts)
