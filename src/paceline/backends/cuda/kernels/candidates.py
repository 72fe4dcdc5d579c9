"""Finding a row's likeliest tokens, and scoring a draft's candidates."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from paceline.backends.cuda.kernels.launch import Launcher, await_row

# Top-k compares ranks: int64s that hold a value's bits, made to sort as integers, above its
# column, inverted. No two are equal, and the first of equal values is the greater.
LOWEST_RANK = tl.constexpr(-(2**63))
MAGNITUDE = tl.constexpr(2**31 - 1)
MIN_CHUNK = 1024


def top_k(
    launch: Launcher, live: Tensor, x: Tensor, k: int, ids: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Finds the best of each chunk of a row, and then the best of those."""
    rows, width = x.shape
    chunk = min(next_power_of_2(max(math.isqrt(width * k), MIN_CHUNK)), next_power_of_2(width))
    chunks = cdiv(width, chunk)
    ranks = x.new_empty((rows, chunks * k), dtype=torch.int64)
    launch(_rank_chunks, (rows, chunks), live, x, ranks, x.stride(0), width, k, chunk)
    values, columns = x.new_empty((rows, k)), ranks.new_empty((rows, k))
    sizes = 0 if ids is None else ids.stride(0), k, chunks * k, next_power_of_2(chunks * k)
    launch(_pick_best, (rows,), live, ranks, ids, values, columns, *sizes, next_power_of_2(k))
    return values, columns


@triton.jit
def _flip_negatives(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an int32 of the same order, either way."""
    return bits ^ (bits >> 31 & MAGNITUDE)


@triton.jit
def to_ranks(values: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))  # -0 equals 0
    bits = tl.where(values != values, MAGNITUDE, bits)  # noqa: PLR0124, RUF100 (NaN comes first)
    ranks = _flip_negatives(bits).to(tl.int64) << 32 | (MAGNITUDE - columns)
    return tl.where(columns < width, ranks, LOWEST_RANK)


@triton.jit
def from_ranks(ranks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The values, and their int32 columns."""
    bits = _flip_negatives((ranks >> 32).to(tl.int32))
    return bits.to(tl.float32, bitcast=True), (~ranks & MAGNITUDE).to(tl.int32)


@triton.jit
def take_best(ranks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(ranks)
    return best, tl.where(ranks == best, LOWEST_RANK, ranks)


@triton.jit
def _rank_chunks(
    live: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    k: tl.constexpr,
    chunk: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns = tl.program_id(1) * chunk + tl.arange(0, chunk)
    ranks = to_ranks(tl.load(x + row * x_stride + columns, columns < width, 0), columns, width)
    out += (row * tl.num_programs(1) + tl.program_id(1)) * k
    for place in range(k):
        best, ranks = take_best(ranks)
        tl.store(out + place, best)


@triton.jit
def _pick_best(
    live: tl.tensor,
    survivors: tl.tensor,
    ids: tl.tensor,
    values: tl.tensor,
    columns: tl.tensor,
    ids_stride: tl.tensor,
    k: tl.constexpr,
    count: tl.constexpr,
    block: tl.constexpr,
    k_block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    index, places = tl.arange(0, block), tl.arange(0, k_block)
    ranks = tl.load(survivors + row * count + index, index < count, LOWEST_RANK)
    chosen = tl.zeros((k_block,), tl.int64)
    for place in range(k):
        best, ranks = take_best(ranks)
        chosen = tl.where(places == place, best, chosen)
    best_values, found = from_ranks(chosen)
    if ids is not None:
        found = tl.load(ids + row * ids_stride + found, places < k, 0)
    tl.store(values + row * k + places, best_values, places < k)
    tl.store(columns + row * k + places, found, places < k)


def dot_rows(launch: Launcher, live: Tensor, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
    out, width = x.new_empty(ids.shape), x.shape[1]
    sizes = x.stride(0), ids.stride(0), width, next_power_of_2(width)
    launch(_dot_rows, tuple(ids.shape), live, x, table, ids, out, *sizes)
    return out


@triton.jit
def _dot_rows(
    live: tl.tensor,
    x: tl.tensor,
    table: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    ids_stride: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns = tl.arange(0, block)
    token = tl.load(ids + row * ids_stride + tl.program_id(1))
    values = tl.load(x + row * x_stride + columns, columns < width, 0)
    weights = tl.load(table + token * width + columns, columns < width, 0).to(tl.float32)
    tl.store(out + row * tl.num_programs(1) + tl.program_id(1), tl.sum(values * weights))


def predecessors(
    launch: Launcher,
    live: Tensor,
    outputs: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    candidates: Tensor,
) -> Tensor:
    rows, k = candidates.shape
    out = candidates.new_empty((rows, k))
    sizes = candidates.stride(0), k, next_power_of_2(k)
    launch(_predecessors, (rows,), live, outputs, offsets, tokens, candidates, out, *sizes)
    return out


@triton.jit
def _predecessors(
    live: tl.tensor,
    outputs: tl.tensor,
    offsets: tl.tensor,
    tokens: tl.tensor,
    candidates: tl.tensor,
    out: tl.tensor,
    candidates_stride: tl.tensor,
    k: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    places = tl.arange(0, block)
    before = tl.load(outputs + row) - 1
    follows_mask = tl.load(offsets + before) > 0
    earlier = candidates + (row - 1) * candidates_stride + places
    found = tl.load(earlier, (places < k) & follows_mask, tl.load(tokens + before))
    tl.store(out + row * k + places, found, places < k)


def edge_scores(
    launch: Launcher,
    live: Tensor,
    unary: Tensor,
    gate: Tensor,
    sources: Tensor,
    source_table: Tensor,
    candidates: Tensor,
    candidate_table: Tensor,
) -> Tensor:
    (rows, k), rank = candidates.shape, gate.shape[1]
    out = unary.new_empty((rows, sources.shape[1] * k))
    tensors = unary, gate, sources, source_table, candidates, candidate_table, out
    strides = unary.stride(0), gate.stride(0), sources.stride(0), candidates.stride(0)
    sizes = k, next_power_of_2(k), rank, next_power_of_2(rank)
    launch(_edge_scores, tuple(sources.shape), live, *tensors, *strides, *sizes)
    return out


@triton.jit
def _edge_scores(
    live: tl.tensor,
    unary: tl.tensor,
    gate: tl.tensor,
    sources: tl.tensor,
    source_table: tl.tensor,
    candidates: tl.tensor,
    candidate_table: tl.tensor,
    out: tl.tensor,
    unary_stride: tl.tensor,
    gate_stride: tl.tensor,
    sources_stride: tl.tensor,
    candidates_stride: tl.tensor,
    k: tl.constexpr,
    k_block: tl.constexpr,
    rank: tl.constexpr,
    rank_block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    places, columns = tl.arange(0, k_block), tl.arange(0, rank_block)
    inside = columns < rank
    source = tl.load(sources + row * sources_stride + tl.program_id(1))
    gated = tl.load(source_table + source * rank + columns, inside, 0).to(tl.float32)
    gated *= tl.load(gate + row * gate_stride + columns, inside, 0)
    tokens = tl.load(candidates + row * candidates_stride + places, places < k, 0)
    codes = tl.load(candidate_table + tokens[:, None] * rank + columns[None, :], inside[None, :], 0)
    scores = tl.sum(codes.to(tl.float32) * gated[None, :], 1)
    scores += tl.load(unary + row * unary_stride + places, places < k, 0)
    tl.store(out + (row * tl.num_programs(1) + tl.program_id(1)) * k + places, scores, places < k)
