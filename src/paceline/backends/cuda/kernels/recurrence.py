"""The recurrences of a gated delta net, over chunks and trees.

Every token goes through the same instructions, whatever kind of span it is in.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from paceline.backends import base
from paceline.backends.batch import Batch
from paceline.backends.cuda.device_batch import SPAN_ROWS, SPAN_START, DeviceBatch
from paceline.backends.cuda.kernels.launch import Launcher, await_inputs, await_row
from paceline.backends.cuda.kernels.rows import COLUMNS, column_grid, own_columns, silu_times

L2_EPS = tl.constexpr(base.L2_EPS)
TILE_VALUES = 16  # of one head, whose state one program keeps in registers
SOFTPLUS_LINEAR = tl.constexpr(20.0)  # above this, softplus(x) is x in float32


def _over_spans(batch: DeviceBatch) -> tuple[Tensor, ...]:
    lines = batch.lines[SPAN_START], batch.lines[SPAN_ROWS]
    return batch.span_count, *lines, batch.lines[Batch.MASK], batch.lines[Batch.STATE]


def _lanes(launch: Launcher, programs: int) -> int:
    """How many spans are taken at once: enough to fill the card."""
    return int(cdiv(4 * launch.card.processors, programs))


def causal_conv(
    launch: Launcher, batch: DeviceBatch, x: Tensor, kernel: Tensor, history: Tensor
) -> Tensor:
    """All rows read the history, and only then does it advance."""
    out, (width, taps) = x.new_empty(x.shape), kernel.shape
    fields = (batch.lines[field] for field in (Batch.OFFSET, Batch.MASK, Batch.STATE))
    sizes = x.stride(0), history.stride(0), width, taps
    tensors = x, kernel.contiguous(), history, out
    launch(_causal_conv, column_grid(out), batch.row_count, *fields, *tensors, *sizes)
    blocks = cdiv(width, COLUMNS.value)
    grid = _lanes(launch, blocks), blocks
    launch(_advance_history, grid, *_over_spans(batch), x, history, *sizes)
    return out


@triton.jit
def _parent(mask: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """The offset in its span of the token before. The history's tokens are -1, -2, and so on."""
    nodes = tl.arange(0, 64).to(tl.int64)
    ancestor = tl.max(tl.where(((mask >> nodes & 1) == 1) & (nodes < offset), nodes, -1))
    return tl.where((mask > 1) & (offset > 0), ancestor, offset - 1)


@triton.jit
def _load_input(
    first_row: tl.tensor,
    history_end: tl.tensor,
    offset: tl.tensor,
    inside: tl.tensor,
    x_stride: tl.tensor,
    width: tl.constexpr,
) -> tl.tensor:
    recent = tl.load(first_row + offset * x_stride, inside & (offset >= 0), 0)
    older = tl.load(history_end + offset * width, inside & (offset < 0), 0)
    return tl.where(offset >= 0, recent, older)


