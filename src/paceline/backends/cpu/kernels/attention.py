"""Attention over the paged FP16 cache.

In a page, a head's keys are [head_dim, PAGE_SIZE], so that each lane owns one key, and its values
follow as [PAGE_SIZE, head_dim]. A hidden key gets a weight of exactly zero, values are added in
stored order, and the weights are totalled as integers. So the other branches of a tree, which lie
between a row's ancestors, change no bit of its result.
"""

import functools
import math
from collections.abc import Iterator
from itertools import chain, product

from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cpu.kernels.arithmetic import (
    LOG2_E,
    exp2,
    fma,
    from_float16,
    pin,
    to_float16,
)
from paceline.backends.cpu.kernels.emitter import (
    F32,
    I16,
    I32,
    I64,
    Emitter,
    Value,
    Variable,
    vector,
)
from paceline.backends.cpu.records import CACHE_WRITE

_NEGLIGIBLE = -43.0  # a score this far below the best gets no weight
_WEIGHT_BITS = 30  # the best score's weight is 2 to this
_PAGES_AHEAD = 2
_MOST_PAGES = 4  # that are scored together
_MIXED_PAGES = 4
_STEP = 4  # dimensions or keys in one turn of an inner loop


def _rotated_head(
    e: Emitter, x: Value, norm: Value, eps: Value, rotary: Value, head_dim: int, half: int
) -> Value:
    """`norm` is the address of the norm's weight, or 0 for none. `half` pairs are rotated."""
    head = Variable(e.load(x, F32, head_dim))
    with e.when(norm > 0):
        spread = ((head.value * head.value).total() / head_dim + eps.as_float()).unary("sqrt")
        head.value = head.value / spread * e.load(norm, F32, head_dim)
    first, second = head.value.pick(range(half)), head.value.pick(range(half, 2 * half))
    cos, sin = e.load(rotary, F32, half), e.load(rotary + 4 * half, F32, half)
    lanes = [min(lane, 2 * half - 1) for lane in range(head_dim)]
    turned = (first * cos - second * sin).pick(lanes, second * cos + first * sin)
    return turned.pick([*range(2 * half), *range(head_dim + 2 * half, 2 * head_dim)], head.value)


def write_cache(
    e: Emitter, job_at: Value, item: Value, cache: Value, *, head_dim: int, half: int
) -> None:
    """Stores some heads of a run of rows. Threads share out heads, since rows share cache lines."""
    job = {name: e.load(job_at + 8 * at, I64) for at, name in enumerate(CACHE_WRITE.names or ())}
    run_count = e.load(job["run_count"], I64)
    part = item / run_count
    run = job["runs"] + (item - part * run_count) * 16
    first_row = e.load(run, I64)
    rows = first_row, first_row + e.load(run + 8, I64)
    first, stop = ((part + end) * job["heads"] / job["parts"] for end in (0, 1))
    size = 2 * PAGE_SIZE * head_dim

    def source(name: str, row: Value, head: Value) -> Value:
        return job[name + "s"] + row * job[name + "_stride"] + head * (4 * head_dim)

    def place(row: Value, head: Value) -> tuple[Value, Value]:
        slot = e.load(job["slots"] + row * 8, I64)
        page = cache + slot / PAGE_SIZE * job["page_stride"]
        return page + head * (2 * size), slot & (PAGE_SIZE - 1)

    def ask_for(head: Value) -> None:
        e.prefetch_row(place(first_row, head)[0], size, "write")
        with e.loop(*rows) as row:
            for name in ("key", "value"):
                e.prefetch_row(source(name, row, head), 4 * head_dim)

    ask_for(first)
    with e.loop(first, stop) as head:
        with e.when(head + 1 < stop):
            ask_for(head + 1)
        with e.loop(*rows) as row:
            stored, column = place(row, head)
            turning = job["norm"], job["eps"], job["rotary"] + row * job["rotary_stride"]
            key = to_float16(_rotated_head(e, source("key", row, head), *turning, head_dim, half))
            for dimension in range(head_dim):
                e.store(stored + column * 2 + 2 * PAGE_SIZE * dimension, key.lane(dimension))
            value = to_float16(e.load(source("value", row, head), F32, head_dim))
            e.store(stored + size + column * (2 * head_dim), value)


