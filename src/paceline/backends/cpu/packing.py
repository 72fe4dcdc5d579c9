"""Packs a checkpoint's matrices as `layouts` describes, once: the result is kept on disk."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.cpu.disk_cache import DiskCache, digest
from paceline.backends.cpu.kernels.inputs import INPUT_BLOCK_LENGTH
from paceline.backends.cpu.layouts import Layout
from paceline.backends.cpu.memory import aligned_bytes
from paceline.checkpoint.formats import BLOCK, Blocks, quantize
from paceline.checkpoint.matrix import MatrixSource

_LAYOUT_VERSION = 3
_WEIGHTS_AT_A_TIME = 1 << 20  # bounds the temporary memory
_WORTH_CACHING = 1 << 16  # bytes


@dataclass(frozen=True)
class PackedMatrix:
    layout: Layout
    outputs: int
    data: np.ndarray  # uint8, in the layout's `packed_shape`


def load_packed(
    source: MatrixSource, layout: Layout, cache: DiskCache, threads: int
) -> PackedMatrix:
    outputs, inputs = source.shape
    shape = layout.packed_shape(outputs, inputs)
    data = aligned_bytes(math.prod(shape)).reshape(shape)
    identity = (_LAYOUT_VERSION, source.names, outputs, layout)
    home = f"weights/{digest(source.checkpoint.folder.resolve())}"
    name = f"{home}/{source.checkpoint.fingerprint}/{digest(identity)}"
    path = cache.folder / name
    if path.exists() and path.stat().st_size == data.nbytes:
        with path.open("rb") as file:
            file.readinto(data.data)
    else:
        panel = layout.isa.panel
        step = max(1, _WEIGHTS_AT_A_TIME // (panel * inputs))

        def pack_from(first: int) -> None:
            weight = source.read(first * panel, (first + step) * panel)
            data[:, first : first + step] = pack(weight, layout).numpy()

        _in_parallel(pack_from, range(0, shape[1], step), threads)
        if data.nbytes >= _WORTH_CACHING:
            cache.discard_others(home, keep=source.checkpoint.fingerprint)
            cache.save(name, [data.data])
    return PackedMatrix(layout, outputs, data)


def _in_parallel(work: Callable[[int], None], items: range, threads: int) -> None:
    """On threads of our own: PyTorch's wait for each other, and crawl on a busy machine."""
    before = torch.get_num_threads()
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            list(pool.map(work, items))
    finally:
        torch.set_num_threads(before)


def pack(weight: Tensor, layout: Layout) -> Tensor:
    """uint8, in the layout's `packed_shape`."""
    stripes = layout.packed_shape(*weight.shape)[0]
    return torch.unflatten(_blocks(weight, layout), 1, (-1, stripes)).permute(2, 0, 1, 3)


def _blocks(weight: Tensor, layout: Layout) -> Tensor:
    """uint8 [panels, blocks, bytes], padded with zero weights."""
    panel = layout.isa.panel
    weight = functional.pad(weight, (0, -weight.shape[1] % BLOCK, 0, -weight.shape[0] % panel))
    panels, blocks = weight.shape[0] // panel, weight.shape[1] // BLOCK

    def interleaved(codes: Tensor) -> Tensor:
        """[panels, blocks, input groups, outputs, bytes of one group]"""
        groups = codes.view({2: torch.int16, 4: torch.int32}[layout.group * codes.itemsize])
        ordered = groups.view(panels, panel, blocks, -1, 1).permute(0, 2, 3, 1, 4)
        return ordered.clone(memory_format=torch.contiguous_format).view(torch.uint8)

    if layout.codes == "float32":
        return interleaved(weight).flatten(2)
    codes, scales = _to_int16(weight) if layout.codes == "int16" else quantize(weight, layout.codes)
    data = interleaved(codes)
    if layout.code_offset:
        data += layout.code_offset
    if layout.codes == "q4_0":
        low, high = data.chunk(2, dim=3)
        data = low | high << 4
    scales = scales.view(panels, panel, blocks).transpose(1, 2).reshape(panels, blocks, panel)
    return torch.cat([scales.contiguous().view(torch.uint8), data.flatten(2)], dim=2)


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
