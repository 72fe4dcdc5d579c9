"""How a matrix and its inputs are laid out for the matmul tiles.

A matrix is cut into panels of `isa.panel` outputs, and a panel into blocks of 32 inputs. Its
blocks are dealt in turn to a few stripes, each contiguous over all panels: a core reads memory a
third faster in several streams than in one.

A block holds 16 bits of scales for each output (none in float32 and FP8), then the codes, ordered
so that a vector load gives every lane a few inputs of its own output: [input group, output, input
in group]. NVFP4's and FP8's float32 scales, here called factors, are in an array of their own.

Inputs are encoded once for all panels. The rows are split evenly into as few tiles as hold them,
if one holds `Layout.most_rows` and each other `isa.tile_rows`. A tile is [1 + blocks, row, record]:
first each row's scale, then its blocks.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from paceline.backends.cpu.isa import Isa
from paceline.checkpoint.formats import BLOCK, FP8_BLOCK, NVFP4_BLOCK
from paceline.checkpoint.matrix import MatrixSource

Codes = Literal["float32", "int16", "q8_0", "q4_0", "nvfp4", "fp8"]
Inputs = Literal["float32", "int16", "int8"]

# A record of int8 inputs holds the codes, an int32 to start each part's sum from, and the scales.
START_AT, SCALES_AT = BLOCK, BLOCK + 8
_STRIPES = (4, 3, 2, 5, 1)  # best first
_CODE_BITS = {"float32": 32, "int16": 16, "q8_0": 8, "q4_0": 4, "nvfp4": 4, "fp8": 8}
_INPUTS: dict[Codes, Inputs] = {"float32": "float32", "fp8": "float32", "int16": "int16"}
_CODE_OFFSETS = {"q8_0": 128, "nvfp4": 12}


@dataclass(frozen=True)
class Layout:
    isa: Isa
    codes: Codes
    block_factors: bool = False  # FP8 with a factor for each `FP8_BLOCK` inputs, not for all

    @classmethod
    def choose(cls, isa: Isa, source: MatrixSource) -> "Layout":
        # 16-bit floats become scaled 16-bit integers, which multiply twice as fast as float32.
        floats: Codes = "float32" if source.dtype == torch.float32 else "int16"
        return cls(isa, source.format or floats, source.block == FP8_BLOCK)

    @property
    def inputs(self) -> Inputs:
        return _INPUTS.get(self.codes, "int8")

    @property
    def most_rows(self) -> int:
        """Of a tile. On AVX2, a spilled sum costs less than another tile does."""
        return self.isa.tile_rows + (self.isa.dot == "pmadd" and self.inputs != "float32")

    @property
    def code_bits(self) -> int:
        return _CODE_BITS[self.codes]

    @property
    def group(self) -> int:
        """Inputs of one output that lie side by side."""
        return 2 if self.codes == "fp8" else {"float32": 1, "int16": 2, "int8": 4}[self.inputs]

    @property
    def part(self) -> int:
        """Inputs whose integer products are summed together, since their weights share a scale."""
        return NVFP4_BLOCK if self.codes == "nvfp4" else BLOCK

    @property
    def short_run(self) -> int:
        """Input groups that are summed in 16 bits, with one scale, where bytes multiply so."""
        return self.part // self.group if self.code_bits == 4 else 2

    @property
    def code_offset(self) -> int:
        """What is added to the codes where the multiplier wants them unsigned."""
        if self.codes == "q4_0":
            return 8
        return 0 if self.isa.dot == "sdot" else _CODE_OFFSETS.get(self.codes, 0)

    @property
    def scale_bytes(self) -> int:
        return 0 if self.inputs == "float32" else 2 * self.isa.panel

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + self.isa.panel * BLOCK * self.code_bits // 8

    @property
    def record_bytes(self) -> int:
        """Whole cache lines, since different threads encode neighbouring rows."""
        return 4 * BLOCK if self.inputs == "float32" else 2 * BLOCK

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int, int]:
        """[stripes, panels, blocks of a panel in one stripe, bytes]"""
        blocks = -(-inputs // BLOCK)
        stripes = next(count for count in _STRIPES if blocks % count == 0)
        return stripes, -(-outputs // self.isa.panel), blocks // stripes, self.block_bytes

    def factor_shape(self, outputs: int, inputs: int) -> tuple[int, int, int]:
        """[panels, factors of one output, outputs of a panel]"""
        count = -(-inputs // FP8_BLOCK) if self.block_factors else self.codes in ("nvfp4", "fp8")
        return -(-outputs // self.isa.panel), int(count), self.isa.panel

    def matrix_bytes(self, outputs: int, inputs: int) -> int:
        factors = math.prod(self.factor_shape(outputs, inputs))
        return math.prod(self.packed_shape(outputs, inputs)) + 4 * factors