def prepare_query(
    e: Emitter,
    query: Value,
    norm: Value,
    eps: Value,
    rotary: Value,
    out: Value,
    *,
    head_dim: int,
    half: int,
) -> None:
    scale = LOG2_E * head_dim**-0.5  # scores are powers of 2
    e.store(out, _rotated_head(e, query, norm, eps, rotary, head_dim, half) * scale)


def _page(e: Emitter, cache: Value, page_stride: Value, table: Value, index: Value) -> Value:
    return cache + e.load(table + index * 8, I64) * page_stride


def _split(e: Emitter, address: Value, count: int, size: int) -> list[tuple[Value, int]]:
    """(address, lanes) of the vectors that hold `count` values of `size` bytes."""
    lanes = e.isa.lanes
    return [(address + size * at, min(lanes, count - at)) for at in range(0, count, lanes)]


def _add_products(
    totals: list[list[Variable]], factors: list[Value], lines: list[tuple[Value, int]]
) -> None:
    """totals[row][column] += the float at factors[row] * the FP16 vector at lines[column].

    The shorter list waits in registers while the other is read, so that no sum is spilled.
    """
    e = factors[0].emitter
    factor = functools.cache(lambda row: e.load(factors[row], F32))
    line = functools.cache(lambda at: from_float16(e.load(lines[at][0], I16, lines[at][1])))
    pairs = list(product(range(len(factors)), range(len(lines))))
    if len(factors) < len(lines):
        pairs.sort(key=lambda pair: pair[1])
    for row, column in pairs:
        total = fma(line(column), factor(row), totals[row][column].value)
        totals[row][column].value = pin(total) if total.lanes == e.isa.lanes else total


