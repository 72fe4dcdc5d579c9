"""Reads one safetensors file: its header, and its tensors one at a time."""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from paceline.checkpoint.layout import fetch_again
from paceline.checkpoint.stored import StoredTensor, map_bytes, unmappable
from paceline.errors import CheckpointError

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}


@dataclass(frozen=True)
class PlainTensor(StoredTensor):
    """One entry of a safetensors file."""

    offset: int

    def read(self, rows: slice | None = None) -> torch.Tensor:
        """Mapped here, as the library would parse the whole header again for each run of rows."""
        if 0 in self.shape:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        data = map_bytes(self.file, self.offset, (math.prod(self.shape) * self.dtype.itemsize,))
        tensor = data.view(self.dtype).view(self.shape)
        return tensor if rows is None else tensor[rows]


def read_header(file: Path) -> dict[str, PlainTensor]:
    """Describe every tensor in the file, without reading any."""
    try:
        # For PyTorch it would map the file writably, which fails if it is larger than the memory.
        with safe_open(file, framework="numpy") as handle:
            slices = {name: handle.get_slice(name) for name in handle.offset_keys()}
            entries = {name: (s.get_dtype(), tuple(s.get_shape())) for name, s in slices.items()}
        offset = file.stat().st_size
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is cut short, damaged or only a Git LFS pointer ({error}). {fetch_again(file)}"
        ) from error
    except (OSError, RuntimeError) as error:
        raise unmappable(file, error) from error
    tensors = {}
    # The library has checked that the tensors follow each other, without gaps, to the file's end.
    for name, (kind, shape) in reversed(entries.items()):
        if kind not in _DTYPES:
            raise CheckpointError(
                f"{name} in {file} has the unsupported type {kind}. "
                "Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4."
            )
        offset -= math.prod(shape) * _DTYPES[kind].itemsize
        tensors[name] = PlainTensor(shape, _DTYPES[kind], file, offset)
    return dict(reversed(tensors.items()))
