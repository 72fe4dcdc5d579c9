"""The control code around the vector kernels, in Numba. Each driver does one item of a stage.

`Compiler.driver` keeps their machine code, so a later launch imports neither this nor Numba. They
must therefore need nothing of Numba's at run time: no arrays, and no exceptions.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import cfunc, from_dtype, njit, types

from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cpu import replay
from paceline.backends.cpu.intrinsics import call, pointer, prefetch
from paceline.backends.cpu.records import ATTENTION, MATMUL, RECURRENCE

_PREFETCH_BYTES = 1024  # how far ahead of a lone tile, in each stripe, weights are asked for
_INPUT_PREFETCH_BYTES = 16384
_SCAN = 64  # values that `top_k` dismisses at a time
_FORGOTTEN = 30.0  # a decay below exp(-this) becomes 0, since denormal numbers are slow


def _driver(*arguments: Any) -> Callable[[Callable[..., None]], Callable[[], Any]]:
    """Turns a function into one that compiles it, for C to call."""
    kinds = [from_dtype(kind) if isinstance(kind, np.dtype) else kind for kind in arguments]
    compile_for_c = cfunc(types.void(*kinds), error_model="numpy")
    return lambda function: functools.cache(lambda: compile_for_c(function))


_INT, _INTS = types.int64, types.CPointer(types.int64)
_FLOATS = types.CPointer(types.float32)


@_driver(MATMUL, _INTS, _INT, _INT, _INT, _INT, _INT)
def matmul_panel(
    job: Any, last: Any, weights: int, out: int, bias: int, residual: int, factors: int
) -> None:
    """`last` is the thread's own word, where it notes the weights of its last panel."""
    rows = pointer(job.rows, np.int64)[0]
    if not rows:
        return
    if weights != last[0] + job.blocks * job.block_bytes:  # other cores hold the inputs
        for line in range(0, min(rows * job.row_bytes, _INPUT_PREFETCH_BYTES), 64):
            prefetch(job.x + line, False)
    last[0] = weights
    beyond = max(rows - job.most_rows, 0)  # `inputs.encode` splits rows alike
    passes = (beyond + job.tile_rows - 1) // job.tile_rows + 1
    # With several passes over this panel, each fetches its share of the next, so that memory
    # stays busy throughout.
    ahead = weights + (_PREFETCH_BYTES if passes == 1 else job.blocks * job.block_bytes)
    for index in range(passes):
        row = index * rows // passes
        count = (index + 1) * rows // passes - row
        arguments = (
            weights,
            job.stripes,
            job.stripe_bytes,
            job.blocks,
            job.x + row * job.row_bytes,
            out + row * job.out_stride,
            job.out_stride,
            bias,
            residual + row * job.residual_stride,
            job.residual_stride,
            ahead + job.blocks * job.block_bytes * index // passes,
            job.block_bytes // passes,
            factors,
        )
        call(pointer(job.tiles, np.int64)[count - 1], arguments)


@njit
def _bit_length(mask: int) -> int:
    length = 0
    while mask >> length:
        length += 1
    return length


@njit
def _key_range(job: Any, row: int) -> tuple[int, int, int, int]:
    """A row sees the keys from `start` to `solid`, and from there to `stop` those in `mask`."""
    position, mask = pointer(job.positions, np.int64)[row], pointer(job.masks, np.int64)[row]
    start, solid = 0, pointer(job.visible, np.int64)[row]
    if job.window:
        start, solid = max(0, position - job.window + 1), min(solid, position + job.window)
    if job.causal:
        solid = min(solid, position + 1)
    if mask and start > solid:  # the window begins inside the tree
        for _ in range(start - solid):
            mask &= mask - 1
        while not mask & 1:
            solid, mask = solid + 1, mask >> 1
        start = solid
    return start, solid, solid + _bit_length(mask), mask


@njit(error_model="numpy")
def _attend_tile(
    job: Any, cache: int, head: int, first_row: int, first: int, count: int, scratch: int
) -> None:
    """Queries `first` onward, counted by row and then by the heads that share key head `head`."""
    size = 4 * job.head_dim
    totals = scratch + job.tile_rows * size
    scores = totals + 64
    for index in range(count):  # other cores hold these lines, so ask for them all at once
        row = first_row + (first + index) // job.group
        at = (head * job.group + (first + index) % job.group) * size
        for line in range(at, at + size, 64):
            prefetch(job.queries + row * job.query_stride + line, False)
            prefetch(job.out + row * job.out_stride + line, True)
    start, stop = np.int64(1) << 62, np.int64(0)
    for index in range(count):
        row = first_row + (first + index) // job.group
        at = (head * job.group + (first + index) % job.group) * size
        query, rotary = job.queries + row * job.query_stride, job.rotary + row * job.rotary_stride
        call(job.prepare_query, (query + at, job.norm, job.eps, rotary, scratch + index * size))
        row_start, _, row_stop, _ = _key_range(job, row)
        start, stop = min(start, row_start), max(stop, row_stop)

    cache += head * PAGE_SIZE * size
    table = job.tables + 8 * pointer(job.table_starts, np.int64)[first_row]
    arguments = (scratch, scores, job.score_stride, cache, job.page_stride, table, start, stop)
    call(pointer(job.score_tiles, np.int64)[count - 1], arguments)

    low, high = start - start % PAGE_SIZE, stop + -stop % PAGE_SIZE
    for index in range(count):
        row = first_row + (first + index) // job.group
        row_start, solid, _, mask = _key_range(job, row)
        line = scores + index * job.score_stride
        for key in range(low, row_start):
            pointer(line, np.float32)[key] = -np.inf
        for key in range(solid, high):
            if not mask & 1:
                pointer(line, np.float32)[key] = -np.inf
            mask >>= 1
        call(job.softmax, (line + 4 * low, high - low, totals + 4 * index))

    call(pointer(job.mix_tiles, np.int64)[count - 1], arguments)
    for index in range(count):
        row = first_row + (first + index) // job.group
        at = (head * job.group + (first + index) % job.group) * size
        out = pointer(job.out + row * job.out_stride + at, np.float32)
        mixed = pointer(scratch + index * size, np.float32)
        factor = np.float32(1) / pointer(totals, np.float32)[index]
        for dimension in range(job.head_dim):
            out[dimension] = mixed[dimension] * factor


