"""Reads one safetensors file: its header, and its tensors one at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from paceline.checkpoint.layout import FETCH_AGAIN
from paceline.checkpoint.stored import StoredTensor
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

    name: str

    def read(self, rows: slice | None = None) -> torch.Tensor:
        """Mapped on its own: a shared mapping would keep every page read so far resident."""
        with _opened(self.file) as handle:
            tensor: torch.Tensor = handle.get_tensor(self.name)
        return tensor if rows is None else tensor[rows]


def read_header(file: Path) -> dict[str, PlainTensor]:
    """Describe every tensor in the file, without reading any."""
    tensors = {}
    with _opened(file) as handle:
        for name in handle.offset_keys():
            entry = handle.get_slice(name)
            if entry.get_dtype() not in _DTYPES:
                raise CheckpointError(
                    f"{name} in {file} has the unsupported type {entry.get_dtype()}. "
                    "Use a checkpoint in BF16, FP16, FP32, FP8 or NVFP4."
                )
            shape, dtype = tuple(entry.get_shape()), _DTYPES[entry.get_dtype()]
            tensors[name] = PlainTensor(shape, dtype, file, name)
    return tensors


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="pt") as handle:
            yield handle
    except SafetensorError as error:
        raise CheckpointError(
            f"{file} is cut short, damaged or only a Git LFS pointer ({error}). {FETCH_AGAIN}"
        ) from error
    except (OSError, RuntimeError) as error:
        raise CheckpointError(
            f"Cannot map {file} ({error}). Check its permissions and the memory limits."
        ) from error
