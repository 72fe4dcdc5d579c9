"""Chooses tokens as `sampling/` does, and gives a tree's nodes their guesses.

A row's choice comes from a list of its best tokens, its total weight, and the token that would win
with no filter. Where those do not settle it, the host samples the row.
"""

import math
from collections.abc import Sequence

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor, int64
from triton import cdiv, next_power_of_2

from paceline.backends import rounds
from paceline.backends.batch import Batch
from paceline.backends.cuda.device_batch import DeviceBatch
from paceline.backends.cuda.kernels.candidates import (
    LOWEST_RANK,
    MAGNITUDE,
    from_ranks,
    take_best,
    to_ranks,
)
from paceline.backends.cuda.kernels.launch import Launcher, await_row

UNDECIDED = tl.constexpr(rounds.UNDECIDED)
LISTED = tl.constexpr(64)  # a row's best tokens, at most
ALL_TOKENS = tl.constexpr(2**30)  # a top-k that keeps them all
CHUNK, WARPS = 4096, 8  # they set the order in which a row's weights are added
INFINITY = tl.constexpr(math.inf)
# Each output row has a line of float64s, which hold the 32-bit keys exactly.
FIELDS = tl.constexpr(9)
TEMPERATURE, FLOOR, TOP_K, TOP_P, KEYS, _, LATTICE_ROW, RANK, COUPLED = map(tl.constexpr, range(9))


def encode_rules(
    rules: Sequence[rounds.Rule], guessing: rounds.Guessing | None, array: NDArray[np.float64]
) -> int:
    """Returns how much of the array they take."""
    lines = array[: len(rules) * FIELDS.value].reshape(len(rules), FIELDS.value)
    for line, rule in zip(lines, rules, strict=True):
        floor = math.log(rule.min_p) if rule.min_p else -math.inf
        top_k = rule.top_k if 0 < rule.top_k < ALL_TOKENS.value else ALL_TOKENS.value
        line[:] = rule.temperature, floor, top_k, rule.top_p, *rule.keys, -1, 0, 0
    if guessing:
        count = len(guessing.ranks)
        lines[:count, LATTICE_ROW.value] = guessing.lattice_rows
        lines[:count, RANK.value] = guessing.ranks
        lines[:count, COUPLED.value] = guessing.coupled
    return lines.size


