"""The quantized weight formats, unpacked to one code a byte. Each row stands on its own."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from paceline.errors import OptionError

Quantization = Literal["q8_0", "q4_0"]  # those that can be made while loading
Format = Literal["q8_0", "q4_0", "nvfp4", "fp8"]

# How many inputs of one output share a scale.
BLOCK = 32
NVFP4_BLOCK = 16
FP8_BLOCK = 128  # unless the whole row does

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)

_BYTES_PER_WEIGHT = {
    "q8_0": 1 + 2 / BLOCK,
    "q4_0": 0.5 + 2 / BLOCK,
    "nvfp4": 0.5 + 1 / NVFP4_BLOCK,
    "fp8": 1.0,
}
# Weights handled at a time. A CPU's float32 temporaries stay in its cache; a GPU needs more
# work for each launch.
_CPU_CHUNK = 1 << 18
_GPU_CHUNK = 1 << 24
# The float32 just below one half. Adding a true half would carry this very value up to 1.
_ALMOST_HALF = 0.5 - 2**-25


class Blocks(NamedTuple):
    """GGML's q8_0 or q4_0: weight = code * its block's scale."""

    codes: Tensor  # int8 [out, in]; -127..127 for q8_0, -8..7 for q4_0
    scales: Tensor  # float16 [out, in / BLOCK]


class Nvfp4Blocks(NamedTuple):
    """weight = E2M1[code] * (its block's scale * its row's scale)."""

    codes: Tensor  # uint8 [out, in]; 0..15
    scales: Tensor  # float8_e4m3fn [out, in / NVFP4_BLOCK]
    row_scales: Tensor  # float32 [out]: the global scale of the tensor that the row comes from


class Fp8Blocks(NamedTuple):
    """weight = code * its row's or its block's scale. The last block may be short."""

    codes: Tensor  # float8_e4m3fn [out, in]
    scales: Tensor  # float32 [out, 1] or [out, ceil(in / FP8_BLOCK)]


AnyBlocks = Blocks | Nvfp4Blocks | Fp8Blocks


def quantize(weight: Tensor, quantization: Quantization) -> Blocks:
    """Quantize a matrix [out, in] on its own device, bit for bit as GGML does."""
    outputs, inputs = weight.shape
    if inputs % BLOCK:
        raise OptionError(
            f"{quantization} needs each matrix's input width to be a multiple of {BLOCK}, but "
            f"this model has one of {inputs}. Run it without quantization."
        )
    encode = {"q8_0": _encode_q8_0, "q4_0": _encode_q4_0}[quantization]
    codes = weight.new_empty((outputs, inputs), dtype=torch.int8)
    scales = weight.new_empty((outputs, inputs // BLOCK), dtype=torch.float16)
    step = max(1, (_CPU_CHUNK if weight.is_cpu else _GPU_CHUNK) // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        blocks = weight[rows].detach().to(torch.float32, copy=True).unflatten(1, (-1, BLOCK))
        block_codes, block_scales = encode(blocks)
        codes[rows] = block_codes.flatten(1)
        scales[rows] = block_scales.flatten(1)
    return Blocks(codes, scales)


def dequantize(blocks: AnyBlocks) -> Tensor:
    """Return the float32 matrix [out, in] that the blocks stand for."""
    codes, scales = blocks.codes, blocks.scales.float()
    if isinstance(blocks, Nvfp4Blocks):
        values = scales.new_tensor(E2M1)[codes.int()]
        scales = scales * blocks.row_scales[:, None]
    else:
        values = codes.float()
    if isinstance(blocks, Fp8Blocks) and scales.shape[1] > 1:
        return values.mul_(scales.repeat_interleave(FP8_BLOCK, dim=1)[:, : values.shape[1]])
    weight: Tensor = values.unflatten(1, (scales.shape[1], -1))
    return weight.mul_(scales.unsqueeze(2)).flatten(1)


def bytes_per_weight(dtype: torch.dtype, weight_format: Format | None) -> float:
    """Return the packed size of one weight, with its share of any scale below 32 bits."""
    return float(dtype.itemsize) if weight_format is None else _BYTES_PER_WEIGHT[weight_format]


def _encode_q8_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite blocks [..., BLOCK] with their codes; return those and scales [..., 1]."""
    largest = blocks.abs().amax(-1, keepdim=True)
    # CUDA divides by a Python number through its reciprocal, which rounds differently.
    scales = largest / largest.new_full((), 127)
    blocks *= _inverse(scales)
    # GGML rounds halves away from zero, where torch.round would round them to even.
    return blocks.add_(blocks.sign(), alpha=_ALMOST_HALF).trunc_(), scales


def _encode_q4_0(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """As `_encode_q8_0`. The first weight of the largest magnitude gets the code -8."""
    scales = blocks.gather(-1, blocks.abs().max(-1, keepdim=True).indices) / -8
    blocks *= _inverse(scales)
    return blocks.add_(8.5).trunc_().clamp_(max=15).sub_(8), scales


def _inverse(scales: Tensor) -> Tensor:
    """A block of zeros has the scale zero, and gets codes of zero."""
    return scales.reciprocal().nan_to_num_(posinf=0.0, neginf=0.0)
