"""How a matrix and its inputs are laid out for the matmul tiles.

A matrix is cut into panels of `isa.panel` outputs, and a panel into blocks of 32 inputs. Its
blocks are dealt in turn to a few stripes, each contiguous over all panels: a core reads memory a
third faster in several streams than in one.

A block holds a 16-bit scale for each output (except in float32), then the codes, ordered so that a
vector load gives every lane a few inputs of its own output: [input group, output, input in group].

Inputs are encoded once for all panels. The rows are split evenly into tiles of `isa.tile_rows` or
fewer, and a tile is [1 + blocks, row, record]: first each row's scale, then its blocks.
"""

from dataclasses import dataclass
from typing import Literal

import torch

from paceline.backends.cpu.isa import Isa
from paceline.checkpoint.formats import BLOCK, Quantization

Codes = Literal["float32", "int16", "q8_0", "q4_0"]
Inputs = Literal["float32", "int16", "int8"]

# A record of int8 inputs holds the codes, an int32 to start the block's sum from, and the scales.
START_AT, SCALES_AT = BLOCK, BLOCK + 4
_STRIPES = (4, 3, 2, 5, 1)  # best first
_CODE_BITS = {"float32": 32, "int16": 16, "q8_0": 8, "q4_0": 4}


@dataclass(frozen=True)
class Layout:
    isa: Isa
    codes: Codes

    @classmethod
    def choose(cls, isa: Isa, dtype: torch.dtype, quantization: Quantization | None) -> "Layout":
        # 16-bit floats become scaled 16-bit integers, which multiply twice as fast as float32.
        return cls(isa, quantization or ("float32" if dtype == torch.float32 else "int16"))

    @property
    def inputs(self) -> Inputs:
        return self.codes if self.codes in ("float32", "int16") else "int8"

    @property
    def group(self) -> int:
        """Inputs that one lane multiplies at a time."""
        return {"float32": 1, "int16": 2, "int8": 4}[self.inputs]

    @property
    def short_run(self) -> int:
        """Input groups that are summed in 16 bits, with one scale, where bytes multiply so."""
        return BLOCK // self.group if self.codes == "q4_0" else 2

    @property
    def code_offset(self) -> int:
        """What is added to the codes where the multiplier wants them unsigned."""
        if self.codes == "q4_0":
            return 8
        return 128 if self.inputs == "int8" and self.isa.dot != "sdot" else 0

    @property
    def scale_bytes(self) -> int:
        return 0 if self.codes == "float32" else 2 * self.isa.panel

    @property
    def block_bytes(self) -> int:
        return self.scale_bytes + self.isa.panel * BLOCK * _CODE_BITS[self.codes] // 8

    @property
    def record_bytes(self) -> int:
        """Whole cache lines, since different threads encode neighbouring rows."""
        return 4 * BLOCK if self.inputs == "float32" else 2 * BLOCK

    def packed_shape(self, outputs: int, inputs: int) -> tuple[int, int, int, int]:
        """[stripes, panels, blocks of a panel in one stripe, bytes]"""
        blocks = -(-inputs // BLOCK)
        stripes = next(count for count in _STRIPES if blocks % count == 0)
        return stripes, -(-outputs // self.isa.panel), blocks // stripes, self.block_bytes
