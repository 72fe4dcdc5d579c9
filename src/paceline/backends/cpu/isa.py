"""The instruction sets that kernels are generated for."""

from dataclasses import dataclass
from typing import Literal

from llvmlite import binding


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit values in a vector
    tile_rows: int  # rows whose sums, two vectors each, fit in registers
    # Which integer multiply-add there is. "generic" leaves the choice to LLVM.
    dot: Literal["vnni", "pmadd", "sdot", "generic"]
    native_floats: bool  # fused multiply-add and FP16 conversion
    features: tuple[str, ...]

    @property
    def panel(self) -> int:
        """Outputs that one matmul tile computes."""
        return 2 * self.lanes

    @property
    def wide_byte_sums(self) -> bool:
        """Whether products of bytes are summed in 32 bits, so that 8-bit codes cannot saturate."""
        return self.dot in ("vnni", "sdot")


_AVX2_FEATURES = ("avx2", "fma", "f16c")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512vl", "avx512vnni")

AVX512 = Isa("avx512", 16, 12, "vnni", True, _AVX512_FEATURES)
AVX2 = Isa("avx2", 8, 5, "pmadd", True, _AVX2_FEATURES)
NEON = Isa("neon", 4, 8, "sdot", True, ("neon", "dotprod"))
PORTABLE = Isa("portable", 4, 4, "generic", False, ())
ALL = (AVX512, AVX2, NEON, PORTABLE)  # fastest first


def host_isas() -> list[Isa]:
    """The instruction sets that this processor runs, fastest first."""
    present = binding.get_host_cpu_features()
    return [isa for isa in ALL if all(present.get(feature) for feature in isa.features)]
