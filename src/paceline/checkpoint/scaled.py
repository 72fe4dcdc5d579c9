"""NVFP4 and FP8 in safetensors files, where a matrix is a tensor of codes beside its scales.

Exporters differ in what they declare, but not in this: a module's tensors tell its format.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline.checkpoint.formats import (
    FP8_BLOCK,
    NVFP4_BLOCK,
    Format,
    Fp8Blocks,
    Nvfp4Blocks,
    dequantize,
)
from paceline.checkpoint.layout import fetch_again
from paceline.checkpoint.stored import FLOAT_DTYPES, StoredTensor, type_name
from paceline.errors import CheckpointError

Tensors = Mapping[str, StoredTensor]

_CODES: Mapping[tuple[str, torch.dtype], Format] = {
    ("weight", torch.uint8): "nvfp4",  # ModelOpt
    ("weight_packed", torch.uint8): "nvfp4",  # compressed-tensors
    ("weight", torch.float8_e4m3fn): "fp8",
}
_SCALES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale")
# For engines that quantize activations and the KV cache too. Here only weights are quantized.
_UNUSED = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_bias", "v_bias"),
    *("k_zero_point", "v_zero_point"),
)


@dataclass(frozen=True)
class Nvfp4Tensor(StoredTensor):
    codes: StoredTensor  # uint8 [out, in / 2], the low nibble first
    scales: StoredTensor
    global_scale: StoredTensor
    divides: bool  # compressed-tensors keeps the global scale's reciprocal

    def read(self, rows: slice | None = None) -> Tensor:
        return dequantize(self.blocks(rows or slice(None)))

    def blocks(self, rows: slice) -> Nvfp4Blocks:
        pairs = self.codes.read(rows)
        codes = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
        scale = self.global_scale.read().float().reshape(1)
        scale = _finite(scale.reciprocal() if self.divides else scale, self.global_scale)
        return Nvfp4Blocks(codes, self.scales.read(rows), scale.expand(len(codes)))


@dataclass(frozen=True)
class Fp8Tensor(StoredTensor):
    codes: StoredTensor
    scales: StoredTensor
    rows_per_scale: int

    def read(self, rows: slice | None = None) -> Tensor:
        return dequantize(self.blocks(rows or slice(None)))

    def blocks(self, rows: slice) -> Fp8Blocks:
        grid = self.scales.read().reshape(math.ceil(self.shape[0] / self.rows_per_scale), -1)
        lines = torch.arange(*rows.indices(self.shape[0])) // self.rows_per_scale
        return Fp8Blocks(self.codes.read(rows), _finite(grid[lines].float(), self.scales))


class _MismatchError(Exception):
    """A module's tensors do not make a matrix. The message names the one at fault."""


def join_scales(
    stored: Tensors, declared: Collection[Format] | None
) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Make each quantized module's tensors into one, `MODULE.weight`.

    Also returns, by that name, what is wrong with the modules that had to be left out.
    """
    tensors, faults = dict(stored), {}
    for name, codes in stored.items():
        module, _, kind = name.rpartition(".")
        weight_format = _CODES.get((kind, codes.dtype))
        if weight_format is None:
            continue
        weight = f"{module}.weight"
        try:
            if weight_format not in (declared or ()):
                raise _MismatchError(f"{name} is {weight_format}, which no config declares")
            if len(codes.shape) != 2 or 0 in codes.shape:
                raise _MismatchError(f"{name} is {list(codes.shape)}, which is not a matrix")
            if name != weight and weight in stored:
                raise _MismatchError(f"{name} and {weight} are both there")
            del tensors[name]
            take = _take_nvfp4 if weight_format == "nvfp4" else _take_fp8
            tensors[weight] = take(tensors, name, codes)
        except _MismatchError as error:
            faults[weight] = str(error)
            for sibling in (kind, *_SCALES):
                tensors.pop(f"{module}.{sibling}", None)
    if declared is not None or faults:
        tensors = {name: t for name, t in tensors.items() if name.rpartition(".")[2] not in _UNUSED}
    return tensors, faults


def _take_nvfp4(tensors: dict[str, StoredTensor], name: str, codes: StoredTensor) -> Nvfp4Tensor:
    module, _, kind = name.rpartition(".")
    outputs, inputs = codes.shape[0], 2 * codes.shape[1]
    if inputs % NVFP4_BLOCK:
        raise _MismatchError(f"{name} has {inputs} inputs, not a multiple of {NVFP4_BLOCK}")
    grid = (outputs, inputs // NVFP4_BLOCK)
    scales = _take(tensors, f"{module}.weight_scale", [grid], [torch.float8_e4m3fn])
    divides = kind == "weight_packed"
    global_name = f"{module}.weight_global_scale" if divides else f"{module}.weight_scale_2"
    global_scale = _take(tensors, global_name, [(), (1,)], FLOAT_DTYPES)
    parts = codes, scales, global_scale, divides
    return Nvfp4Tensor(
        (outputs, inputs), torch.bfloat16, codes.file, *parts, format="nvfp4", block=NVFP4_BLOCK
    )


def _take_fp8(tensors: dict[str, StoredTensor], name: str, codes: StoredTensor) -> Fp8Tensor:
    outputs = codes.shape[0]
    down, across = (math.ceil(size / FP8_BLOCK) for size in codes.shape)
    rows_per_scale: dict[tuple[int, ...], int] = {
        **dict.fromkeys([(), (1,), (1, 1)], outputs),
        **dict.fromkeys([(outputs,), (outputs, 1)], 1),
        **dict.fromkeys([(down, across), (down, 1, across, 1)], FP8_BLOCK),
    }
    # Despite its name, weight_scale_inv multiplies too.
    scale_name = f"{name}_scale_inv" if f"{name}_scale_inv" in tensors else f"{name}_scale"
    scales = _take(tensors, scale_name, rows_per_scale, FLOAT_DTYPES)
    height = rows_per_scale[scales.shape]
    block = FP8_BLOCK if math.prod(scales.shape) > math.ceil(outputs / height) else None
    return Fp8Tensor(
        codes.shape, torch.bfloat16, codes.file, codes, scales, height, format="fp8", block=block
    )


def _take(
    tensors: dict[str, StoredTensor],
    name: str,
    shapes: Collection[tuple[int, ...]],
    dtypes: Collection[torch.dtype],
) -> StoredTensor:
    if name not in tensors:
        raise _MismatchError(f"{name} is missing")
    scales = tensors.pop(name)
    if scales.shape not in shapes:
        wanted = " or ".join(str(list(shape)) for shape in shapes)
        raise _MismatchError(f"{name} is {list(scales.shape)} instead of {wanted}")
    if scales.dtype not in dtypes:
        wanted = " or ".join(map(type_name, dtypes))
        raise _MismatchError(f"{name} is {type_name(scales.dtype)} instead of {wanted}")
    return scales


def _finite(scales: Tensor, stored: StoredTensor) -> Tensor:
    if not scales.isfinite().all():
        raise CheckpointError(
            f"{stored.file} holds a scale that is not finite. {fetch_again(stored.file)}"
        )
    return scales
