"""x @ weight.T, for every weight format and any number of rows.

Each result is one running sum over the inputs in order, or a fixed number of them added in order,
so the shape of a tile does not change a bit of it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.backends.cuda import matrices
from paceline.backends.cuda.kernels.launch import LINE_BYTES, Launcher, await_inputs, prefetch
from paceline.backends.cuda.kernels.rows import silu_times
from paceline.backends.cuda.kernels.unpack import RUN_WORDS, SHRINK, unpack_floats, unpack_integers
from paceline.backends.cuda.tiles import choose_tile, split_count

# With more tiles than this the card is busy anyway, and each program adds up its own splits.
MAX_SHARED_TILES = 256


class Product(NamedTuple):
    """The terms of x @ matrix.T + bias + residual."""

    x: Tensor  # [rows, inputs], in the matrix's operand type
    row_scales: Tensor | None  # [rows], what `x` was divided by
    matrix: matrices.DeviceMatrix
    bias: Tensor | None
    residual: Tensor | None


def multiply(
    launch: Launcher,
    live: Tensor,
    product: Product,
    arrivals: Tensor,
    out: Tensor,
    gated: bool = False,
) -> None:
    """If `gated`, `out` gets SwiGLU of the result's two halves.

    `arrivals` is MAX_SHARED_TILES int32 zeros, and is left so.
    """
    x, row_scales, matrix, bias, residual = product
    outputs, inputs = matrix.shape
    tile, splits = choose_tile(matrix, len(x), launch.card), split_count(matrix)
    grid = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs, tile.outputs)
    partials = None
    if splits > 1 and grid[0] * grid[1] <= MAX_SHARED_TILES:
        partials = x.new_empty((*grid, splits, tile.rows, tile.outputs), dtype=torch.float32)
    launch(
        _multiply,
        (*grid, 1 if partials is None else splits),
        live,
        x,
        row_scales,
        matrix.values,
        matrix.block_scales,
        matrix.output_scales,
        bias,
        residual,
        partials,
        arrivals,
        out,
        x.stride(0),
        matrix.values.stride(0),
        0 if residual is None else residual.stride(0),
        outputs,
        out.shape[1],
        inputs=inputs,
        splits=splits,
        code_bits=matrix.code_bits,
        float_codes=matrix.float_codes,
        block=matrix.block,
        gated=gated,
        overflows=matrix.overflows,
        tile_rows=tile.rows,
        tile_outputs=tile.outputs,
        tile_inputs=tile.inputs,
        weight_first=tile.weight_first,
        prefetch_bytes=tile.prefetch if launch.card.overlaps_launches else 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


@triton.jit
def _load_columns(
    starts: tl.tensor, first: tl.tensor, stop: tl.tensor, count: tl.constexpr, ragged: tl.constexpr
) -> tl.tensor:
    """[len(starts), count]: the columns from `first` of each row, and zeros from `stop`."""
    columns = (first + tl.arange(0, count))[None, :]
    if ragged:
        values = tl.load(starts[:, None] + columns, columns < stop, 0)
    else:
        values = tl.load(starts[:, None] + columns)
    return values


@triton.jit
def _sum_split(
    x_rows: tl.tensor,
    is_live: tl.tensor,
    weight_rows: tl.tensor,
    scale_rows: tl.tensor,
    split: tl.tensor,
    length: tl.constexpr,
    code_bits: tl.constexpr,
    float_codes: tl.constexpr,
    block: tl.constexpr,
    tile_inputs: tl.constexpr,
    weight_first: tl.constexpr,
) -> tl.tensor:
    """[rows, outputs]: the products summed over one split, of `length` inputs."""
    ragged: tl.constexpr = length % tile_inputs != 0
    stop = (split + 1) * length
    total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
    if weight_first:
        total = tl.zeros((weight_rows.shape[0], x_rows.shape[0]), tl.float32)
    for step in range(tl.cdiv(length, tile_inputs)):
        first = split * length + step * tile_inputs
        columns = (first + tl.arange(0, tile_inputs))[None, :]
        wanted = is_live[:, None] & (columns < stop) if ragged else is_live[:, None]
        x = tl.load(x_rows[:, None] + columns, wanted, 0)
        if code_bits:
            fields: tl.constexpr = 32 // code_bits
            tile_words: tl.constexpr = tile_inputs // fields
            first_word = split * (length // fields) + step * tile_words
            last_word = tl.cdiv(stop, fields * RUN_WORDS) * RUN_WORDS
            words = _load_columns(weight_rows, first_word, last_word, tile_words, ragged)
            if block:
                count: tl.constexpr = tile_inputs // block
                first_block = split * (length // block) + step * count
                scales = _load_columns(scale_rows, first_block, tl.cdiv(stop, block), count, ragged)
            if float_codes:
                weights = unpack_floats(words, scales if block else None, code_bits).to(x.dtype)
            else:
                weights = unpack_integers(words, scales, code_bits)
                weights = (weights if x.dtype == tl.bfloat16 else weights * SHRINK).to(x.dtype)
        else:
            weights = _load_columns(weight_rows, first, stop, tile_inputs, ragged)
        if weight_first:
            total = tl.dot(weights, x.T, total, input_precision="ieee")
        else:
            total = tl.dot(x, weights.T, total, input_precision="ieee")
    if weight_first:
        total = total.T
    if code_bits and not float_codes and x_rows.dtype.element_ty == tl.bfloat16:
        total *= SHRINK  # BF16 has the range to put this off until now
    return total


@triton.jit
def _share_splits(
    own: tl.tensor, partials: tl.tensor, arrivals: tl.tensor, splits: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Publishes one split's sums. The last program of a tile to arrive gets them all, added."""
    tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    size: tl.constexpr = own.shape[0] * own.shape[1]
    within = tl.arange(0, own.shape[0])[:, None] * own.shape[1] + tl.arange(0, own.shape[1])
    places = partials + tile * splits * size + within
    tl.store(places + tl.program_id(2) * size, own)
    tl.debug_barrier()  # one thread announces the arrival, for all of them
    is_last = tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1
    tl.store(arrivals + tile, 0, is_last)
    total = tl.zeros(own.shape, tl.float32)
    for split in tl.static_range(splits):
        total += tl.load(places + split * size, is_last, 0, cache_modifier=".cg")
    return total, is_last


