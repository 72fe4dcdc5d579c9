"""Weights in the form that the matmul kernel reads."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.cuda.card import Card
from paceline.checkpoint import formats
from paceline.checkpoint.formats import AnyBlocks, Blocks, Format, Nvfp4Blocks
from paceline.checkpoint.matrix import MatrixSource

CODE_BITS = {"q8_0": 8, "q4_0": 4, "fp8": 8, "nvfp4": 4}
# Codes are packed into runs of 16 int32 words. Each pair of fields belongs to one block of 32, and
# word 4 t + u holds its inputs 8 u + 2 t and the next. Thread t of the four that share a row in a
# matrix instruction then unpacks four adjacent words, and exchanges nothing.
RUN_WORDS = 16
# Scaling brings a row's largest value just below 2 ** this, the last power of two in FP16.
FP16_EXPONENT = 15
# NVFP4 unpacks to weights this many times too small. They are then exact in FP16 and in BF16.
NVFP4_SHRINK = 2.0**7
_WEIGHTS_AT_A_TIME = 1 << 26  # bounds the memory that packing takes


@dataclass(frozen=True)
class DeviceMatrix:
    """A packed weight, and how a product with it is to be rounded and scaled."""

    inputs: int
    values: Tensor  # [outputs, inputs] floats, or [outputs, words] of codes
    operand_dtype: torch.dtype  # what both sides of the product are rounded to
    code_bits: int = 0
    float_codes: bool = False  # E2M1 or E4M3, and not integers
    block: int = 0  # inputs to one of `block_scales`
    block_scales: Tensor | None = None  # [outputs, blocks]: float16, float32, or E4M3 as bytes
    output_scales: Tensor | None = None  # [outputs]: what each result is multiplied by
    scales_rows: bool = False  # whether each row of the input is scaled into FP16's range
    overflows: bool = False  # whether results are rounded to FP16 too, as a naive engine's are

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


def packed_bytes(source: MatrixSource) -> int:
    size = formats.bytes_per_weight(source.dtype, source.format)
    if source.format == "fp8" and source.block:
        size += torch.float32.itemsize / source.block
    return int(math.prod(source.shape) * size)


def load(source: MatrixSource, card: Card, device: torch.device) -> DeviceMatrix:
    """Packs a run of rows at a time. Floats are quantized on the device, which is far quicker."""

    def packed(start: int, stop: int) -> DeviceMatrix:
        weight: Tensor | AnyBlocks
        if source.stored_format is None:
            weight = source.read(start, stop).to(device)
        else:
            blocks = source.blocks(start, stop)
            weight = type(blocks)(*(part.to(device) for part in blocks))
        return pack(weight, source.format, card, source.preserve_range)

    outputs, inputs = source.shape
    step = max(_WEIGHTS_AT_A_TIME // inputs, 1)
    whole: dict[str, Tensor] = {}
    for start in range(0, outputs, step):
        matrix = packed(start, start + step)
        for name, part in matrix.tensors.items():
            if not start:
                whole[name] = part.new_empty((outputs, *part.shape[1:]))
            whole[name][start : start + step] = part
    return replace(matrix, **whole)  # type: ignore[arg-type]


def pack(
    weight: Tensor | AnyBlocks,
    weight_format: Format | None,
    card: Card,
    preserve_range: bool = True,
) -> DeviceMatrix:
    """Packs a matrix [outputs, inputs] on its own device."""
    if isinstance(weight, Tensor) and weight_format in ("q8_0", "q4_0"):
        weight = formats.quantize(weight, weight_format)
    if isinstance(weight, Tensor):
        matrix = DeviceMatrix(weight.shape[1], weight.contiguous(), weight.dtype)
    else:
        assert weight_format is not None
        matrix = _pack_blocks(weight, CODE_BITS[weight_format])
    if matrix.operand_dtype != torch.bfloat16 or card.has_bf16:
        return matrix
    return _in_fp16(matrix, preserve_range)


def _pack_blocks(blocks: AnyBlocks, bits: int) -> DeviceMatrix:
    codes, scales = blocks.codes, blocks.scales.contiguous()
    is_integer = isinstance(blocks, Blocks)
    unsigned = codes.short() + (1 << bits - 1) if is_integer else codes.view(torch.uint8)
    words = _pack_codes(unsigned, bits)
    matrix = DeviceMatrix(codes.shape[1], words, torch.bfloat16, bits, float_codes=not is_integer)
    if is_integer:
        return replace(matrix, block=formats.BLOCK, block_scales=scales)
    if isinstance(blocks, Nvfp4Blocks):
        matrix = replace(matrix, block=formats.NVFP4_BLOCK, block_scales=scales.view(torch.uint8))
        return replace(matrix, output_scales=blocks.row_scales * NVFP4_SHRINK)
    if scales.shape[1] == 1:
        return replace(matrix, output_scales=scales[:, 0])
    # Relative to their row's largest, the scales keep every weight within FP16's range.
    largest = scales.abs().amax(1).clamp(min=torch.finfo(torch.float32).tiny)
    relative = scales / largest[:, None]
    return replace(matrix, block=formats.FP8_BLOCK, block_scales=relative, output_scales=largest)


def _in_fp16(matrix: DeviceMatrix, preserve_range: bool) -> DeviceMatrix:
    """For a card without BF16."""
    matrix = replace(
        matrix,
        operand_dtype=torch.float16,
        scales_rows=preserve_range,
        overflows=not preserve_range,
    )
    if matrix.code_bits:
        return matrix
    weight = matrix.values
    if not preserve_range:
        return replace(matrix, values=weight.half())
    exponents = weight.abs().amax(1).float().clamp(min=2.0**-100).frexp().exponent
    scales = torch.exp2((exponents - FP16_EXPONENT).double()).float()
    values = (weight / scales[:, None].to(weight.dtype)).half()
    return replace(matrix, values=values, output_scales=scales)


def _pack_codes(codes: Tensor, bits: int) -> Tensor:
    fields = 32 // bits
    padded = functional.pad(codes, (0, -codes.shape[1] % (fields * RUN_WORDS)))
    runs = padded.unflatten(1, (-1, fields // 2, 4, 4, 2))  # [outputs, run, block, u, t, in pair]
    runs = runs.permute(0, 1, 2, 5, 4, 3).reshape(len(codes), -1, fields, RUN_WORDS)
    words = torch.zeros_like(runs[:, :, 0], dtype=torch.int32)
    for field in range(fields):
        words |= runs[:, :, field].int() << field * bits
    return words.flatten(1)
