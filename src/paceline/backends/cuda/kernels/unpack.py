"""Turns a tile's words of codes, as `matrices` lays them out, into float32 [outputs, inputs].

It takes only shifts, masks and products, so it needs no card that knows FP8 or FP4. Triton keeps
it all in the matrix instruction's own registers only if nothing but loads and constants feed it,
so there is no `arange` here.
"""

import triton
import triton.language as tl

from paceline.backends.cuda import matrices

RUN_WORDS = tl.constexpr(matrices.RUN_WORDS)
NVFP4_SHRINK = tl.constexpr(matrices.NVFP4_SHRINK)
# Integers unpack to weights this many times too small, so that their factors fit in float32.
SHRINK = tl.constexpr(2.0**40)
# The differences between float32's exponent bias and those of E4M3 and E2M1, as factors.
E4M3_GAIN, E2M1_GAIN = tl.constexpr(2.0**120), tl.constexpr(2.0**126)
SIGN = tl.constexpr(-(2**31))


@triton.jit
def _in_order(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """From the first and the second weight of each pair, [outputs, inputs / 32, RUN_WORDS]."""
    height: tl.constexpr = low.shape[0]
    blocks: tl.constexpr = low.shape[1]
    weights = tl.join(low, high).reshape(height, blocks, 4, 4, 2).permute(0, 1, 3, 2, 4)
    return weights.reshape(height, blocks * 2 * RUN_WORDS)


@triton.jit
def unpack_integers(words: tl.tensor, scales: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """Weights / SHRINK, from q8_0 or q4_0 codes and their blocks' scales."""
    height: tl.constexpr = scales.shape[0]
    blocks: tl.constexpr = scales.shape[1]
    runs = words.reshape(height, words.shape[1] // RUN_WORDS, RUN_WORDS)
    halves = tl.join(runs, runs >> 16).permute(0, 1, 3, 2)
    # Converting an integer is slow, but its bits, read as a float, are the integer * 2 ** -149.
    # So each code is only masked where it lies, and its factor makes up for that place.
    scales = scales.to(tl.float32)
    factors = scales * (2.0**149 / SHRINK)
    if bits == 4:
        pairs = tl.join(halves & 0xFF, halves & 0xFF00).permute(0, 1, 2, 4, 3)
        low, high = pairs & 0x0F0F, pairs & 0xF0F0
        even, odd = factors.reshape(height, blocks // 2, 2).split()
        factors = tl.join(even, odd * 2.0**-8).reshape(height, blocks)
    else:
        low, high = halves & 0xFF, halves & 0xFF00
    low = low.reshape(height, blocks, RUN_WORDS).to(tl.float32, bitcast=True)
    high = high.reshape(height, blocks, RUN_WORDS).to(tl.float32, bitcast=True)
    zeros = scales[:, :, None] * (-(1 << bits - 1) / SHRINK)
    low = tl.fma(low, factors[:, :, None], zeros)
    high = tl.fma(high, factors[:, :, None] * 2.0**-bits, zeros)
    return _in_order(low, high)


@triton.jit
def _widen(leading: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """The E4M3 or E2M1 number in the top bits of each int32, divided by its gain.

    The shift ends its exponent where float32's ends, so subnormal numbers stay subnormal.
    """
    widened = leading >> 4 & (SIGN | 0x7F << 20) if bits == 8 else leading >> 6 & (SIGN | 7 << 22)
    return widened.to(tl.float32, bitcast=True)


@triton.jit
def unpack_floats(words: tl.tensor, scales: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    """FP8's weights, with or without `scales`; or NVFP4's, over NVFP4_SHRINK."""
    height: tl.constexpr = words.shape[0]
    inputs: tl.constexpr = words.shape[1] * 32 // bits
    runs = words.reshape(height, words.shape[1] // RUN_WORDS, RUN_WORDS)
    pairs = tl.join(runs << 16, runs).permute(0, 1, 3, 2)  # each in turn at the top of its word
    if bits == 4:
        pairs = tl.join(pairs << 8, pairs).permute(0, 1, 2, 4, 3)
    pairs = pairs.reshape(height, inputs // (2 * RUN_WORDS), RUN_WORDS)
    codes = _in_order(_widen(pairs << bits, bits), _widen(pairs, bits))
    if scales is None:
        weights = codes * E4M3_GAIN
    else:
        if bits == 4:
            factors = _widen(scales.to(tl.int32) << 24, 8) * E4M3_GAIN * (E2M1_GAIN / NVFP4_SHRINK)
        else:
            factors = scales * E4M3_GAIN
        blocks = codes.reshape(height, scales.shape[1], inputs // scales.shape[1])
        weights = (blocks * factors[:, :, None]).reshape(height, inputs)
    return weights
