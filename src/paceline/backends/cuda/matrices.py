"""Weights in the form that the matmul kernel reads."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.cuda.card import Card
from paceline.checkpoint.formats import Quantization, bytes_per_weight, quantize

CODE_BITS = {"q8_0": 8, "q4_0": 4}
# Codes are packed into runs of 16 int32 words. Each pair of fields belongs to one block of 32, and
# word 4 t + u holds its inputs 8 u + 2 t and the next. Thread t of the four that share a row in a
# matrix instruction then unpacks four adjacent words, and exchanges nothing.
RUN_WORDS = 16
# Scaling brings a row's largest value just below 2 ** this, the last power of two in FP16.
FP16_EXPONENT = 15


@dataclass(frozen=True)
class DeviceMatrix:
    """A packed weight, and how a product with it is to be rounded and scaled."""

    shape: tuple[int, int]  # outputs, inputs
    values: Tensor  # [outputs, inputs] floats, or [outputs, words] of codes
    operand_dtype: torch.dtype  # what both sides of the product are rounded to
    code_bits: int = 0
    block_scales: Tensor | None = None  # [outputs, inputs / 32], float16
    output_scales: Tensor | None = None  # [outputs], powers of two that `values` were divided by
    scales_rows: bool = False  # whether each row of the input is scaled into FP16's range
    overflows: bool = False  # whether results are rounded to FP16 too, as a naive engine's are


def packed_bytes(
    shape: tuple[int, int], dtype: torch.dtype, quantization: Quantization | None
) -> int:
    return int(shape[0] * shape[1] * bytes_per_weight(dtype, quantization))


def pack(
    weight: Tensor, quantization: Quantization | None, card: Card, preserve_range: bool = True
) -> DeviceMatrix:
    """Packs a matrix [outputs, inputs] on its own device."""
    shape = weight.shape[0], weight.shape[1]
    wants_bf16 = quantization is not None or weight.dtype == torch.bfloat16
    emulated = wants_bf16 and not card.has_bf16
    dtype = torch.float16 if emulated else torch.bfloat16 if wants_bf16 else weight.dtype
    scaled, naive = emulated and preserve_range, emulated and not preserve_range
    bits, block_scales, output_scales = 0, None, None
    if quantization is not None:
        bits = CODE_BITS[quantization]
        codes, block_scales = quantize(weight, quantization)
        values = _pack_codes(codes, bits)
    elif scaled:
        exponents = weight.abs().amax(1).float().clamp(min=2.0**-100).frexp().exponent
        output_scales = torch.exp2((exponents - FP16_EXPONENT).double()).float()
        values = (weight / output_scales[:, None].to(weight.dtype)).to(dtype)
    else:
        values = weight.to(dtype).contiguous()
    return DeviceMatrix(shape, values, dtype, bits, block_scales, output_scales, scaled, naive)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    fields = 32 // bits
    padded = functional.pad(codes, (0, -codes.shape[1] % (fields * RUN_WORDS)))
    runs = padded.unflatten(1, (-1, fields // 2, 4, 4, 2))  # [outputs, run, block, u, t, in pair]
    runs = runs.permute(0, 1, 2, 5, 4, 3).reshape(len(codes), -1, fields, RUN_WORDS)
    words = torch.zeros_like(runs[:, :, 0], dtype=torch.int32)
    for field in range(fields):
        unsigned = runs[:, :, field].int() + (1 << bits - 1)
        words |= unsigned << field * bits
    return words.flatten(1)
