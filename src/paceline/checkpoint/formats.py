"""GGML's Q8_0 and Q4_0 weight formats: 32 inputs of one output share an FP16 scale."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from paceline.errors import OptionError

Quantization = Literal["q8_0", "q4_0"]

BLOCK = 32

_CODE_BITS = {"q8_0": 8, "q4_0": 4}
_SCALE_BYTES = 2
# Weights handled at a time. A CPU's float32 temporaries stay in its cache; a GPU needs more
# work for each launch.
_CPU_CHUNK = 1 << 18
_GPU_CHUNK = 1 << 24
# The float32 just below one half. Adding a true half would carry this very value up to 1.
_ALMOST_HALF = 0.5 - 2**-25


class Blocks(NamedTuple):
    """A quantized matrix, with one code a byte: weight = code * its block's scale."""

    codes: Tensor  # int8 [out, in]; -127..127 for q8_0, -8..7 for q4_0
    scales: Tensor  # float16 [out, in / BLOCK]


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


def dequantize(blocks: Blocks) -> Tensor:
    """Return the float32 matrix [out, in] that the blocks stand for."""
    weight: Tensor = blocks.codes.float().unflatten(-1, (-1, BLOCK))
    return weight.mul_(blocks.scales.float().unsqueeze(-1)).flatten(-2)


def bytes_per_weight(dtype: torch.dtype, quantization: Quantization | None) -> float:
    """Return the packed size of one weight, with its share of the scale."""
    if quantization is None:
        return float(dtype.itemsize)
    return _CODE_BITS[quantization] / 8 + _SCALE_BYTES / BLOCK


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
