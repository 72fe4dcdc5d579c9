"""Attention over the paged FP16 cache.

In a page, a head's keys are [head_dim, PAGE_SIZE], so that each lane owns one key, and its values
follow as [PAGE_SIZE, head_dim]. A hidden key gets a weight of exactly zero, values are added in
stored order, and the weights are totalled as integers. So the other branches of a tree, which lie
between a row's ancestors, change no bit of its result.
"""

import math

from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cpu.kernels.arithmetic import exp, fma, from_float16, to_float16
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

_NEGLIGIBLE = -30.0  # a score this far below the best gets no weight
_WEIGHT_UNIT = 2.0**30
_PAGES_AHEAD = 2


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
    e: Emitter,
    keys: Value,
    values: Value,
    norm: Value,
    eps: Value,
    rotary: Value,
    slot_field: Value,
    cache: Value,
    page_stride: Value,
    *,
    heads: int,
    head_dim: int,
    half: int,
) -> None:
    """Stores one row."""
    slot = e.load(slot_field, I64)
    page, column = cache + (slot / PAGE_SIZE) * page_stride, slot & (PAGE_SIZE - 1)
    size = 2 * PAGE_SIZE * head_dim
    e.prefetch_row(keys, 4 * heads * head_dim)
    e.prefetch_row(values, 4 * heads * head_dim)
    e.prefetch_row(page, size, "write")
    with e.loop(0, heads) as head:
        at, stored = head * (4 * head_dim), page + head * (2 * size)
        e.prefetch(stored + 2 * size, size, "write")
        key = to_float16(_rotated_head(e, keys + at, norm, eps, rotary, head_dim, half))
        for dimension in range(head_dim):
            e.store(stored + column * 2 + 2 * PAGE_SIZE * dimension, key.lane(dimension))
        value = to_float16(e.load(values + at, F32, head_dim))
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
    e.store(out, _rotated_head(e, query, norm, eps, rotary, head_dim, half) * head_dim**-0.5)


def _page(e: Emitter, cache: Value, page_stride: Value, table: Value, index: Value) -> Value:
    return cache + e.load(table + index * 8, I64) * page_stride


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
    last = (stop - 1) / PAGE_SIZE
    # Few rows make too few independent sums to keep the multipliers busy, so take two pages.
    together = 2 if 2 * rows <= e.isa.query_rows else 1
    with e.loop(start / PAGE_SIZE, last + 1, together) as first_index:
        indexes = [(first_index + step).at_most(last) for step in range(together)]
        pages = [_page(e, cache, page_stride, table, index) for index in indexes]
        later = [(index + _PAGES_AHEAD).at_most(last) for index in indexes]
        aheads = [_page(e, cache, page_stride, table, index) for index in later]
        zero = e.constant(vector(F32, PAGE_SIZE), 0.0)
        totals = [[Variable(zero) for _ in pages] for _ in range(rows)]
        with e.loop(0, head_dim, 4) as first:
            for ahead in aheads:
                e.prefetch(ahead + first * (2 * PAGE_SIZE), 8 * PAGE_SIZE)
            for dimension in (first + step for step in range(4)):
                at = dimension * (2 * PAGE_SIZE)
                lines = [from_float16(e.load(page + at, I16, PAGE_SIZE)) for page in pages]
                for row, row_totals in enumerate(totals):
                    factor = e.load(queries + dimension * 4 + 4 * head_dim * row, F32)
                    for line, total in zip(lines, row_totals, strict=True):
                        total.value = fma(line, factor, total.value)
        for row, row_totals in enumerate(totals):
            for index, total in zip(indexes, row_totals, strict=True):
                e.store(scores + score_stride * row + index * (4 * PAGE_SIZE), total.value)


def softmax(e: Emitter, scores: Value, count: Value, total_out: Value) -> None:
    """Turns scores, a multiple of PAGE_SIZE, into weights of at most 1; stores their total."""
    best = Variable(e.constant(vector(F32, PAGE_SIZE), -math.inf))
    with e.loop(0, count, PAGE_SIZE) as index:
        best.value = best.value.at_least(e.load(scores + index * 4, F32, PAGE_SIZE))
    top = best.value.largest()
    total = Variable(e.constant(vector(I64, PAGE_SIZE // 2), 0))
    with e.loop(0, count, PAGE_SIZE) as index:
        gaps = e.load(scores + index * 4, F32, PAGE_SIZE) - top
        weights = (gaps < _NEGLIGIBLE).select(gaps.like(0.0), exp(gaps))
        e.store(scores + index * 4, weights)
        pairs = (weights * _WEIGHT_UNIT).convert("fptosi", I32).view(total.value.type)
        total.value = total.value + (pairs >> 32) + (pairs & 0xFFFFFFFF)
    e.store(total_out, total.value.total().convert("sitofp", F32) / _WEIGHT_UNIT)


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
    with e.loop(start / PAGE_SIZE, last + 1) as index:
        values = _page(e, cache, page_stride, table, index) + size
        ahead = _page(e, cache, page_stride, table, (index + _PAGES_AHEAD).at_most(last)) + size
        first = index * PAGE_SIZE
        for dimension, lanes in e.chunks(head_dim, width):
            places = [out + dimension * 4 + 4 * head_dim * row for row in range(rows)]
            totals = [Variable(e.load(place, F32, lanes)) for place in places]
            with e.loop((start - first).at_least(0), (stop - first).at_most(PAGE_SIZE)) as key:
                at = key * (2 * head_dim) + dimension * 2
                e.prefetch(ahead + at, 2 * lanes)
                line = from_float16(e.load(values + at, I16, lanes))
                for row, total in enumerate(totals):
                    weight = e.load(weights + weight_stride * row + (first + key) * 4, F32)
                    total.value = fma(line, weight, total.value)
            for place, total in zip(places, totals, strict=True):
                e.store(place, total.value)
