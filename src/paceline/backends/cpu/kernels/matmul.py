"""The matmul tile. `layouts` describes the memory.

A block's products are summed exactly, as integers, or as floats in a fixed order, and the blocks
are added in order. So an output does not depend on how many rows share its tile.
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
    Stored,
    Value,
    Variable,
    vector,
)
from paceline.backends.cpu.kernels.minifloats import from_e2m1, split_e4m3, widen_e4m3
from paceline.backends.cpu.layouts import SCALES_AT, START_AT, Layout
from paceline.checkpoint.formats import BLOCK, FP8_BLOCK

_FP8_LEAD = 4  # input groups that are unpacked ahead of their use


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
    factors: Value,
    *,
    layout: Layout,
    rows: int,
) -> None:
    """One panel's outputs for `rows` encoded rows. Each weight is unpacked once for all of them."""
    lanes = e.isa.lanes
    zero = e.constant(vector(F32, lanes), 0.0)
    totals: list[list[Variable]]
    if layout.codes == "float32" or rows < e.isa.tile_rows:
        totals = [[Variable(zero), Variable(zero)] for _ in range(rows)]
    else:  # a block's own sums fill the registers
        room = e.stack(8 * lanes * rows)
        halves = [Stored(zero, room + 4 * lanes * index) for index in range(2 * rows)]
        totals = [[halves[2 * row], halves[2 * row + 1]] for row in range(rows)]
    places = [row * layout.record_bytes for row in range(rows)]
    for row in range(rows):
        e.prefetch(out + out_stride * row, 8 * lanes, "write")
        e.prefetch(residual + residual_stride * row, 8 * lanes)
    if layout.codes in ("nvfp4", "fp8"):
        e.prefetch(factors, 8 * lanes)
    records = Variable(x)
    with e.loop(0, blocks) as index, e.loop(0, stripes) as stripe:
        block = weights + stripe * stripe_bytes + index * layout.block_bytes
        ahead = prefetch + stripe * stripe_bytes + index * prefetch_step
        records.value += rows * layout.record_bytes
        inputs = [records.value + place for place in places]
        if layout.codes == "float32":
            _float_block(layout, block, inputs, totals, ahead)
        elif layout.codes == "fp8":
            own = factors
            if layout.block_factors:
                own += (index * stripes + stripe) / (FP8_BLOCK // BLOCK) * (8 * lanes)
                e.prefetch(own + 32 * lanes, 8 * lanes)
            _fp8_block(layout, block, inputs, totals, ahead, own)
        else:
            _integer_block(layout, block, inputs, totals, ahead)
    for row, pair in enumerate(totals):
        for half, total in enumerate(pair):
            at = 4 * lanes * half
            if layout.codes == "nvfp4":
                total.value *= e.load(factors + at, F32, lanes)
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


def _fp8_block(
    layout: Layout,
    block: Value,
    inputs: list[Value],
    totals: list[list[Variable]],
    ahead: Value,
    factors: Value,
) -> None:
    """E4M3 spans 18 bits, too many for the integer multipliers, so these products are floats.

    The block's first and last 16 inputs are summed apart. Few rows work on both sums at once, since
    a lone chain of multiply-adds keeps the processor waiting; many save registers by taking turns.
    """
    e, lanes = block.emitter, layout.isa.lanes
    groups = BLOCK // layout.group // 2  # in one sum
    order = list(range(2 * groups))
    if 2 * len(inputs) <= e.isa.tile_rows:
        order.sort(key=lambda k: k % groups)
    sums: dict[tuple[int, int, int], Value] = {}
    for index, columns in _fp8_columns(layout, block, order, ahead):
        for row, address in enumerate(inputs):
            value = e.load(address + 4 * index, F32).splat(lanes)
            for half, weights in enumerate(columns):
                key = 2 * index // BLOCK, row, half
                term = fma(weights, value, sums[key]) if key in sums else weights * value
                sums[key] = arithmetic.pin(term)
    for half in (0, 1):
        factor = e.load(factors + 4 * lanes * half, F32, lanes)
        for row, row_totals in enumerate(totals):
            total, both = row_totals[half], sums[0, row, half] + sums[1, row, half]
            total.value = arithmetic.pin(fma(both, factor, total.value))


def _fp8_columns(
    layout: Layout, block: Value, order: list[int], ahead: Value
) -> Iterator[tuple[int, list[Value]]]:
    """Each input of these groups, with its weights for both halves of the panel.

    They pass through the stack as FP16. From memory Zen converts them twice as fast as from a
    register, and without taking a multiplier's turn.
    """
    e, lanes = block.emitter, layout.isa.lanes
    room, waiting = e.stack(2 * layout.block_bytes), iter(order)

    def unpack(count: int) -> None:
        for k in islice(waiting, count):
            pairs = e.load(block + 4 * lanes * k, I16, 2 * lanes)
            for index, bits in enumerate(split_e4m3(pairs), 2 * k):
                e.store(room + 4 * lanes * index, bits)

    unpack(_FP8_LEAD)
    for step in _steps(layout, ahead):
        unpack(1)
        for index in (2 * order[step], 2 * order[step] + 1):
            places = [room + 2 * lanes * (2 * index + half) for half in (0, 1)]
            yield index, [widen_e4m3(e.load(place, I16, lanes)) for place in places]


def _integer_block(
    layout: Layout,
    block: Value,
    inputs: list[Value],
    totals: list[list[Variable]],
    ahead: Value,
) -> None:
    e = block.emitter
    columns = (
        [_codes(layout, block + layout.scale_bytes, k, half) for half in (0, 1)]
        for k in _steps(layout, ahead)
    )
    for part in range(BLOCK // layout.part):
        own = islice(columns, layout.part // layout.group)
        places = [address + part * layout.part for address in inputs]
        if layout.inputs == "int16":
            sums = _sums(arithmetic.dot_shorts, own, places, [[None, None] for _ in inputs])
        elif e.isa.dot == "pmadd":
            sums = _short_runs(layout, own, inputs, part)
        else:
            sums = _sums(arithmetic.dot_bytes, own, places, [_starts(x, part) for x in inputs])
        scales = _scales(layout, block, part)
        for address, row_sums, row_totals in zip(inputs, sums, totals, strict=True):
            for part_sum, scale, total in zip(row_sums, scales, row_totals, strict=True):
                value = part_sum.convert("sitofp", F32)
                if layout.inputs == "int8" and e.isa.dot != "pmadd":
                    value *= e.load(address + (SCALES_AT + 4 * part), F32)
                total.value = arithmetic.pin(fma(value, scale, total.value))


def _starts(record: Value, part: int) -> list[Value]:
    e = record.emitter
    return [e.load(record + (START_AT + 4 * part), I32).splat(e.isa.lanes)] * 2


def _scales(layout: Layout, block: Value, part: int) -> list[Value]:
    """For each half of the panel's outputs."""
    e, lanes = block.emitter, layout.isa.lanes
    if layout.codes == "nvfp4":
        bits = split_e4m3(e.load(block, I16, 2 * lanes))[part]
        return [widen_e4m3(bits.pick(range(start, start + lanes))) for start in (0, lanes)]
    widen = arithmetic.from_bfloat16 if layout.codes == "int16" else arithmetic.from_float16
    return [widen(e.load(block + 2 * lanes * half, I16, lanes)) for half in (0, 1)]


def _codes(layout: Layout, codes: Value, k: int, half: int) -> Value:
    """Input group `k` of one half of the panel's outputs."""
    e, lanes = codes.emitter, layout.isa.lanes
    if layout.code_bits == 4:  # a byte holds the same input of both halves
        both = e.load(codes + 4 * lanes * k, I16, 2 * lanes)
        nibbles = ((both >> 4 * half) & 0x0F0F).view(vector(I8, 4 * lanes))
        return from_e2m1(nibbles, layout.code_offset) if layout.codes == "nvfp4" else nibbles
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
    layout: Layout, columns: Iterator[list[Value]], inputs: list[Value], part: int
) -> list[list[Value]]:
    """AVX2 multiplies bytes into 16 bits. A run of input groups is summed there, and the
    multiplication that then widens the sums applies their scales at no further cost.
    """
    run = layout.short_run
    sums: list[Any] = [None] * len(inputs)
    runs = layout.part // layout.group // run
    for index in range(part * runs, (part + 1) * runs):
        own: Iterable[list[Value]] = islice(columns, run)
        # A short run's codes stay in registers while the rows take turns; a long run's sums do.
        turns = [range(len(inputs))]
        if run <= 2:
            own, turns = list(own), [range(row, row + 1) for row in range(len(inputs))]
        for rows in turns:
            places = [inputs[row] + 4 * run * index for row in rows]
            shorts = _sums(arithmetic.dot_bytes, own, places, [[None, None]] * len(rows))
            for row, pair in zip(rows, shorts, strict=True):
                steps = arithmetic.broadcast_word(
                    inputs[row] + (SCALES_AT + 4 * index), pair[0].type
                )
                so_far = sums[row] or _starts(inputs[row], part)
                sums[row] = [
                    arithmetic.dot_shorts(total, short, steps)
                    for total, short in zip(so_far, pair, strict=True)
                ]
    return sums
