"""Encodes a row of a matmul's inputs, as `layouts` describes. No scale spans rows."""

from collections.abc import Iterator

from paceline.backends.cpu.kernels.arithmetic import dot_bytes, dot_shorts, fma, round_to_int
from paceline.backends.cpu.kernels.emitter import (
    F32,
    I8,
    I16,
    I64,
    Emitter,
    Value,
    Variable,
    vector,
)
from paceline.backends.cpu.layouts import SCALES_AT, START_AT, Layout
from paceline.checkpoint.formats import BLOCK

# An input block's Euclidean length is held to this, and a block of int16 weights' to twice it,
# so that their product cannot overflow 32 bits.
INPUT_BLOCK_LENGTH = 32760.0
# The scales of int8 inputs are whole multiples of their row's, small enough for 32-bit sums.
_SUBSCALE_STEPS = 8000.0
_TINY = 1e-30


def encode(
    e: Emitter, x: Value, row: Value, row_count: Value, tiles: Value, *, layout: Layout, width: int
) -> None:
    """Encodes one row into its place in `tiles`."""
    rows = e.load(row_count, I64)
    beyond = (rows - layout.most_rows).at_least(0)  # `drivers.matmul_panel` splits rows alike
    passes = (beyond + (e.isa.tile_rows - 1)) / e.isa.tile_rows + 1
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

    poison = Variable(e.constant(vector(F32, BLOCK), 0.0))  # carries a NaN through the integers
    count = 1 if layout.inputs == "int16" else len(_scale_sets(layout))
    largest = Variable(e.constant(vector(F32, count), _TINY))
    for values, block in blocks():
        if layout.inputs == "int16":
            sizes = (values * values).total().splat(1)
        else:
            sizes = _byte_steps(layout, values)
            e.store(block, sizes)
        largest.value = largest.value.at_least(sizes)
        poison.value = fma(values, 0.0, poison.value)
    if layout.inputs == "int16":
        scale = largest.value.largest().unary("sqrt") / INPUT_BLOCK_LENGTH
        inverse = scale.like(1.0) / scale
        for values, block in blocks():
            e.store(block, round_to_int(values * inverse).convert("trunc", I16))
    else:
        scale = largest.value.largest() / _SUBSCALE_STEPS
        inverse = scale.like(1.0) / scale
        # Short loops, in which the processor overlaps several blocks. Each leaves the next its
        # floats where the codes will be.
        for _, block in blocks():
            _encode_scales(layout, inverse, block)
        for values, block in blocks():
            _encode_bytes(layout, values, block)
    e.store(out, scale + poison.value.total())


def _scale_sets(layout: Layout) -> list[list[int]]:
    """The inputs of a block that share a scale: those whose products go into one sum."""
    if layout.isa.dot != "pmadd":
        return [list(range(start, start + layout.part)) for start in range(0, BLOCK, layout.part)]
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
    if layout.isa.dot != "pmadd" or layout.code_bits == 4:
        return sizes.halve_to(len(sets), Value.at_least) * (1 / 127)
    # Times codes of up to 255, neither the positive nor the negative inputs may pass 16 bits.
    signed = by_member.halve_to(len(sets), Value.__add__).unary("fabs")
    return (sizes.halve_to(len(sets), Value.__add__) + signed) * (0.5 / (128 - count / 2))


def _encode_scales(layout: Layout, inverse: Value, block: Value) -> None:
    """Rounds each set's step up to a whole number of the row's scale, which is 1 / `inverse`."""
    e = block.emitter
    finest = e.load(block, F32, len(_scale_sets(layout)))
    steps = round_to_int(fma(finest, inverse, 0.5)).at_least(1)
    scales = steps.convert("sitofp", F32)
    e.store(block + SCALES_AT, steps.convert("trunc", I16) if e.isa.dot == "pmadd" else scales)
    e.store(block, scales.like(inverse) / scales)


def _encode_bytes(layout: Layout, values: Value, block: Value) -> None:
    """32 codes, and the start of each part's sum, which cancels `code_offset`."""
    e, sets = values.emitter, _scale_sets(layout)
    owners = [next(n for n, members in enumerate(sets) if i in members) for i in range(BLOCK)]
    terms = round_to_int(values * e.load(block, F32, len(sets)).pick(owners))
    codes = terms.convert("trunc", I8)
    e.store(block, codes)
    if e.isa.dot == "pmadd":
        steps = e.load(block + SCALES_AT, I16, len(sets)).pick(owners[::2])
        terms = dot_shorts(None, dot_bytes(None, codes.like(1), codes), steps)
    each = terms.lanes * layout.part // BLOCK
    for part in range(BLOCK // layout.part):
        total = terms.pick(range(part * each, (part + 1) * each)).total()
        e.store(block + (START_AT + 4 * part), total * -layout.code_offset)
