"""The steps that differ between instruction sets, and the functions built on them."""

import math

from llvmlite import ir

from paceline.backends.cpu.kernels.emitter import F32, I16, I32, Emitter, Type, Value, vector

FP16_MAX = 65504.0
LOG2_E = math.log2(math.e)
# Highest power first: the polynomial with the least relative error from 2**x for |x| <= 1/2.
_EXP2_SERIES = (0.00132647274, 0.00967151297, 0.0555073375, 0.240222421, 0.693146978, 1.0)
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float's low bits
_ROUNDER_BITS = 0x4B400000
_FP16_TO_FP32_EXPONENT = 2.0**112


def fma(x: Value, y: "Value | float", addend: "Value | float") -> Value:
    if not x.emitter.isa.native_floats:
        return x * y + addend
    return x.emitter.call(f"llvm.fma.{x.suffix}", x.type, x, x.like(y), x.like(addend))


def pin(total: Value) -> Value:
    """Keeps LLVM from regrouping a tile's sums, which would spill them from their registers."""
    e = total.emitter
    if e.isa.dot == "generic":
        return total
    return e.assembly("", "=w,0" if e.isa.dot == "sdot" else "=v,0", total)


def round_to_int(x: Value) -> Value:
    """To the nearest int32, for magnitudes below 2**22."""
    return (x + _ROUNDER).view(x.of(I32)) - _ROUNDER_BITS


def exp2(x: Value, shift: int = 0) -> Value:
    """2**(x + shift) within 3e-7 of itself, and exactly at a whole x. Nonsense beyond 2**±126."""
    rounder = _ROUNDER + 127 + shift  # so that the low bits are a float's exponent field
    nearest = x + rounder
    rest = x - (nearest - rounder)
    series = x.like(_EXP2_SERIES[0])
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, rest, coefficient)
    return series * (nearest.view(x.of(I32)) << 23).view(x.type)


def exp(x: Value, factor: float = 1.0) -> Value:
    """Of `factor * x`, held to about ±87."""
    return exp2((x * (factor * LOG2_E)).at_least(-126.0).at_most(126.0))


def times_sigmoid(x: Value, gate: Value) -> Value:
    return x / (exp(gate, -1.0) + 1.0)


def from_bfloat16(bits: Value) -> Value:
    return (bits.convert("zext", I32) << 16).view(bits.of(F32))


def from_float16(bits: Value) -> Value:
    if bits.emitter.isa.native_floats:
        return bits.view(bits.of(ir.HalfType())).convert("fpext", F32)
    wide = bits.convert("zext", I32)
    moved = ((wide & 0x8000) << 16) | ((wide & 0x7FFF) << 13)
    finite = moved.view(bits.of(F32)) * _FP16_TO_FP32_EXPONENT
    return ((wide & 0x7FFF) < 0x7C00).select(finite, math.nan)


def to_float16(x: Value) -> Value:
    """The bits of the nearest FP16. Values beyond its range become its largest, not infinite."""
    x = x.at_least(-FP16_MAX).at_most(FP16_MAX)
    if x.emitter.isa.native_floats:
        return x.convert("fptrunc", ir.HalfType()).view(x.of(I16))
    wide = (x / _FP16_TO_FP32_EXPONENT).view(x.of(I32))
    magnitude = (wide & 0x7FFFFFFF).at_most(0x7E00 << 13)  # a NaN stays one
    rounded = (magnitude + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    return (rounded | ((wide >> 16) & 0x8000)).convert("trunc", I16)


def load_floats(e: Emitter, address: Value, index: Value, lanes: int, dtype: str) -> Value:
    """Values `index` onward of an array of "float32", "bfloat16" or "float16"."""
    if dtype == "float32":
        return e.load(address + index * 4, F32, lanes)
    widen = from_bfloat16 if dtype == "bfloat16" else from_float16
    return widen(e.load(address + index * 2, I16, lanes))


def _generic_dot(x: Value, y: Value, extension: str) -> Value:
    """In each 32-bit lane, the sum of the products of its parts."""
    products = x.convert(extension, I32) * y.convert("sext", I32)
    while products.lanes > x.emitter.isa.lanes:
        count = products.lanes
        products = products.pick(range(0, count, 2)) + products.pick(range(1, count, 2))
    return products


def _add(total: Value | None, term: Value) -> Value:
    return pin(term if total is None else total + term)


def dot_shorts(total: Value | None, x: Value, y: Value) -> Value:
    """Adds to each int32 lane the two products of its int16 parts."""
    e = x.emitter
    ints = vector(I32, e.isa.lanes)
    if e.isa.dot == "vnni":
        return e.assembly("vpdpwssd $3, $2, $0", "=v,0,v,v", total or e.constant(ints, 0), x, y)
    if e.isa.dot == "pmadd":
        return _add(total, e.call("llvm.x86.avx2.pmadd.wd", ints, x, y))
    return _add(total, _generic_dot(x, y, "sext"))


def dot_bytes(total: Value | None, codes: Value, x: Value) -> Value:
    """Adds to each int32 lane the four products of its bytes; with "pmadd", two to each int16.

    `x` is signed; `codes` are signed for "sdot", and unsigned elsewhere.
    """
    e = x.emitter
    if e.isa.dot == "pmadd":
        shorts = vector(I16, 2 * e.isa.lanes)
        return _add(total, e.call("llvm.x86.avx2.pmadd.ub.sw", shorts, codes, x))
    total = total or e.constant(vector(I32, e.isa.lanes), 0)
    if e.isa.dot == "vnni":
        return e.assembly("vpdpbusd $3, $2, $0", "=v,0,v,v", total, codes, x)
    if e.isa.dot == "sdot":
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, total, codes, x)
    return total + _generic_dot(codes, x, "zext")


def broadcast_word(address: Value, kind: Type) -> Value:
    """Four bytes from memory in every 32-bit lane, seen as a vector of that kind."""
    e = address.emitter
    return e.load(address, I32).splat(e.isa.lanes).view(kind)
