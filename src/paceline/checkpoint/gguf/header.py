"""Reads a GGUF file's metadata and its list of tensors.

`gguf.GGUFReader` makes arrays for every token of the vocabulary, which takes many seconds.
"""

import math
import mmap
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGUF_MAGIC,
    GGMLQuantizationType,
    GGUFReader,
    GGUFValueType,
)

from paceline.checkpoint.gguf.filenames import CHOOSE_A_TYPE
from paceline.checkpoint.layout import fetch_again
from paceline.errors import CheckpointError

Value = TypeVar("Value")

_VERSIONS = (2, 3)
_MOST_ENTRIES = 1 << 16  # of metadata, and of tensors
_LONGEST_ARRAY = 1 << 24
_LONGEST_HEADER = 1 << 28  # bytes
_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    """Where one tensor is."""

    file: Path
    offset: int
    shape: tuple[int, ...]  # outermost first, as in PyTorch
    type: GGMLQuantizationType

    @property
    def byte_shape(self) -> tuple[int, ...]:
        weights, size = GGML_QUANT_SIZES[self.type]
        return *self.shape[:-1], self.shape[-1] // weights * size


@dataclass(frozen=True)
class Metadata:
    """A file's keys and values. Each is checked as it is looked up."""

    name: str  # of the checkpoint, for errors
    values: Mapping[str, Any]

    def get(self, key: str, kind: type[Value]) -> Value | None:
        value = self.values.get(key)
        if value is not None and type(value) is not kind:
            raise self.damaged(f"{key} is {value!r:.60}, but should be of type {kind.__name__}")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        value = self.get(key, kind)
        if value is None:
            raise self.damaged(f"{key} is missing")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        value = self.require(key, int) if key in self.values or default is None else default
        if value <= 0:
            raise self.damaged(f"{key} is {value}, but should be greater than 0")
        return value

    def array(self, key: str, kind: type[Value]) -> list[Value]:
        values: list[Value] = self.require(key, list)
        if values and type(values[0]) is not kind:
            raise self.damaged(f"{key} should be a list of {kind.__name__}")
        return values

    def damaged(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"Cannot use {self.name}: {cause}. Convert or download the model again."
        )

    def unsupported(self, what: str, supported: str = "") -> CheckpointError:
        return CheckpointError(
            f"{self.name} has {what}, which is not supported in GGUF{supported}. Choose another "
            "file, or the model's safetensors."
        )


def read_header(file: Path) -> tuple[dict[str, Any], dict[str, Entry]]:
    """The metadata, and the tensors, which are checked to lie within the file."""
    try:
        with file.open("rb") as stream:
            size = file.stat().st_size
            length = min(size, _LONGEST_HEADER)
            with mmap.mmap(stream.fileno(), length, access=mmap.ACCESS_READ) as data:
                return _parse(_Cursor(data), file, size)
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {file}: {error.strerror}. Check the file and its permissions."
        ) from error
    except (ValueError, OverflowError, struct.error) as error:
        raise CheckpointError(
            f"{file} is cut short, damaged or only a Git LFS pointer ({error}). {fetch_again(file)}"
        ) from error


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self.data, self.position = data, 0

    def integers(self, codes: str) -> tuple[int, ...]:
        values = struct.unpack_from(f"<{codes}", self.data, self.position)
        self.position += struct.calcsize(f"<{codes}")
        return values

    def strings(self, count: int) -> list[str]:
        data, end, found = self.data, self.position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            found.append(data[start:end].decode())
        self.position = end
        return found

    def value(self) -> Any:
        [kind] = self.integers("I")
        if kind == GGUFValueType.ARRAY:
            return self._values(*self.integers("IQ"))
        [value] = self._values(kind, 1)
        # Its shortest decimal: the 1e-05 that was written, not 9.999999747e-06.
        return float(str(np.float32(value))) if kind == GGUFValueType.FLOAT32 else value

    def _values(self, kind: int, count: int) -> list[Any]:
        if count > _LONGEST_ARRAY:
            raise ValueError(f"an array of {count} values")
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind not in GGUFReader.gguf_scalar_to_np:
            raise ValueError(f"a value of the unknown type {kind}")
        dtype = np.dtype(GGUFReader.gguf_scalar_to_np[GGUFValueType(kind)])
        start, self.position = self.position, self.position + count * dtype.itemsize
        return list(np.frombuffer(self.data[start : self.position], dtype, count).tolist())


def _parse(cursor: _Cursor, file: Path, size: int) -> tuple[dict[str, Any], dict[str, Entry]]:
    magic, version, tensor_count, key_count = cursor.integers("IIQQ")
    if magic != GGUF_MAGIC:
        raise ValueError("it does not begin with GGUF")
    if version not in _VERSIONS:
        raise CheckpointError(
            f"{file} is of GGUF version {version}, but only little-endian files of versions 2 "
            "and 3 are supported. Convert the model again."
        )
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise ValueError(f"{tensor_count} tensors and {key_count} keys")
    values = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}
    entries = dict(_entry(cursor, file) for _ in range(tensor_count))
    if (len(values), len(entries)) != (key_count, tensor_count):
        raise ValueError("a name occurs twice")
    alignment = values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise ValueError(f"general.alignment is {alignment!r:.60}")
    start = cursor.position + -cursor.position % alignment
    for name, entry in entries.items():
        entries[name] = entry._replace(offset=start + entry.offset)
        if start + entry.offset + math.prod(entry.byte_shape) > size:
            raise ValueError(f"{name!r:.80} ends after the file does")
    return values, entries


def _entry(cursor: _Cursor, file: Path) -> tuple[str, Entry]:
    [name], [rank] = cursor.strings(1), cursor.integers("I")
    if not 1 <= rank <= 4:
        raise ValueError(f"{name!r:.80} has {rank} dimensions")
    *sizes, kind, offset = cursor.integers(f"{rank}QIQ")
    if kind not in GGML_QUANT_SIZES:
        raise CheckpointError(
            f"{name!r:.80} in {file} has GGML's type number {kind}, which is not supported. "
            f"{CHOOSE_A_TYPE}"
        )
    entry = Entry(file, offset, tuple(reversed(sizes)), GGMLQuantizationType(kind))
    if 0 in sizes or sizes[0] % GGML_QUANT_SIZES[entry.type][0]:
        raise ValueError(f"{name!r:.80} has the shape {list(entry.shape)}")
    return name, entry
