"""Kernels that make each row of their result from a row or two of their inputs.

A result is rounded to the type of `out`, so a matmul's operand needs no pass of its own.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from paceline.backends.base import Norm
from paceline.backends.cuda import matrices
from paceline.backends.cuda.kernels.launch import Launcher, await_row

COLUMNS = tl.constexpr(1024)  # for one program, where a row needs no reduction
FP16_EXPONENT = tl.constexpr(matrices.FP16_EXPONENT)


def column_grid(out: Tensor) -> tuple[int, int]:
    return len(out), cdiv(out.shape[1], COLUMNS.value)


def _whole_row(width: int) -> dict[str, int]:
    """Options for a program that holds a whole row. They set the order of its reductions."""
    block = next_power_of_2(width)
    return {"width": width, "block": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def own_columns(width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return columns, columns < width


def copy_rows(
    launch: Launcher,
    live: Tensor,
    x: Tensor,
    out: Tensor,
    index: Tensor | None = None,
    scale: float = 1.0,
    run: int = 0,
    masks: Tensor | None = None,
) -> None:
    """out[i] = x[index[i]] * scale.

    With `run`, only every other run of that many columns. With `masks`, only uncertain rows.
    """
    sizes = x.stride(0), out.stride(0), out.shape[1]
    grid = len(out if masks is None else masks), column_grid(out)[1]
    launch(_copy_rows, grid, live, x, index, masks, out, *sizes, float(scale), run)


@triton.jit
def _copy_rows(
    live: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    masks: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    run: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = own_columns(width)
    if masks is not None:
        inside &= tl.load(masks + row) > 1
    source = row if index is None else tl.load(index + row)
    taken = columns + columns // run * run if run else columns
    values = tl.load(x + source * x_stride + taken, inside, 0).to(tl.float32)
    tl.store(out + row * out_stride + columns, values * scale, inside)


def rms_norm(
    launch: Launcher, live: Tensor, x: Tensor, norm: Norm, residual: Tensor | None, out: Tensor
) -> None:
    width, strides = len(norm.weight), (x.stride(0), 0 if residual is None else residual.stride(0))
    grid, tensors = (len(x), x.shape[1] // width), (x, norm.weight, residual, out)
    launch(_rms_norm, grid, live, *tensors, *strides, norm.eps, **_whole_row(width))


@triton.jit
def _rms_norm(
    live: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    inside = tl.arange(0, block) < width
    weights = tl.load(weight + tl.arange(0, block), inside, 0)
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns = tl.program_id(1) * width + tl.arange(0, block)
    values = tl.load(x + row * x_stride + columns, inside, 0)
    values = values * tl.rsqrt(tl.sum(values * values) / width + eps) * weights
    if residual is not None:
        values += tl.load(residual + row * residual_stride + columns, inside, 0)
    tl.store(out + row * tl.num_programs(1) * width + columns, values, inside)


def scale_into_fp16(launch: Launcher, live: Tensor, x: Tensor, out: Tensor, scales: Tensor) -> None:
    """out[i] = x[i] / scales[i], for the power of two that best uses FP16's range."""
    launch(_scale_into_fp16, (len(x),), live, x, out, scales, x.stride(0), **_whole_row(x.shape[1]))


@triton.jit
def _scale_into_fp16(
    live: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns = tl.arange(0, block)
    values = tl.load(x + row * x_stride + columns, columns < width, 0)
    # Float32 keeps its exponent from bit 23 up, with a bias of 127.
    largest = tl.max(tl.abs(values)).to(tl.int32, bitcast=True) >> 23
    exponent = tl.maximum(largest + 1 - FP16_EXPONENT, 1)
    inverse = (2 * 127 - exponent << 23).to(tl.float32, bitcast=True)
    tl.store(scales + row, (exponent << 23).to(tl.float32, bitcast=True))
    tl.store(out + row * width + columns, values * inverse, columns < width)


@triton.jit
def silu_times(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate)) * up


def apply_gate(
    launch: Launcher, live: Tensor, gate: Tensor, up: Tensor, silu: bool, out: Tensor
) -> None:
    """`up` times the SiLU of `gate`, or else its sigmoid."""
    sizes = gate.stride(0), up.stride(0), out.shape[1]
    launch(_apply_gate, column_grid(out), live, gate, up, out, *sizes, silu)


@triton.jit
def _apply_gate(
    live: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    silu: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = own_columns(width)
    gates = tl.load(gate + row * gate_stride + columns, inside, 0)
    ups = tl.load(up + row * up_stride + columns, inside, 0)
    gated = silu_times(gates, ups) if silu else ups / (1 + tl.exp(-gates))
    tl.store(out + row * width + columns, gated, inside)


def rotary(
    launch: Launcher, live: Tensor, positions: Tensor, frequencies: Tensor, out: Tensor
) -> None:
    launch(_rotary, (len(out),), live, positions, frequencies, out, **_whole_row(len(frequencies)))


@triton.jit
def _rotary(
    live: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    out: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    pairs = tl.arange(0, block)
    inside = pairs < width
    angles = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pairs, inside, 0)
    tl.store(out + 2 * row * width + pairs, tl.cos(angles), inside)
    tl.store(out + (2 * row + 1) * width + pairs, tl.sin(angles), inside)


def dynamic_conv(
    launch: Launcher,
    live: Tensor,
    offsets: Tensor,
    x: Tensor,
    base: Tensor,
    dynamic: Tensor,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    lags, width = base.shape
    tensors = offsets, x, base, dynamic, residual, out
    strides = x.stride(0), dynamic.stride(0), 0 if residual is None else residual.stride(0)
    groups = dynamic.shape[1] // lags
    launch(_dynamic_conv, column_grid(out), live, *tensors, *strides, width, lags, groups)


@triton.jit
def _dynamic_conv(
    live: tl.tensor,
    offsets: tl.tensor,
    x: tl.tensor,
    base: tl.tensor,
    dynamic: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    dynamic_stride: tl.tensor,
    residual_stride: tl.tensor,
    width: tl.constexpr,
    lags: tl.constexpr,
    groups: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    offset = tl.load(offsets + tl.program_id(0))
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = own_columns(width)
    own_groups = dynamic + row * dynamic_stride + columns // (width // groups)
    total = tl.zeros((COLUMNS,), tl.float32)
    for lag in tl.static_range(lags):
        wanted = inside & (offset >= lag)
        kernel = tl.load(base + lag * width + columns, wanted, 0)
        kernel += tl.load(own_groups + lag * groups, wanted, 0)
        total += kernel * tl.load(x + (row - lag) * x_stride + columns, wanted, 0)
    if residual is not None:
        total += tl.load(residual + row * residual_stride + columns, inside, 0)
    tl.store(out + row * width + columns, total, inside)


def soft_cap(
    launch: Launcher, live: Tensor, x: Tensor, multiplier: float, cap: float, out: Tensor
) -> None:
    sizes = x.stride(0), x.shape[1]
    launch(_soft_cap, column_grid(out), live, x, out, *sizes, multiplier / cap, float(cap))


@triton.jit
def _soft_cap(
    live: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    cap: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = own_columns(width)
    values = tl.load(x + row * x_stride + columns, inside, 0) * slope
    tanh = 1 - 2 / (tl.exp(2 * values) + 1)
    tl.store(out + row * width + columns, cap * tanh, inside)