@triton.jit
def _add_after(total: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """With `+`, Triton starts the sum from the addend wherever one tile holds all the inputs."""
    return tl.fma(total, 1.0, addend)


@triton.jit
def _adjust(
    total: tl.tensor,
    rows: tl.tensor,
    is_live: tl.tensor,
    columns: tl.tensor,
    row_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    if output_scales is not None:
        total *= tl.load(output_scales + columns)[None, :]
    if row_scales is not None:
        total *= tl.load(row_scales + rows, is_live, 0)[:, None]
    if bias is not None:
        total = _add_after(total, tl.load(bias + columns)[None, :])
    return total


@triton.jit
def _multiply(
    live: tl.tensor,
    x: tl.tensor,
    row_scales: tl.tensor,
    weight: tl.tensor,
    block_scales: tl.tensor,
    output_scales: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    residual_stride: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    inputs: tl.constexpr,
    splits: tl.constexpr,
    code_bits: tl.constexpr,
    float_codes: tl.constexpr,
    block: tl.constexpr,
    gated: tl.constexpr,
    overflows: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_outputs: tl.constexpr,
    tile_inputs: tl.constexpr,
    weight_first: tl.constexpr,
    prefetch_bytes: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    length: tl.constexpr = inputs // splits
    split = tl.program_id(2)
    columns = tl.program_id(1) * tile_outputs + tl.arange(0, tile_outputs)
    # A gated tile takes its weight rows from the two halves in turn.
    sources = columns // 2 + columns % 2 * width if gated else columns
    sources = tl.minimum(sources, outputs - 1).to(tl.int64)
    weight_rows = weight + sources * weight_stride
    scale_rows = block_scales + sources * ((inputs + block - 1) // block) if block else weight_rows
    if prefetch_bytes:
        split_bytes: tl.constexpr = length * code_bits // 8 if code_bits else length * 2
        lines = tl.minimum(tl.arange(0, prefetch_bytes // LINE_BYTES) * LINE_BYTES, split_bytes - 1)
        prefetch(weight_rows.to(tl.int64)[:, None] + split * split_bytes + lines[None, :])
    live_rows = tl.load(live)
    await_inputs(overlap)
    if tl.program_id(0) * tile_rows >= live_rows:
        return
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    is_live = rows < live_rows
    operands = x + rows * x_stride, is_live, weight_rows, scale_rows
    if partials is None and splits > 1:
        total = tl.zeros((tile_rows, tile_outputs), tl.float32)
        for each in range(splits):
            total += _sum_split(
                *operands, each, length, code_bits, float_codes, block, tile_inputs, weight_first
            )
    else:
        total = _sum_split(
            *operands, split, length, code_bits, float_codes, block, tile_inputs, weight_first
        )
    if partials is not None:
        total, is_last = _share_splits(total, partials, arrivals, splits)
        is_live &= is_last

    total = _adjust(total, rows, is_live, sources, row_scales, output_scales, bias)
    if gated:
        gate, up = total.reshape(tile_rows, tile_outputs // 2, 2).split()
        total = silu_times(gate, up)
        columns = tl.program_id(1) * (tile_outputs // 2) + tl.arange(0, tile_outputs // 2)
    wanted = is_live[:, None] & (columns < width)[None, :]
    if residual is not None:
        places = residual + rows[:, None] * residual_stride + columns[None, :]
        total = _add_after(total, tl.load(places, wanted, 0))
    if overflows:
        total = total.to(tl.float16)
    tl.store(out + rows[:, None] * width + columns[None, :], total, wanted)