@triton.jit
def _load_rule(line: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    temperature, floor = tl.load(line + TEMPERATURE), tl.load(line + FLOOR)
    top_k, top_p = tl.load(line + TOP_K), tl.load(line + TOP_P)
    return (
        temperature.to(tl.float32),
        floor.to(tl.float32),
        top_k.to(tl.int32),
        top_p.to(tl.float32),
    )


@triton.jit
def _list_length(line: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """How many of a row's best tokens its rule needs, and whether it has any filter."""
    temperature, floor, top_k, top_p = _load_rule(line)
    filters = (temperature > 0) & ((floor > -INFINITY) | (top_k < ALL_TOKENS) | (top_p < 1))
    return tl.where(filters, tl.minimum(top_k, LISTED), 1), filters


@triton.jit
def _gumbel(tokens: tl.tensor, line: tl.tensor) -> tl.tensor:
    """`Noise.gumbel`, in float32."""
    bits = tokens.to(tl.uint32)
    bits = (bits ^ tl.load(line + KEYS).to(tl.int64).to(tl.uint32)) * 0x9E3779B1
    bits ^= bits >> 15
    bits = (bits ^ tl.load(line + KEYS + 1).to(tl.int64).to(tl.uint32)) * 0x85EBCA6B
    bits ^= bits >> 15
    bits *= 0xC2B2AE35
    bits ^= bits >> 16
    uniform = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # The luckiest draws lie too near 1 for float32, so their logarithm is a series in the rest.
    rest = ((bits ^ 0xFFFFFFFF).to(tl.float32) + 0.5) * 2.0**-32
    series = rest * (1 + rest * (1 / 2 + rest * (1 / 3 + rest * (1 / 4))))
    return -tl.log(tl.where(rest < 1 / 64, series, -tl.log(uniform)))


@triton.jit
def _winner(scores: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, MAGNITUDE))


@triton.jit
def _sum_ahead(scores: tl.tensor, amounts: tl.tensor) -> tl.tensor:
    """For each score, the amounts of those that are greater, or equal and earlier."""
    places = tl.arange(0, scores.shape[0])
    ties = (scores[None, :] == scores[:, None]) & (places[None, :] < places[:, None])
    return tl.sum(tl.where((scores[None, :] > scores[:, None]) | ties, amounts[None, :], 0), 1)


@triton.jit
def _standings(scores: tl.tensor) -> tl.tensor:
    return _sum_ahead(scores, tl.full(scores.shape, 1, tl.int32))


@triton.jit
def _min_p_and_top_k(tempered: tl.tensor, floor: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """A filter turns the scores that it drops into minus infinity."""
    return tl.where((tempered >= floor) & (_standings(tempered) < top_k), tempered, -INFINITY)


@triton.jit
def _top_p(tempered: tl.tensor, top_p: tl.tensor, total: tl.tensor) -> tl.tensor:
    ahead = _sum_ahead(tempered, tl.exp(tempered))
    cut = tl.where(top_p < 1, top_p * total, INFINITY)
    return tl.where((ahead < cut) | (ahead == 0), tempered, -INFINITY)


def choose(launch: Launcher, live: Tensor, rules: Tensor, logits: Tensor, results: Tensor) -> None:
    """results[i, 0] = the token after row i."""
    rows, width = logits.shape
    chunk = min(CHUNK, next_power_of_2(width))
    chunks = cdiv(width, chunk)
    ranks = logits.new_empty((rows, chunks, LISTED.value), dtype=int64)
    surveys = logits.new_empty((rows, chunks, 4))
    sizes = logits.stride(0), width, chunk
    launch(_survey, (rows, chunks), live, rules, logits, ranks, surveys, *sizes, num_warps=WARPS)
    tensors = rules, ranks, surveys, results
    launch(_choose, (rows,), live, *tensors, chunks, next_power_of_2(chunks), num_warps=WARPS)


@triton.jit
def _survey(
    live: tl.tensor,
    rules: tl.tensor,
    logits: tl.tensor,
    lists: tl.tensor,
    surveys: tl.tensor,
    stride: tl.tensor,
    width: tl.tensor,
    chunk: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    line, own = rules + row * FIELDS, row * tl.num_programs(1) + tl.program_id(1)
    tokens = tl.program_id(1) * chunk + tl.arange(0, chunk)
    values = tl.load(logits + row * stride + tokens, tokens < width, -INFINITY)
    ranks = to_ranks(values, tokens, width)
    for place in range(_list_length(line)[0]):
        best, ranks = take_best(ranks)
        tl.store(lists + own * LISTED + place, best)
    temperature = tl.load(line + TEMPERATURE).to(tl.float32)
    if temperature > 0:
        peak = tl.maximum(tl.max(values), -1e30)  # finite, even if the whole chunk is barred
        tempered = (values - peak) / temperature
        score, token = _winner(tempered + _gumbel(tokens, line), tokens)
        tl.store(surveys + own * 4, peak)
        tl.store(surveys + own * 4 + 1, tl.sum(tl.exp(tempered)))
        tl.store(surveys + own * 4 + 2, score)
        tl.store(surveys + own * 4 + 3, token.to(tl.float32, bitcast=True))


@triton.jit
def _choose(
    live: tl.tensor,
    rules: tl.tensor,
    lists: tl.tensor,
    surveys: tl.tensor,
    results: tl.tensor,
    chunks: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    line = rules + row * FIELDS
    temperature, floor, top_k, top_p = _load_rule(line)
    length, filters = _list_length(line)
    index, places = tl.arange(0, block * LISTED), tl.arange(0, LISTED)
    wanted = (index < chunks * LISTED) & (index % LISTED < length)
    ranks = tl.load(lists + row * (chunks * LISTED) + index, wanted, LOWEST_RANK)
    top, token = from_ranks(tl.max(ranks))
    if temperature > 0:
        exists = tl.arange(0, block) < chunks
        survey = surveys + (row * chunks + tl.arange(0, block)) * 4
        shifts = (tl.load(survey, exists, -INFINITY) - top) / temperature
        whole = tl.sum(tl.load(survey + 1, exists, 0) * tl.exp(shifts))
        winners = tl.load(survey + 3, exists, 0).to(tl.int32, bitcast=True)
        token = _winner(tl.load(survey + 2, exists, 0) + shifts, winners)[1]
        if filters:
            listed = tl.full((LISTED,), LOWEST_RANK, tl.int64)
            for place in range(length):
                best, ranks = take_best(ranks)
                listed = tl.where(places == place, best, listed)
            values, tokens = from_ranks(listed)
            tempered = tl.where(listed == LOWEST_RANK, -INFINITY, (values - top) / temperature)
            tempered = _min_p_and_top_k(tempered, floor, top_k)
            # Whether the list holds all that the filters keep: first those two, then top-p.
            holds_all = (top_k <= LISTED) | (tl.min(tempered) == -INFINITY)
            weight = tl.sum(tl.exp(tempered))
            total = tl.where(holds_all, weight, whole)
            knows_cut = holds_all | (top_p >= 1) | ((floor == -INFINITY) & (top_k == ALL_TOKENS))
            holds_all |= (top_p < 1) & (weight >= top_p * total)
            kept = _winner(_top_p(tempered, top_p, total) + _gumbel(tokens, line), tokens)[1]
            # A token that beats all others wins among any that are kept with it.
            token = tl.where(knows_cut & (holds_all | (kept == token)), kept, UNDECIDED)
    tl.store(results + 2 * row, tl.where(tl.abs(top) < INFINITY, token, UNDECIDED))


def guess(
    launch: Launcher,
    batch: DeviceBatch,
    rules: Tensor,
    lattice: Sequence[Tensor],
    head_tokens: Tensor | None,
    results: Tensor,
) -> None:
    """Writes each node's token into the batch, and into results[i, 1]."""
    candidates, scores = lattice
    k = candidates.shape[1]
    fields = (batch.lines[field] for field in (Batch.OFFSET, Batch.MASK, Batch.TOKEN))
    tensors = rules, candidates, scores, head_tokens, results
    sizes = candidates.stride(0), scores.stride(0), k, next_power_of_2(k)
    grid, linked = (len(results),), scores.shape[1] > k
    launch(_guess, grid, batch.output_count, *fields, *tensors, *sizes, linked, num_warps=1)


@triton.jit
def _guess(
    live: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    batch_tokens: tl.tensor,
    rules: tl.tensor,
    candidates: tl.tensor,
    lattice_scores: tl.tensor,
    head_tokens: tl.tensor,
    results: tl.tensor,
    candidates_stride: tl.tensor,
    scores_stride: tl.tensor,
    k: tl.constexpr,
    block: tl.constexpr,
    linked: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    level = tl.load(rules + row * FIELDS + LATTICE_ROW).to(tl.int64)
    if level < 0:
        return
    # Each node goes down its own path from the root, so that no program waits for another.
    offset, mask = tl.load(offsets + row).to(tl.int32), tl.load(masks + row)
    root, places = rules + (row - offset) * FIELDS, tl.arange(0, block)
    inside = places < k
    parent, column, token, faults = 0, 0, 0, 0
    for node in range(1, offset + 1):
        if (mask >> node & 1) == 1:
            tokens = tl.load(candidates + level * candidates_stride + places, inside, 0)
            if head_tokens is not None:
                tokens = tl.load(head_tokens + tokens)
            after = lattice_scores + level * scores_stride + (column * k if linked else 0)
            scores = tl.load(after + places, inside, -INFINITY)
            faults += tl.sum(tl.where(inside & ~(tl.abs(scores) < INFINITY), 1, 0))
            line = root + parent * FIELDS
            temperature, floor, top_k, top_p = _load_rule(line)
            if (temperature > 0) & (tl.load(line + COUPLED) > 0):
                scores = _min_p_and_top_k((scores - tl.max(scores)) / temperature, floor, top_k)
                scores = _top_p(scores, top_p, tl.sum(tl.exp(scores))) + _gumbel(tokens, line)
            rank = tl.load(root + node * FIELDS + RANK).to(tl.int32)
            # Whatever the scores are, this is one of the candidates.
            column = tl.max(tl.where(inside & (_standings(scores) == rank), places, 0))
            token = tl.sum(tl.where(places == column, tokens, 0)).to(tl.int32)
            parent = node
            level += 1
    tl.store(batch_tokens + row, token)
    tl.store(results + 2 * row + 1, tl.where(faults > 0, UNDECIDED, token))
