"""The matmul tile, and the encoding of its inputs. `layouts` describes the memory.

A block's products are summed exactly, as integers, and the blocks are added in order. So an
output does not depend on how many rows share its tile.
"""

from collections.abc import Iterator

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
_SUBSCALE_STEPS = 32000.0  # an int8 block's scale is a 16-bit multiple of its row's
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
        return values.unary("fabs").largest()

    largest = Variable(e.constant(F32, _TINY))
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
        scale = largest.value / (127 * _SUBSCALE_STEPS)
        for values, block in blocks():
            _encode_int8_block(layout, values, size(values), scale, block)
    e.store(out, scale + poison.value.total())


def _encode_int8_block(
    layout: Layout, values: Value, largest: Value, row_scale: Value, block: Value
) -> None:
    """32 codes; the start of each sum, which cancels `code_offset`; the block's own scale."""
    e = values.emitter
    steps = round_to_int(largest / (row_scale * 127) + 0.5).at_least(1)
    subscale = steps.convert("sitofp", F32)
    codes = round_to_int(values * (row_scale.like(1.0) / (row_scale * subscale)))
    e.store(block, codes.convert("trunc", I8))
    if e.isa.dot == "pmadd":  # a lane holds two int16 sums, each over two of its four bytes
        halves = [[i for i in range(BLOCK) if i % 4 // 2 == half] for half in (0, 1)]
        for half, lanes in enumerate(halves):
            start = codes.pick(lanes).total() * -layout.code_offset
            e.store(block + (BLOCK + 2 * half), start.convert("trunc", I16))
        e.store(block + (BLOCK + 4), steps * 0x10001)
    else:
        e.store(block + BLOCK, codes.total() * -layout.code_offset)
        e.store(block + (BLOCK + 4), subscale)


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
    with e.loop(0, blocks) as index:
        block = weights + index * layout.block_bytes
        records = x + (index + 1) * (rows * layout.record_bytes)
        inputs = [records + place for place in places]
        ahead = prefetch + index * prefetch_step
        add_block = _float_block if layout.codes == "float32" else _integer_block
        add_block(layout, block, inputs, totals, ahead)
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
    in_bytes = layout.inputs == "int8"
    sums: list[list[Value | None]] = [[None, None] for _ in inputs]
    for k in _steps(layout, ahead):
        columns = [_codes(e, layout, block + layout.scale_bytes, k, half) for half in (0, 1)]
        for address, row_sums in zip(inputs, sums, strict=True):
            values = arithmetic.broadcast_word(e, address + 4 * k, I8 if in_bytes else I16)
            for index, codes in enumerate(columns):
                if in_bytes:
                    so_far = row_sums[index] or e.load(address + BLOCK, I32).splat(lanes)
                    row_sums[index] = arithmetic.dot_bytes(so_far, codes, values)
                else:
                    row_sums[index] = arithmetic.dot_shorts(row_sums[index], codes, values)
    widen = arithmetic.from_bfloat16 if layout.codes == "int16" else arithmetic.from_float16
    scales = [widen(e.load(block + 2 * lanes * half, I16, lanes)) for half in (0, 1)]
    for address, row_sums, row_totals in zip(inputs, sums, totals, strict=True):
        for block_sum, scale, total in zip(row_sums, scales, row_totals, strict=True):
            assert block_sum is not None
            if in_bytes:
                value = _apply_subscale(block_sum, address + (BLOCK + 4))
            else:
                value = block_sum.convert("sitofp", F32)
            total.value = arithmetic.pin(fma(value, scale, total.value))


def _codes(e: Emitter, layout: Layout, codes: Value, k: int, half: int) -> Value:
    """Input group `k` of one half of the panel's outputs."""
    lanes = e.isa.lanes
    if layout.codes == "q4_0":  # a byte holds the same input of both halves
        both = e.load(codes + 4 * lanes * k, I16, 2 * lanes)
        return ((both >> 4 * half) & 0x0F0F).view(vector(I8, 4 * lanes))
    index, count = 2 * k + half, layout.group * lanes
    if layout.codes == "int16":
        return e.load(codes + 2 * count * index, I16, count)
    loaded = e.load(codes + count * index, I8, count)
    return loaded if layout.inputs == "int8" else loaded.convert("sext", I16)


def _apply_subscale(block_sum: Value, subscale: Value) -> Value:
    e = block_sum.emitter
    if e.isa.dot != "pmadd":
        return block_sum.convert("sitofp", F32) * e.load(subscale, F32)
    # The multiplication that joins a lane's two sums applies the scale at no further cost.
    steps = arithmetic.broadcast_word(e, subscale, I16)
    return arithmetic.dot_shorts(None, block_sum.view(steps.type), steps).convert("sitofp", F32)
