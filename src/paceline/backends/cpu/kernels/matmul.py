"""The matmul tile. `layouts` describes the memory.

A block's products are summed exactly, as integers, and the blocks are added in order. So an
output does not depend on how many rows share its tile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from paceline.backends.cpu.kernels import arithmetic
from paceline.backends.cpu.kernels.arithmetic import fma
from paceline.backends.cpu.kernels.emitter import (
    F32,
    I8,
    I16,
    I32,
    Emitter,
    Value,
    Variable,
    vector,
)
from paceline.backends.cpu.layouts import SCALES_AT, START_AT, Layout
from paceline.checkpoint.formats import BLOCK


def tile(
    e: Emitter,
    weights: Value,
    stripes: Value,
    stripe_bytes: Value,
    blocks: Value,
    x: Value,
    out: Value,
    out_stride: Value,
    bias: Value,
    residual: Value,
    residual_stride: Value,
    prefetch: Value,
    prefetch_step: Value,
    *,
    layout: Layout,
    rows: int,
) -> None:
    """One panel's outputs for `rows` encoded rows. Each weight is unpacked once for all of them."""
    lanes = e.isa.lanes
    zero = e.constant(vector(F32, lanes), 0.0)
    totals = [[Variable(zero), Variable(zero)] for _ in range(rows)]
    places = [row * layout.record_bytes for row in range(rows)]
    for row in range(rows):
        e.prefetch(out + out_stride * row, 8 * lanes, "write")
        e.prefetch(residual + residual_stride * row, 8 * lanes)
    records = Variable(x)
    with e.loop(0, blocks) as index, e.loop(0, stripes) as stripe:
        block = weights + stripe * stripe_bytes + index * layout.block_bytes
        ahead = prefetch + stripe * stripe_bytes + index * prefetch_step
        records.value += rows * layout.record_bytes
        inputs = [records.value + place for place in places]
        if layout.codes == "float32":
            _float_block(layout, block, inputs, totals, ahead)
        else:
            _integer_block(layout, block, inputs, totals, ahead)
    for row, pair in enumerate(totals):
        for half, total in enumerate(pair):
            at = 4 * lanes * half
            result = fma(total.value, e.load(x + places[row], F32), e.load(bias + at, F32, lanes))
            result += e.load(residual + residual_stride * row + at, F32, lanes)
            e.store(out + out_stride * row + at, result)


def _steps(layout: Layout, ahead: Value) -> Iterator[int]:
    """A block's input groups, with the prefetches for a later block spread between them."""
    steps, lines = BLOCK // layout.group, -(-layout.block_bytes // 64)
    for k in range(steps):
        first, last = k * lines // steps, (k + 1) * lines // steps
        ahead.emitter.prefetch(ahead + 64 * first, 64 * (last - first))
        yield k


def _float_block(
    layout: Layout,
    block: Value,
    inputs: list[Value],
    totals: list[list[Variable]],
    ahead: Value,
) -> None:
    e, lanes = block.emitter, layout.isa.lanes
    for k in _steps(layout, ahead):
        columns = [e.load(block + 4 * lanes * (2 * k + half), F32, lanes) for half in (0, 1)]
        for address, row_totals in zip(inputs, totals, strict=True):
            value = e.load(address + 4 * k, F32).splat(lanes)
            for weights, total in zip(columns, row_totals, strict=True):
                total.value = arithmetic.pin(fma(weights, value, total.value))


def _integer_block(
    layout: Layout,
    block: Value,
    inputs: list[Value],
    totals: list[list[Variable]],
    ahead: Value,
) -> None:
    e, lanes = block.emitter, layout.isa.lanes
    columns = (
        [_codes(layout, block + layout.scale_bytes, k, half) for half in (0, 1)]
        for k in _steps(layout, ahead)
    )
    if layout.inputs == "int16":
        sums = _sums(arithmetic.dot_shorts, columns, inputs, [[None, None] for _ in inputs])
    elif e.isa.dot == "pmadd":
        sums = _short_runs(layout, columns, inputs)
    else:
        starts = [[e.load(address + START_AT, I32).splat(lanes)] * 2 for address in inputs]
        sums = _sums(arithmetic.dot_bytes, columns, inputs, starts)
    widen = arithmetic.from_bfloat16 if layout.codes == "int16" else arithmetic.from_float16
    scales = [widen(e.load(block + 2 * lanes * half, I16, lanes)) for half in (0, 1)]
    for address, row_sums, row_totals in zip(inputs, sums, totals, strict=True):
        for block_sum, scale, total in zip(row_sums, scales, row_totals, strict=True):
            value = block_sum.convert("sitofp", F32)
            if layout.inputs == "int8" and e.isa.dot != "pmadd":
                value *= e.load(address + SCALES_AT, F32)
            total.value = arithmetic.pin(fma(value, scale, total.value))


def _codes(layout: Layout, codes: Value, k: int, half: int) -> Value:
    """Input group `k` of one half of the panel's outputs."""
    e, lanes = codes.emitter, layout.isa.lanes
    if layout.codes == "q4_0":  # a byte holds the same input of both halves
        both = e.load(codes + 4 * lanes * k, I16, 2 * lanes)
        return ((both >> 4 * half) & 0x0F0F).view(vector(I8, 4 * lanes))
    element = I16 if layout.codes == "int16" else I8
    return e.load(codes + 4 * lanes * (2 * k + half), element, layout.group * lanes)


def _sums(
    dot: Callable[[Value | None, Value, Value], Value],
    columns: Iterable[list[Value]],
    inputs: list[Value],
    starts: Sequence[Sequence[Value | None]],
) -> list[list[Value]]:
    """[row][half]: `starts` plus the products of these input groups."""
    sums: Any = starts
    for k, pair in enumerate(columns):
        earlier, sums = sums, []
        for address, row in zip(inputs, earlier, strict=True):
            values = arithmetic.broadcast_word(address + 4 * k, pair[0].type)
            sums.append([dot(total, codes, values) for total, codes in zip(row, pair, strict=True)])
    return list(sums)


def _short_runs(
    layout: Layout, columns: Iterator[list[Value]], inputs: list[Value]
) -> list[list[Value]]:
    """AVX2 multiplies bytes into 16 bits. A run of input groups is summed there, and the
    multiplication that then widens the sums applies their scales at no further cost.
    """
    e, run = inputs[0].emitter, layout.short_run
    sums: list[Any] = [None] * len(inputs)
    for index in range(BLOCK // layout.group // run):
        own: Iterable[list[Value]] = islice(columns, run)
        # A short run's codes stay in registers while the rows take turns; a long run's sums do.
        turns = [range(len(inputs))]
        if run <= 4:
            own, turns = list(own), [range(row, row + 1) for row in range(len(inputs))]
        for rows in turns:
            places = [inputs[row] + 4 * run * index for row in rows]
            shorts = _sums(arithmetic.dot_bytes, own, places, [[None, None]] * len(rows))
            for row, pair in zip(rows, shorts, strict=True):
                steps = arithmetic.broadcast_word(
                    inputs[row] + (SCALES_AT + 4 * index), pair[0].type
                )
                so_far = sums[row] or [e.load(inputs[row] + START_AT, I32).splat(e.isa.lanes)] * 2
                sums[row] = [
                    arithmetic.dot_shorts(total, short, steps)
                    for total, short in zip(so_far, pair, strict=True)
                ]
    return sums
