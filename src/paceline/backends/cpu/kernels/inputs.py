"""Encodes a row of a matmul's inputs, as `layouts` describes. No scale spans rows."""

from collections.abc import Iterator

from paceline.backends.cpu.kernels.arithmetic import fma, round_to_int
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
    passes = (rows + (layout.tile_rows - 1)) / layout.tile_rows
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


def _encode_bytes(layout: Layout, values: Value, block: Value) -> None:
    """32 codes; the start of each part's sum, which cancels `code_offset`; the sets' scales.

    `values` are in units of the row's scale, and each set's scale is a whole number of those.
    """
    e, sets = values.emitter, _scale_sets(layout)
    owners = [next(n for n, members in enumerate(sets) if i in members) for i in range(BLOCK)]
    steps = round_to_int(_byte_steps(layout, values) + 0.5).at_least(1)
    scales = steps.convert("sitofp", F32)
    codes = round_to_int(values * (scales.like(1.0) / scales).pick(owners))
    e.store(block, codes.convert("trunc", I8))
    in_shorts = e.isa.dot == "pmadd"
    e.store(block + SCALES_AT, steps.convert("trunc", I16) if in_shorts else scales)
    terms = codes * steps.pick(owners) if in_shorts else codes
    for index, start in enumerate(range(0, BLOCK, layout.part)):
        total = terms.pick(range(start, start + layout.part)).total()
        e.store(block + (START_AT + 4 * index), total * -layout.code_offset)
