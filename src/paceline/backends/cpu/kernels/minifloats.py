"""Unpacks the 4- and 8-bit floats, E2M1 and E4M3. Every finite value comes out exactly."""

import torch
from torch import Tensor

from paceline.backends.cpu.kernels.arithmetic import from_float16
from paceline.backends.cpu.kernels.emitter import F32, I8, I32, Value, vector
from paceline.checkpoint.formats import E2M1

E2M1_UNIT = 0.5  # every value is a whole number of these
E4M3_UNIT = 256.0  # FP16's exponent bias is larger by 8

_FP16_FIELDS = -0x4080  # the sign, and bits 13 to 7
_BYTE_LOOKUPS = {
    "vnni": "llvm.x86.avx512.pshuf.b.512",
    "pmadd": "llvm.x86.avx2.pshuf.b",
    "sdot": "llvm.aarch64.neon.tbl1.v16i8",
}


def from_e2m1(codes: Value, offset: int) -> Value:
    """Bytes of 0 to 15 as their values in `E2M1_UNIT`s, plus `offset`."""
    e = codes.emitter
    if e.isa.dot in _BYTE_LOOKUPS:
        table = [int(value / E2M1_UNIT) + offset for value in E2M1] * (codes.lanes // len(E2M1))
        return e.call(_BYTE_LOOKUPS[e.isa.dot], codes.type, e.constant(codes.type, table), codes)
    rank = codes & 7  # sizes rise in steps of 1 to rank 4, then of 2, and of 4 after rank 6
    size = rank + (rank - 4).at_least(0) + (rank - 6).at_least(0) * 2
    return (codes > 7).select(size * -1, size) + offset


def pair_e4m3(codes: Tensor) -> Tensor:
    """uint8 [rows, 2n] as the int16 [rows, n] that `split_e4m3` reads.

    The second code of a pair lies where an FP16 has the same fields; the first fills the gaps.
    """
    both = codes.view(torch.int16)
    return (both >> 1).bitwise_and_(_FP16_FIELDS) | both & 0x7F | (both & 0x80) << 7


def split_e4m3(pairs: Value) -> list[Value]:
    """The FP16 bits of each pair's first and second value, in `E4M3_UNIT`s.

    FP16's subnormals, unlike float32's, cost nothing to convert. The NaN codes come out finite,
    so packing has to mark them.
    """
    e, second = pairs.emitter, pairs & _FP16_FIELDS
    rest = (pairs ^ second).view(vector(I8, 2 * pairs.lanes))
    ceiling = e.constant(rest.type, [0x7F, 1] * pairs.lanes)  # moves the sign from bit 14 to 8
    first = (rest > ceiling).select(ceiling, rest).view(pairs.type) << 7
    return [first, second]


def widen_e4m3(bits: Value) -> Value:
    """Float32 from some of `split_e4m3`'s result, with no subnormal float32 on the way."""
    if bits.emitter.isa.native_floats:
        return from_float16(bits)
    wide = bits.convert("zext", I32)
    size = wide & 0x7FFF
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).view(wide.type)
    normal = (size << 13) + (112 << 23)
    return ((size < 0x400).select(subnormal, normal) | (wide & 0x8000) << 16).view(bits.of(F32))
