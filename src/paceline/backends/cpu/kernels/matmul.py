"""The matmul tile, and the encoding of its inputs. `layouts` describes the memory.

A block's products are summed exactly, as integers, and the blocks are added in order. So an
output does not depend on how many rows share its tile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from paceline.backends.cpu.kernels import arithmetic
from paceline.backends.cpu.kernels.arithmetic import fma, round_to_int
from paceline.backends.cpu.kernels.emitter import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    Variable,
    vector,
)
from paceline.backends.cpu.layouts import Layout
from paceline.checkpoint.formats import BLOCK

# An input block's Euclidean length is held to this, and a block of int16 weights' to twice it,
# so that their product cannot overflow 32 bits.
INPUT_BLOCK_LENGTH = 32760.0
# The scales of int8 inputs are whole multiples of their row's, small enough for 32-bit sums.
_SUBSCALE_STEPS = 8000.0
_START, _SCALES = BLOCK, BLOCK + 4  # offsets in a record of int8 inputs
_TINY = 1e-30


def encode_inputs(
    e: Emitter, x: Value, row: Value, row_count: Value, tiles: Value, *, layout: Layout, width: int
) -> None:
    """Encodes one row into its place in `tiles`."""
    rows = e.load(row_count, I64)
    passes = (rows + (e.isa.tile_rows - 1)) / e.isa.tile_rows
    own = ((row + 1) * passes - 1) / rows
    first = own * rows / passes
    step = ((own + 1) * rows / passes - first) * layout.record_bytes
    out = tiles + (first * -(-width // BLOCK) + row) * layout.record_bytes
    e.prefetch_row(x, 4 * width)
    with e.loop(0, 1 + -(-width // BLOCK)) as record:
        e.prefetch(out + record * step, layout.record_bytes, "write")

    def blocks() -> Iterator[tuple[Value, Value]]:
        for index, lanes in e.chunks(width, BLOCK):
            values = e.load(x + index * 4, F32, lanes)
            if lanes < BLOCK:
                values = values.pick([min(i, lanes) for i in range(BLOCK)], values.like(0.0))
            yield values, out + (index / BLOCK + 1) * step

    if layout.inputs == "float32":
        e.store(out, e.constant(F32, 1.0))
        for values, block in blocks():
            e.store(block, values)
        return

    def size(values: Value) -> Value:
        if layout.inputs == "int16":
            return (values * values).total()
        return _byte_steps(layout, values)

    largest = Variable(size(e.constant(vector(F32, BLOCK), 0.0)) + _TINY)
    poison = Variable(e.constant(vector(F32, BLOCK), 0.0))  # carries a NaN through the integers
    for values, _ in blocks():
        largest.value = largest.value.at_least(size(values))
        poison.value = fma(values, 0.0, poison.value)
    if layout.inputs == "int16":
        scale = largest.value.unary("sqrt") / INPUT_BLOCK_LENGTH
        inverse = scale.like(1.0) / scale
        for values, block in blocks():
            e.store(block, round_to_int(values * inverse).convert("trunc", I16))
    else:
        scale = largest.value.largest() / _SUBSCALE_STEPS
        inverse = scale.like(1.0) / scale
        for values, block in blocks():
            _encode_bytes(layout, values * inverse, block)
    e.store(out, scale + poison.value.total())


def _scale_sets(layout: Layout) -> list[list[int]]:
    """The inputs of a block that share a scale: those whose products go into one sum."""
    if layout.isa.dot != "pmadd":
        return [list(range(BLOCK))]
    size = 4 * layout.short_run  # a lane holds two int16 sums, each over two of its four bytes
    return [
        [index for index in range(start, start + size) if index % 4 // 2 == half]
        for start in range(0, BLOCK, size)
        for half in (0, 1)
    ]


def _byte_steps(layout: Layout, values: Value) -> Value:
    """For each set of inputs, the finest step at which they can be bytes."""
    sets = _scale_sets(layout)
    count = len(sets[0])
    by_member = values.pick([members[index] for index in range(count) for members in sets])
    sizes = by_member.unary("fabs")
    if layout.isa.dot != "pmadd" or layout.codes == "q4_0":
        return sizes.halve_to(len(sets), Value.at_least) * (1 / 127)
    # Times codes of up to 255, neither the positive nor the negative inputs may pass 16 bits.
    signed = by_member.halve_to(len(sets), Value.__add__).unary("fabs")
    return (sizes.halve_to(len(sets), Value.__add__) + signed) * (0.5 / (128 - count / 2))


def _encode_bytes(layout: Layout, values: Value, block: Value) -> None:
    """32 codes; the start of the block's sum, which cancels `code_offset`; the sets' scales.

    `values` are in units of the row's scale, and each set's scale is a whole number of those.
    """
    e, sets = values.emitter, _scale_sets(layout)
    owners = [next(n for n, members in enumerate(sets) if i in members) for i in range(BLOCK)]
    steps = round_to_int(_byte_steps(layout, values) + 0.5).at_least(1)
    scales = steps.convert("sitofp", F32)
    codes = round_to_int(values * (scales.like(1.0) / scales).pick(owners))
    e.store(block, codes.convert("trunc", I8))
    if e.isa.dot == "pmadd":
        e.store(block + _START, (codes * steps.pick(owners)).total() * -layout.code_offset)
        e.store(block + _SCALES, steps.convert("trunc", I16))
    else:
        e.store(block + _START, codes.total() * -layout.code_offset)
        e.store(block + _SCALES, scales)


def tile(
    e: Emitter,
    weights: Value,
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
    with e.loop(0, blocks) as index:
        block = weights + index * layout.block_bytes
        records = x + (index + 1) * (rows * layout.record_bytes)
        inputs = [records + place for place in places]
        ahead = prefetch + index * prefetch_step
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
        starts = [[e.load(address + _START, I32).splat(lanes)] * 2 for address in inputs]
        sums = _sums(arithmetic.dot_bytes, columns, inputs, starts)
    widen = arithmetic.from_bfloat16 if layout.codes == "int16" else arithmetic.from_float16
    scales = [widen(e.load(block + 2 * lanes * half, I16, lanes)) for half in (0, 1)]
    for address, row_sums, row_totals in zip(inputs, sums, totals, strict=True):
        for block_sum, scale, total in zip(row_sums, scales, row_totals, strict=True):
            value = block_sum.convert("sitofp", F32)
            if layout.inputs == "int8" and e.isa.dot != "pmadd":
                value *= e.load(address + _SCALES, F32)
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
                steps = arithmetic.broadcast_word(inputs[row] + (_SCALES + 4 * index), pair[0].type)
                so_far = sums[row] or [e.load(inputs[row] + _START, I32).splat(e.isa.lanes)] * 2
                sums[row] = [
                    arithmetic.dot_shorts(total, short, steps)
                    for total, short in zip(so_far, pair, strict=True)
                ]
    return sums
