"""Writing and moving cached keys and values. A layer is [pages, heads, 2, PAGE_SIZE, head_dim]."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from paceline.backends import batch
from paceline.backends.base import Norm
from paceline.backends.cuda.kernels.launch import Launcher, await_inputs, await_row

PAGE_SIZE = tl.constexpr(batch.PAGE_SIZE)
PAGE_BITS = tl.constexpr(batch.PAGE_SIZE.bit_length() - 1)  # a signed division takes longer


@triton.jit
def key_offset(
    slot: tl.tensor, head: tl.tensor, page_stride: tl.tensor, head_dim: tl.constexpr
) -> tl.tensor:
    """Where a key starts in its layer. Its value is PAGE_SIZE * head_dim further on."""
    within = (head * 2 * PAGE_SIZE + (slot & PAGE_SIZE - 1)) * head_dim
    return (slot >> PAGE_BITS).to(tl.int64) * page_stride + within


@triton.jit
def load_rotated(
    heads: tl.tensor,
    angles: tl.tensor,
    wanted: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    rotated: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """[n, block]: the heads that start at `heads` [n, 1], normalized and then rotated."""
    half: tl.constexpr = rotated // 2
    dims = tl.arange(0, block)[None, :]
    # Each of the first `rotated` dimensions is paired with the one half as many away.
    partners, inside = (dims + half) % rotated, dims < head_dim
    wanted &= inside
    own, other = tl.load(heads + dims, wanted, 0), tl.load(heads + partners, wanted, 0)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / head_dim + eps)
        own *= scale * tl.load(norm_weight + dims, inside, 0)
        other *= scale * tl.load(norm_weight + partners, inside, 0)
    cos = tl.load(angles + dims % half, wanted, 0)
    sin = tl.load(angles + half + dims % half, wanted, 0)
    return tl.where(dims < rotated, own * cos + tl.where(dims < half, -other, other) * sin, own)


def write_cache(
    launch: Launcher,
    live: Tensor,
    slots: Tensor,
    keys: Tensor,
    values: Tensor,
    norm: Norm | None,
    rotary: Tensor,
    cache: Tensor,
) -> None:
    heads, head_dim = cache.shape[1], cache.shape[-1]
    tensors = slots, keys, values, rotary, cache, *(norm or (None, 0.0))
    strides = keys.stride(0), values.stride(0), cache.stride(0)
    sizes = heads, next_power_of_2(heads), rotary.shape[1], head_dim, next_power_of_2(head_dim)
    launch(_write_cache, (len(keys),), live, *tensors, *strides, *sizes)


@triton.jit
def _write_cache(
    live: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rotary: tl.tensor,
    cache: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    keys_stride: tl.tensor,
    values_stride: tl.tensor,
    page_stride: tl.tensor,
    heads: tl.constexpr,
    heads_block: tl.constexpr,
    rotated: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    slot = tl.load(slots + tl.program_id(0))
    row, is_padding = await_row(live, overlap)
    if is_padding:
        return
    head, dims = tl.arange(0, heads_block)[:, None], tl.arange(0, block)[None, :]
    inside = (head < heads) & (dims < head_dim)
    value = tl.load(values + row * values_stride + head * head_dim + dims, inside, 0)
    starts, angles = keys + row * keys_stride + head * head_dim, rotary + row * rotated + head * 0
    key = load_rotated(starts, angles, head < heads, norm_weight, eps, rotated, head_dim, block)
    places = cache + key_offset(slot, head, page_stride, head_dim) + dims
    tl.store(places, key, inside)
    tl.store(places + PAGE_SIZE * head_dim, value, inside)


def move_slots(launch: Launcher, cache: Tensor, moves: Tensor) -> None:
    """`cache` has all its layers, and `moves` is [count, 2]: a source slot, then a target."""
    _, layers, heads, _, _, head_dim = cache.shape
    sizes = len(moves), cache.stride(0), head_dim, next_power_of_2(head_dim)
    launch(_move_slots, (layers * heads,), cache, moves, *sizes, num_warps=1)


@triton.jit(do_not_specialize=["count"])
def _move_slots(
    cache: tl.tensor,
    moves: tl.tensor,
    count: tl.tensor,
    page_stride: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    overlap: tl.constexpr,
) -> None:
    await_inputs(overlap)
    head, dims = tl.program_id(0), tl.arange(0, block)[None, :]
    both = cache + tl.arange(0, 2)[:, None] * PAGE_SIZE * head_dim + dims
    for move in range(count):  # in order, since a source may be a later move's target
        source = key_offset(tl.load(moves + 2 * move), head, page_stride, head_dim)
        target = key_offset(tl.load(moves + 2 * move + 1), head, page_stride, head_dim)
        tl.store(both + target, tl.load(both + source, dims < head_dim), dims < head_dim)
