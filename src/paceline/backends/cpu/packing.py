"""Packs a checkpoint's matrices as `layouts` describes, once: the result is kept on disk."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.cpu.disk_cache import DiskCache, digest
from paceline.backends.cpu.kernels.inputs import INPUT_BLOCK_LENGTH
from paceline.backends.cpu.kernels.minifloats import E2M1_UNIT, E4M3_UNIT, pair_e4m3
from paceline.backends.cpu.layouts import Layout
from paceline.backends.cpu.memory import Arena
from paceline.checkpoint.formats import BLOCK, Blocks, Fp8Blocks, Nvfp4Blocks
from paceline.checkpoint.matrix import MatrixSource

_LAYOUT_VERSION = 4
_WEIGHTS_AT_A_TIME = 1 << 20  # bounds the temporary memory
_WORTH_CACHING = 1 << 16  # bytes


@dataclass(frozen=True)
class PackedMatrix:
    layout: Layout
    outputs: int
    data: np.ndarray  # uint8, in the layout's `packed_shape`
    factors: np.ndarray  # float32, in its `factor_shape`


class _Rows(NamedTuple):
    """Some rows of a matrix, in the types that the tiles read."""

    codes: Tensor  # [out, in]
    scales: Tensor | None = None  # 16 bits [out, blocks]
    factors: Tensor | None = None  # float32 [out, any]


def load_packed(
    source: MatrixSource, layout: Layout, cache: DiskCache, arena: Arena, threads: int
) -> PackedMatrix:
    outputs, inputs = source.shape
    shape, factor_shape = layout.packed_shape(outputs, inputs), layout.factor_shape(outputs, inputs)
    whole = arena.take(layout.matrix_bytes(outputs, inputs))
    data = whole[: math.prod(shape)].reshape(shape)
    factors = whole[data.size :].view(np.float32).reshape(factor_shape)
    identity = (source.identity, layout.codes, layout.isa.lanes, layout.code_offset)
    # By the file itself, which temporary folders of links may share.
    home = f"weights/{digest(source.checkpoint.tensors[source.names[0]].file.resolve())}"
    current = f"{source.checkpoint.fingerprint}-{_LAYOUT_VERSION}"
    name = f"{home}/{current}/{digest(identity)}"
    if not cache.load_into(name, whole.data):
        panel = layout.isa.panel
        step = max(1, _WEIGHTS_AT_A_TIME // (panel * inputs))

        def pack_from(first: int) -> None:
            rows = _read_rows(source, layout, first * panel, (first + step) * panel)
            blocks = _pack_blocks(rows, layout).numpy()
            dealt = blocks.reshape(len(blocks), -1, len(data), layout.block_bytes)
            data[:, first : first + step] = dealt.transpose(2, 0, 1, 3)
            if rows.factors is not None:
                factors[first : first + step] = _by_panel(rows.factors, panel).numpy()

        _in_parallel(pack_from, range(0, shape[1], step), threads)
        if whole.nbytes >= _WORTH_CACHING:
            cache.discard_others(home, keep=current)
            cache.save(name, [whole.data])
    return PackedMatrix(layout, outputs, data, factors)


def _in_parallel(work: Callable[[int], None], items: range, threads: int) -> None:
    """On threads of our own: PyTorch's wait for each other, and crawl on a busy machine."""
    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(work, items))
    finally:
        torch.set_num_threads(before)


def _read_rows(source: MatrixSource, layout: Layout, start: int, stop: int) -> _Rows:
    if source.format is None:
        weight = _pad(source.read(start, stop), 1, BLOCK)
        return _Rows(weight) if layout.codes == "float32" else _Rows(*_to_int16(weight))
    blocks = source.blocks(start, stop)
    if isinstance(blocks, Nvfp4Blocks):
        scales = _pad(blocks.scales.view(torch.uint8), 1, 2)
        factors = blocks.row_scales[:, None] * (E2M1_UNIT * E4M3_UNIT)
        return _Rows(blocks.codes, pair_e4m3(scales), _mark_nans(factors, scales))
    codes = blocks.codes.view(torch.uint8)
    if isinstance(blocks, Fp8Blocks):
        pairs = pair_e4m3(_pad(codes, 1, 2)).view(torch.uint8)
        return _Rows(pairs, None, _mark_nans(blocks.scales * E4M3_UNIT, codes))
    return _Rows(codes + layout.code_offset, blocks.scales)


def _mark_nans(factors: Tensor, e4m3: Tensor) -> Tensor:
    """The tiles do not know E4M3's NaN, so a row that holds one gets NaN for its factors."""
    return factors.masked_fill((e4m3 | 0x80).amax(dim=1, keepdim=True) == 0xFF, torch.nan)


def _pack_blocks(rows: _Rows, layout: Layout) -> Tensor:
    """uint8 [panels, blocks, bytes]. Padding meets inputs of zero, or gives outputs never read."""
    panel = layout.isa.panel
    codes, height = _pad(rows.codes, panel, BLOCK), panel
    blocks = codes.shape[1] // BLOCK
    if layout.code_bits == 4:  # a byte holds the same input of both halves of the panel
        low, high = codes.view(-1, 2, layout.isa.lanes, codes.shape[1]).unbind(1)
        codes, height = torch.add(low, high, alpha=16).flatten(0, 1), layout.isa.lanes
    groups = codes.view({2: torch.int16, 4: torch.int32}[layout.group * codes.itemsize])
    parts = [groups] if rows.scales is None else [rows.scales, groups]
    ordered = [
        _by_panel(part, height if part is groups else panel).flatten(1).view(torch.uint8)
        for part in parts
    ]
    return torch.cat([part.view(len(part), blocks, -1) for part in ordered], dim=2)


def _by_panel(matrix: Tensor, height: int) -> Tensor:
    """[panels, columns, `height` rows]"""
    return _pad(matrix, height, 1).view(-1, height, matrix.shape[1]).transpose(1, 2).contiguous()


def _pad(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """With zeros, to multiples of these."""
    margins = 0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows
    return functional.pad(matrix, margins) if any(margins) else matrix


def _to_int16(weight: Tensor) -> Blocks:
    """Integers with a BF16 power of two for each block: the finest at which no sum overflows.

    A BF16 weight is exact unless it is under 1/64 of its block's largest or so. The rest are off
    by a few parts in 100,000 of that largest.
    """
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    by_length = torch.linalg.vector_norm(blocks, dim=2) / (2 * INPUT_BLOCK_LENGTH)
    by_peak = blocks.abs().amax(dim=2) / INPUT_BLOCK_LENGTH
    scales = torch.maximum(by_length, by_peak).clamp_(min=2.0**-100).log2_().ceil_().exp2_()
    codes = (blocks / scales[..., None]).round_().to(torch.int16)
    return Blocks(codes.flatten(1), scales.bfloat16())