def score_tile(
    e: Emitter,
    queries: Value,
    scores: Value,
    score_stride: Value,
    cache: Value,
    page_stride: Value,
    table: Value,
    start: Value,
    stop: Value,
    *,
    head_dim: int,
    rows: int,
) -> None:
    """scores[row, key] for every key of the pages that hold keys `start` to `stop`."""
    first_page, last = start / PAGE_SIZE, (stop - 1) / PAGE_SIZE

    def upcoming(index: Value) -> Value:
        """A page's keys; after the last of those come the first values, for `mix_tile`."""
        beyond = index > last
        index = beyond.select((index - last - 1 + first_page).at_most(last), index)
        keys = _page(e, cache, page_stride, table, index)
        return beyond.select(keys + 2 * PAGE_SIZE * head_dim, keys)

    # Few rows make too few independent sums to keep the multipliers busy, so take several pages.
    together = min(_MOST_PAGES, e.isa.sums * e.isa.lanes // (PAGE_SIZE * rows))
    with e.loop(first_page, last + 1, together) as first_index:
        indexes = [(first_index + step).at_most(last) for step in range(together)]
        pages = [_page(e, cache, page_stride, table, index) for index in indexes]
        lead = max(together, _PAGES_AHEAD)
        aheads = [upcoming(first_index + (step + lead)) for step in range(together)]
        zero = e.constant(vector(F32, e.isa.lanes), 0.0)
        columns = together * PAGE_SIZE // e.isa.lanes
        totals = [[Variable(zero) for _ in range(columns)] for _ in range(rows)]
        with e.loop(0, head_dim, _STEP) as first:
            for ahead in aheads:
                e.prefetch(ahead + first * (2 * PAGE_SIZE), 2 * PAGE_SIZE * _STEP)
            for dimension in (first + step for step in range(_STEP)):
                at = dimension * (2 * PAGE_SIZE)
                lines = [line for page in pages for line in _split(e, page + at, PAGE_SIZE, 2)]
                factors = [queries + dimension * 4 + 4 * head_dim * row for row in range(rows)]
                _add_products(totals, factors, lines)
        for row, row_totals in enumerate(totals):
            starts = [scores + score_stride * row + index * (4 * PAGE_SIZE) for index in indexes]
            places = [place for at in starts for place, _ in _split(e, at, PAGE_SIZE, 4)]
            for place, total in zip(places, row_totals, strict=True):
                e.store(place, total.value)


def softmax(e: Emitter, scores: Value, count: Value, total_out: Value) -> None:
    """Turns scores, a multiple of PAGE_SIZE, into weights; stores their total."""

    def stretches() -> Iterator[tuple[Value, Value]]:
        # Several vectors at a time, since each one's steps wait for each other.
        lanes = max(PAGE_SIZE, 4 * e.isa.lanes)
        whole = count & -lanes
        for start, stop, step in ((0, whole, lanes), (whole, count, PAGE_SIZE)):
            with e.loop(start, stop, step) as index:
                yield scores + index * 4, e.load(scores + index * 4, F32, step)

    best = Variable(e.constant(vector(F32, PAGE_SIZE), -math.inf))
    for _, some in stretches():
        best.value = best.value.at_least(some.halve_to(PAGE_SIZE, Value.at_least))
    top = best.value.largest()
    total = Variable(e.constant(vector(I64, PAGE_SIZE // 4), 0))
    for place, some in stretches():
        gaps = some - top
        weights = (gaps < _NEGLIGIBLE).select(gaps.like(0.0), exp2(gaps, _WEIGHT_BITS))
        e.store(place, weights)
        # Two weights fit in 32 unsigned bits.
        twos = weights.convert("fptosi", I32).halve_to(some.lanes // 2, Value.__add__)
        pairs = twos.view(vector(I64, some.lanes // 4))
        total.value += ((pairs >> 32) + (pairs & 0xFFFFFFFF)).halve_to(
            PAGE_SIZE // 4, Value.__add__
        )
    e.store(total_out, total.value.total().convert("sitofp", F32))


def mix_tile(
    e: Emitter,
    out: Value,
    weights: Value,
    weight_stride: Value,
    cache: Value,
    page_stride: Value,
    table: Value,
    start: Value,
    stop: Value,
    *,
    head_dim: int,
    rows: int,
) -> None:
    """out[row] = the sum, over keys `start` to `stop`, of weights[row, key] * value[key]."""
    size = 2 * PAGE_SIZE * head_dim
    # As many dimensions at a time as the registers hold sums for.
    width = min(head_dim, e.isa.lanes * 2 ** int(math.log2(e.isa.sums / rows)))
    for row in range(rows):
        e.store(out + 4 * head_dim * row, e.constant(vector(F32, head_dim), 0.0))
    last = (stop - 1) / PAGE_SIZE

    def add_page(index: Value, dimension: Value, lanes: int, totals: list[list[Variable]]) -> None:
        values = _page(e, cache, page_stride, table, index) + (dimension * 2 + size)
        ahead = _page(e, cache, page_stride, table, (index + _MIXED_PAGES).at_most(last)) + size
        own = [weights + weight_stride * row + index * (4 * PAGE_SIZE) for row in range(rows)]
        # The slots outside these bounds may hold anything, even NaN.
        low = (start - index * PAGE_SIZE).at_least(0)
        high = (stop - index * PAGE_SIZE).at_most(PAGE_SIZE)

        def add_key(key: Value) -> None:
            lines = _split(e, values + key * (2 * head_dim), lanes, 2)
            _add_products(totals, [row + key * 4 for row in own], lines)

        with e.when(high - low > PAGE_SIZE - 1), e.loop(0, PAGE_SIZE, _STEP) as key:
            e.prefetch(ahead + (dimension * PAGE_SIZE + key * lanes) * 2, 2 * lanes * _STEP)
            for offset in range(_STEP):
                add_key(key + offset)
        with e.when(high - low < PAGE_SIZE), e.loop(low, high) as key:
            add_key(key)

    with e.loop(start / PAGE_SIZE, last + 1, _MIXED_PAGES) as first:
        for dimension, lanes in e.chunks(head_dim, width):
            starts = [out + dimension * 4 + 4 * head_dim * row for row in range(rows)]
            places = [_split(e, at, lanes, 4) for at in starts]
            totals = [[Variable(e.load(at, F32, count)) for at, count in row] for row in places]
            with e.loop(first, (first + _MIXED_PAGES).at_most(last + 1)) as index:
                add_page(index, dimension, lanes, totals)
            for (at, _), total in zip(chain(*places), chain(*totals), strict=True):
                e.store(at, total.value)