@triton.jit
def _causal_conv(
    live: tl.tensor,
    offsets: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    kernel: tl.tensor,
    history: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    slot_stride: tl.tensor,
    width: tl.constexpr,
    taps: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = own_columns(width)
    offset, mask = tl.load(offsets + row), tl.load(masks + row)
    first_row = x + (row - offset) * x_stride + columns
    history_end = history + tl.load(slots + row) * slot_stride + (taps - 1) * width + columns
    total = tl.zeros((COLUMNS,), tl.float32)
    for lag in tl.static_range(taps):
        weights = tl.load(kernel + columns * taps + (taps - 1 - lag), inside, 0)
        total += weights * _load_input(first_row, history_end, offset, inside, x_stride, width)
        offset = _parent(mask, offset)
    tl.store(out + row * width + columns, silu_times(total, 1.0), inside)


@triton.jit
def _advance_history(
    span_count: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    history: tl.tensor,
    x_stride: tl.tensor,
    slot_stride: tl.tensor,
    width: tl.constexpr,
    taps: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    columns, inside = own_columns(width)
    for span in range(tl.program_id(0), tl.load(span_count).to(tl.int32), tl.num_programs(0)):
        first = tl.load(starts + span)
        certain = tl.where(tl.load(masks + first) == 0, tl.load(counts + span), 1)
        first_row = x + first * x_stride + columns
        history_end = history + tl.load(slots + first) * slot_stride + (taps - 1) * width + columns
        for place in tl.static_range(1 - taps, 0):  # oldest first, so each is read in time
            kept = _load_input(first_row, history_end, certain + place, inside, x_stride, width)
            tl.debug_barrier()
            tl.store(history_end + place * width, kept, inside)


def delta_rule(
    launch: Launcher,
    batch: DeviceBatch,
    x: Tensor,
    gates: Tensor,
    rule: base.DeltaRule,
    memory: Tensor,
) -> Tensor:
    """A head's state is stored [value_dim, key_dim], so that each sum stays within a warp."""
    _, heads, key_dim, value_dim = memory.shape
    out, tiles = x.new_empty((len(x), heads * value_dim)), cdiv(value_dim, TILE_VALUES)
    grid = _lanes(launch, heads * tiles), heads, tiles
    tensors = x, gates, rule.decay_logs, rule.decay_biases, memory, out
    strides = x.stride(0), gates.stride(0), memory.stride(0)
    sizes = heads, rule.key_heads, key_dim, next_power_of_2(key_dim), value_dim, TILE_VALUES
    launch(_delta_rule, grid, *_over_spans(batch), *tensors, *strides, *sizes, key_dim**-0.5)
    return out


@triton.jit
def _load_unit(places: tl.tensor, inside: tl.tensor) -> tl.tensor:
    vector = tl.load(places, inside, 0)
    return vector * tl.rsqrt(tl.sum(vector * vector, 1, keep_dims=True) + L2_EPS)


@triton.jit
def _delta_rule(
    span_count: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    masks: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    decay_logs: tl.tensor,
    decay_biases: tl.tensor,
    memory: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    gates_stride: tl.tensor,
    slot_stride: tl.tensor,
    heads: tl.constexpr,
    key_heads: tl.constexpr,
    key_dim: tl.constexpr,
    key_block: tl.constexpr,
    value_dim: tl.constexpr,
    tile_values: tl.constexpr,
    scale: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    values = (tl.program_id(2) * tile_values + tl.arange(0, tile_values))[:, None]
    dims = tl.arange(0, key_block)[None, :]
    is_value, is_dim = values < value_dim, dims < key_dim
    # Each line of the tile loads the query and the key for itself, so no warp waits for another.
    inside = is_value & is_dim
    queries = head // (heads // key_heads) * key_dim + dims + values * 0
    own_values = head * value_dim + values
    rate, bias = -tl.exp(tl.load(decay_logs + head)), tl.load(decay_biases + head)
    await_inputs(overlap)
    for span in range(tl.program_id(0), tl.load(span_count).to(tl.int32), tl.num_programs(0)):
        first = tl.load(starts + span)
        places = memory + tl.load(slots + first) * slot_stride + own_values * key_dim + dims
        certain = tl.load(places, inside, 0)
        state = certain
        for offset in range(tl.load(counts + span).to(tl.int32)):
            mask = tl.load(masks + first + offset)
            # A node that does not follow the row before goes down its path again, from the root.
            branches = (mask > 1) & ((mask >> (offset + 63) % 64 & 1) == 0)
            state = tl.where(branches, certain, state)
            for node in range(tl.where(branches, 1, offset), offset + 1):
                if (mask <= 1) | ((mask >> node % 64 & 1) == 1):
                    row = first + node
                    inputs, own_gates = x + row * x_stride, gates + row * gates_stride + head
                    query = _load_unit(inputs + queries, inside)
                    key = _load_unit(inputs + key_heads * key_dim + queries, inside)
                    value = tl.load(inputs + 2 * key_heads * key_dim + own_values, is_value, 0)
                    a, b = tl.load(own_gates) + bias, tl.load(own_gates + heads)
                    state *= tl.exp(rate * tl.where(a > SOFTPLUS_LINEAR, a, tl.log(1 + tl.exp(a))))
                    recalled = tl.sum(state * key, 1, keep_dims=True)
                    state += key * ((value - recalled) / (1 + tl.exp(-b)))
                    result = tl.sum(state * query, 1, keep_dims=True) * scale
                    results = out + row * (heads * value_dim) + own_values
                    tl.store(results, result, is_value & (node == offset))
            certain = tl.where(mask <= 1, state, certain)
        tl.store(places, certain, inside)
