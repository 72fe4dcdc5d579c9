"""Starts kernels, and lets each overlap the end of the one before where the card can."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from paceline.backends.cuda.card import Card

LINE_BYTES = tl.constexpr(128)  # of the L2 cache


@dataclass(frozen=True)
class Launcher:
    """Calls a kernel with the options that all of them share, or only compiles it."""

    card: Card
    compile_only: bool = False

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        overlap = self.card.overlaps_launches
        kernel.run(
            *args,
            grid=grid,
            warmup=self.compile_only,
            overlap=overlap,
            launch_pdl=overlap,
            # Left to itself the compiler may fuse a multiply and an add in one tile shape and
            # not in another, and they would round differently.
            enable_fp_fusion=False,
            **options,
        )


@triton.jit
def await_inputs(overlap: tl.constexpr) -> None:
    """Every program calls this. Before it, it may read only weights and the uploaded batch."""
    if overlap:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_row(live: tl.tensor, overlap: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For a grid whose first axis is the row: this program's, and whether that is padding."""
    row = tl.program_id(0).to(tl.int64)
    is_padding = row >= tl.load(live)
    await_inputs(overlap)
    return row, is_padding


@triton.jit
def prefetch(addresses: tl.tensor) -> None:
    """Asks for the lines at `addresses` to be brought into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1];", "=r,l", [addresses], tl.int32, is_pure=False, pack=1
    )
