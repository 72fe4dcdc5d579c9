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


def _column_grid(out: Tensor) -> tuple[int, int]:
    return len(out), cdiv(out.shape[1], COLUMNS.value)


def _whole_row(width: int) -> dict[str, int]:
    """Options for a program that holds a whole row. They set the order of its reductions."""
    block = next_power_of_2(width)
    return {"width": width, "block": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _own_columns(width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    return columns, columns < width


def copy_rows(
    launch: Launcher,
    live: Tensor,
    x: Tensor,
    out: Tensor,
    index: Tensor | None = None,
    scale: float = 1.0,
) -> None:
    """out[i] = x[index[i]] * scale."""
    sizes = x.stride(0), out.stride(0), out.shape[1]
    launch(_copy_rows, _column_grid(out), live, x, index, out, *sizes, float(scale))


@triton.jit
def _copy_rows(
    live: tl.tensor,
    x: tl.tensor,
    index: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = _own_columns(width)
    source = row if index is None else tl.load(index + row)
    values = tl.load(x + source * x_stride + columns, inside, 0).to(tl.float32)
    tl.store(out + row * out_stride + columns, values * scale, inside)


def rms_norm(launch: Launcher, live: Tensor, x: Tensor, norm: Norm, out: Tensor) -> None:
    options = _whole_row(x.shape[1])
    launch(_rms_norm, (len(x),), live, x, norm.weight, out, x.stride(0), norm.eps, **options)


@triton.jit
def _rms_norm(
    live: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    columns = tl.arange(0, block)
    inside = columns < width
    weights = tl.load(weight + columns, inside, 0)
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    values = tl.load(x + row * x_stride + columns, inside, 0)
    scale = tl.rsqrt(tl.sum(values * values) / width + eps)
    tl.store(out + row * width + columns, values * scale * weights, inside)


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


def swiglu(launch: Launcher, live: Tensor, gate: Tensor, up: Tensor, out: Tensor) -> None:
    sizes = gate.stride(0), up.stride(0), out.shape[1]
    launch(_swiglu, _column_grid(out), live, gate, up, out, *sizes)


@triton.jit
def _swiglu(
    live: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    width: tl.tensor,
    overlap: tl.constexpr,
) -> None:
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    columns, inside = _own_columns(width)
    gates = tl.load(gate + row * gate_stride + columns, inside, 0)
    ups = tl.load(up + row * up_stride + columns, inside, 0)
    tl.store(out + row * width + columns, silu_times(gates, ups), inside)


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
    launch(_dynamic_conv, _column_grid(out), live, *tensors, *strides, width, lags, groups)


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
    columns, inside = _own_columns(width)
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
    launch(_soft_cap, _column_grid(out), live, x, out, *sizes, multiplier / cap, float(cap))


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
    columns, inside = _own_columns(width)
    values = tl.load(x + row * x_stride + columns, inside, 0) * slope
    tanh = 1 - 2 / (tl.exp(2 * values) + 1)
    tl.store(out + row * width + columns, cap * tanh, inside)