@_driver(ATTENTION, _INT, _INT, _INT)
def attend(job: Any, item: int, cache: int, scratch: int) -> None:
    part, run = divmod(item, pointer(job.run_count, np.int64)[0])
    first_row, rows = pointer(job.runs, np.int64)[2 * run], pointer(job.runs, np.int64)[2 * run + 1]
    each = rows * job.group  # queries of one key head
    query, end = each * job.heads * part // job.parts, each * job.heads * (part + 1) // job.parts
    while query < end:
        head, first = divmod(query, each)
        left = min(each - first, end - query)
        count = left // ((left + job.tile_rows - 1) // job.tile_rows)
        _attend_tile(job, cache, head, first_row, first, count, scratch)
        query += count


@_driver(RECURRENCE, _INT, _INT)
def recur(job: Any, item: int, scratch: int) -> None:
    """Certain rows step the state in place. Each other node leaves its own part in `scratch`."""
    span, part = divmod(item, job.parts)
    first, stop = pointer(job.starts, np.int64)[span], pointer(job.starts, np.int64)[span + 1]
    slot, operands = pointer(job.slots, np.int64)[first], pointer(job.operands, np.int64)
    state = job.states + slot * job.slot_stride + part * job.part_bytes
    for row in range(first, stop):
        source = target = state
        mask = pointer(job.masks, np.int64)[row]
        if mask > 1:
            node = _bit_length(mask) - 1
            parent = _bit_length(mask - (1 << node)) - 1
            source = scratch + parent * job.part_bytes if parent else state
            target = scratch + node * job.part_bytes
        arguments = (
            source,
            target,
            part,
            operands[0] + row * operands[1],
            operands[2] + row * operands[3],
            operands[4] + row * operands[5],
            operands[6] + row * operands[7],
        )
        call(job.step, arguments)


@_driver(_FLOATS, _FLOATS, _FLOATS, _INT, _FLOATS)
def delta_gates(gates: Any, decay_logs: Any, decay_biases: Any, heads: int, out: Any) -> None:
    """Each head's decay, then each head's strength of writing."""
    for head in range(heads):
        softplus = np.logaddexp(np.float32(0), gates[head] + decay_biases[head])
        fading = np.exp(decay_logs[head]) * softplus
        out[head] = 0 if fading > _FORGOTTEN else np.exp(-fading)
        out[heads + head] = 1 / (1 + np.exp(-gates[heads + head]))


@_driver(_INTS, _FLOATS, _INT, _FLOATS)
def rotary(position: Any, inverse_frequencies: Any, half: int, out: Any) -> None:
    for index in range(half):
        angle = np.float32(position[0]) * inverse_frequencies[index]
        out[index], out[half + index] = np.cos(angle), np.sin(angle)


@njit(inline="always")
def _outranks(value: float, other: float) -> bool:
    """NaN comes first, so that it is noticed."""
    return not (value <= other or np.isnan(other))


@_driver(_FLOATS, _INT, _INT, _INT, _FLOATS, _INTS)
def top_k(x: Any, width: int, k: int, ids: int, values: Any, columns: Any) -> None:
    """An insertion sort that skips, with vectors, each stretch holding nothing large enough."""
    for start in range(0, width, _SCAN):
        if k <= start <= width - _SCAN:
            floor, larger = values[k - 1], False
            for offset in range(_SCAN):
                larger |= not x[start + offset] <= floor
            if not larger:
                continue
        for column in range(start, min(start + _SCAN, width)):
            if column < k or _outranks(x[column], values[k - 1]):
                place = min(column, k - 1)
                while place and _outranks(x[column], values[place - 1]):
                    values[place], columns[place] = values[place - 1], columns[place - 1]
                    place -= 1
                values[place], columns[place] = x[column], column
    if ids:
        for place in range(k):
            columns[place] = pointer(ids, np.int64)[columns[place]]


@_driver(_INT, _INT, _INT, _INTS)
def move_slots(head: int, page_stride: int, head_dim: int, moves: Any) -> None:
    """For one head of one layer. `moves` is a count, then that many (source, target) slots."""
    for move in range(moves[0]):
        source_page, source_column = divmod(moves[1 + 2 * move], PAGE_SIZE)
        target_page, target_column = divmod(moves[2 + 2 * move], PAGE_SIZE)
        source = pointer(head + source_page * page_stride, np.int16)
        target = pointer(head + target_page * page_stride, np.int16)
        for at in range(0, head_dim * PAGE_SIZE, PAGE_SIZE):
            target[at + target_column] = source[at + source_column]
        for at in range(head_dim * PAGE_SIZE, head_dim * (PAGE_SIZE + 1)):
            target[at + target_column * head_dim] = source[at + source_column * head_dim]


work = _driver(_INT, _INT)(replay.work)
