"""Paged attention for chunks, blocks and trees, in the order that `attention_plan` lays down.

A partial result is a peak score, and the sums of weights and of weighted values relative to it.
Keys that a row does not see get a weight of exactly zero, which leaves every bit of it alone.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from paceline.backends.base import Norm
from paceline.backends.batch import Batch
from paceline.backends.cuda import attention_plan
from paceline.backends.cuda.device_batch import LENGTH, PARTS, DeviceBatch
from paceline.backends.cuda.kernels.cache import PAGE_BITS, PAGE_SIZE, key_offset, load_rotated
from paceline.backends.cuda.kernels.launch import (
    LINE_BYTES,
    Launcher,
    await_inputs,
    await_row,
    prefetch,
)
from paceline.backends.cuda.tiles import attention_tile

SPLIT_KEYS = tl.constexpr(attention_plan.SPLIT_KEYS)
JOB_ROWS = tl.constexpr(attention_plan.JOB_ROWS)
JOB_FIELDS = tl.constexpr(len(attention_plan.Job._fields))
LAST_POSITION = tl.constexpr(2**31 - 1)
NO_PEAK = tl.constexpr(-1e30)  # finite, so that two of them subtract to zero
PARTS_AT_ONCE = tl.constexpr(8)  # loads in flight while merging
MERGED_HEADS = tl.constexpr(4)  # by one program


class Partials(NamedTuple):
    """What the jobs leave for each row, to be merged in order."""

    values: Tensor  # [rows, parts, heads, head_dim]
    weights: Tensor  # [rows, parts, heads, 2]: the peak, in powers of two, and the sum


def attend_in_parts(
    launch: Launcher,
    batch: DeviceBatch,
    queries: Tensor,
    norm: Norm | None,
    rotary: Tensor,
    cache: Tensor,
    window: int | None,
    causal: bool,
) -> Partials:
    key_heads, head_dim = cache.shape[1], cache.shape[-1]
    heads = queries.shape[1] // head_dim
    group, block = heads // key_heads, max(next_power_of_2(head_dim), 16)
    shape = len(queries), batch.bucket.parts, heads
    partials = Partials(queries.new_empty((*shape, head_dim)), queries.new_empty((*shape, 2)))
    tile = attention_tile(block, launch.card)
    tile_heads = min(next_power_of_2(group), tile.heads)
    head_programs = key_heads * cdiv(group, tile_heads)
    lanes = max(2 * launch.card.processors // head_programs, len(queries) // JOB_ROWS.value, 1)
    launch(
        _attend,
        (head_programs, lanes),
        batch.job_count,
        batch.lists,
        batch.lines[Batch.POSITION],
        batch.lines[LENGTH],
        queries,
        rotary,
        cache,
        *(norm or (None, 0.0)),
        *partials,
        queries.stride(0),
        cache.stride(0),
        batch.bucket.parts,
        window,
        causal=causal,
        scale=math.log2(math.e) / math.sqrt(head_dim),
        heads=heads,
        group=group,
        rotated=rotary.shape[1],
        head_dim=head_dim,
        block=block,
        tile_heads=tile_heads,
        tile_keys=tile.keys,
        num_stages=tile.stages,
    )
    return partials


@triton.jit
def _merge(
    peak: tl.tensor,
    total: tl.tensor,
    values: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_values: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    highest = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - highest), tl.exp2(next_peak - highest)
    merged = values * old[:, None] + next_values * new[:, None]
    return highest, total * old + next_total * new, merged


@triton.jit
def _no_keys(count: tl.constexpr, block: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    peak = tl.full((count,), NO_PEAK, tl.float32)
    return peak, tl.zeros((count,), tl.float32), tl.zeros((count, block), tl.float32)


@triton.jit
def _find_slots(
    keys: tl.tensor,
    wanted: tl.tensor,
    lists: tl.tensor,
    table: tl.tensor,
    straight: tl.tensor,
    path: tl.tensor,
) -> tl.tensor:
    on_path = keys >= straight
    entries = tl.where(on_path, path - straight + keys, table + (keys >> PAGE_BITS))
    entry = tl.load(lists + entries, wanted, 0).to(tl.int32)
    return tl.where(on_path, entry, entry * PAGE_SIZE + (keys & PAGE_SIZE - 1))


@triton.jit(do_not_specialize=["parts"])
def _attend(
    job_count: tl.tensor,
    lists: tl.tensor,
    positions: tl.tensor,
    lengths: tl.tensor,
    queries: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    out_values: tl.tensor,
    out_weights: tl.tensor,
    queries_stride: tl.tensor,
    page_stride: tl.tensor,
    parts: tl.tensor,
    window: tl.tensor,
    causal: tl.constexpr,
    scale: tl.constexpr,
    heads: tl.constexpr,
    group: tl.constexpr,
    rotated: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_keys: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    # A tile has a line for each of a job's rows and each of some heads that share their keys.
    height: tl.constexpr = JOB_ROWS * tile_heads
    group_programs: tl.constexpr = (group + tile_heads - 1) // tile_heads
    lines, dims = tl.arange(0, height), tl.arange(0, block)[None, :]
    key_head = tl.program_id(0) // group_programs
    member = tl.program_id(0) % group_programs * tile_heads + lines % tile_heads
    head = key_head * group + member
    for index in range(tl.program_id(1), tl.load(job_count).to(tl.int32), tl.num_programs(1)):
        job = lists + index * JOB_FIELDS
        row = tl.load(job) + lines // tile_heads
        is_live = (lines // tile_heads < tl.load(job + 1)) & (member < group)
        begin, end = tl.load(job + 2).to(tl.int32), tl.load(job + 3).to(tl.int32)
        part, straight = tl.load(job + 4), tl.load(job + 5).to(tl.int32)
        kind = job + (6 if window is None else 8)
        table, path = tl.load(kind).to(tl.int32), tl.load(kind + 1).to(tl.int32)
        # Each line sees the keys from `lowest` up to `limit`.
        position = tl.load(positions + row, is_live, 0).to(tl.int32)
        limit = tl.minimum(tl.load(lengths + row, is_live, 0).to(tl.int32), end)
        if causal:
            limit = tl.minimum(limit, position + 1)
        if window is not None:
            lowest, limit = position - window + 1, tl.minimum(limit, position + window)
            # Pages behind the window may have been given away, and must not be read.
            begin = tl.maximum(begin, tl.min(tl.where(is_live, lowest, LAST_POSITION)))
        if overlap:  # the first split's keys and values can be on their way meanwhile
            early = tl.minimum(begin + tl.arange(0, SPLIT_KEYS), end - 1)
            early_slots = _find_slots(early, early >= begin, lists, table, straight, path)
            early_keys = cache + key_offset(early_slots, key_head, page_stride, head_dim)
            for line in tl.static_range(0, head_dim, LINE_BYTES // 2):
                prefetch(early_keys + line)
                prefetch(early_keys + PAGE_SIZE * head_dim + line)
        await_inputs(overlap)
        starts = (queries + row * queries_stride + head * head_dim)[:, None]
        angles = (rotary + row * rotated)[:, None]
        query = load_rotated(
            starts, angles, is_live[:, None], norm_weight, eps, rotated, head_dim, block
        )
        query = query.to(cache.dtype.element_ty)

        merged_peak, merged_total, merged_values = _no_keys(height, block)
        for split in range(begin // SPLIT_KEYS * SPLIT_KEYS, end, SPLIT_KEYS):
            peak, total, values = _no_keys(height, block)
            for first in range(split, tl.minimum(split + SPLIT_KEYS, end), tile_keys):
                keys = first + tl.arange(0, tile_keys)
                stored = (keys >= begin) & (keys < end)
                slots = _find_slots(keys, stored, lists, table, straight, path)
                places = cache + key_offset(slots, key_head, page_stride, head_dim)[:, None] + dims
                wanted = stored[:, None] & (dims < head_dim)
                scores = tl.dot(query, tl.load(places, wanted, 0).T) * scale
                seen = keys[None, :] < limit[:, None]
                if window is not None:
                    seen &= keys[None, :] >= lowest[:, None]
                scores = tl.where(seen, scores, -float("inf"))
                highest = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - highest[:, None]), tl.exp2(peak - highest)
                peak, total = highest, total * decay + tl.sum(weights, 1)
                cached = tl.load(places + PAGE_SIZE * head_dim, wanted, 0)
                values = tl.dot(weights.to(cached.dtype), cached, values * decay[:, None])
            merged_peak, merged_total, merged_values = _merge(
                merged_peak, merged_total, merged_values, peak, total, values
            )

        result = (row * parts + part) * heads + head
        tl.store(out_weights + 2 * result, merged_peak, is_live)
        tl.store(out_weights + 2 * result + 1, merged_total, is_live)
        inside = is_live[:, None] & (dims < head_dim)
        tl.store(out_values + result[:, None] * head_dim + dims, merged_values, inside)
    await_inputs(overlap)


def merge_parts(launch: Launcher, batch: DeviceBatch, partials: Partials, out: Tensor) -> None:
    rows, parts, heads, head_dim = partials.values.shape
    grid = rows, cdiv(heads, MERGED_HEADS.value)
    sizes = parts, heads, head_dim, next_power_of_2(head_dim)
    launch(_merge_parts, grid, batch.row_count, batch.lines[PARTS], *partials, out, *sizes)


@triton.jit(do_not_specialize=["parts"])
def _merge_parts(
    live: tl.tensor,
    counts: tl.tensor,
    part_values: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    heads: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    count = tl.load(counts + tl.program_id(0)).to(tl.int32)
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    head = tl.program_id(1) * MERGED_HEADS + tl.arange(0, MERGED_HEADS)
    dims = tl.arange(0, block)[None, :]
    inside = (head < heads)[:, None] & (dims < head_dim)
    peak, total, values = _no_keys(MERGED_HEADS, block)
    for first in range(0, count, PARTS_AT_ONCE):
        for step in tl.static_range(PARTS_AT_ONCE):
            result = (row * parts + first + step) * heads + head
            exists = (head < heads) & (first + step < count)
            places = part_values + result[:, None] * head_dim + dims
            peak, total, values = _merge(
                peak,
                total,
                values,
                tl.load(part_weights + 2 * result, exists, NO_PEAK),
                tl.load(part_weights + 2 * result + 1, exists, 0),
                tl.load(places, inside & exists[:, None], 0),
            )
    tl.store(out + (row * heads + head[:, None]) * head_dim + dims, values / total[:, None], inside)
