"""The instruction sets that kernels are generated for."""

import platform
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from llvmlite import binding

from paceline.backends.batch import PAGE_SIZE


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # 32-bit values in a vector
    tile_rows: int  # rows of a matmul whose sums, two vectors each, fit in registers
    sums: int  # vectors of sums that fit when little else is needed, as in attention
    # Which integer multiply-add there is. "generic" leaves the choice to LLVM.
    dot: Literal["vnni", "pmadd", "sdot", "generic"]
    native_floats: bool  # fused multiply-add and FP16 conversion
    features: tuple[str, ...]

    @property
    def panel(self) -> int:
        """Outputs that one matmul tile computes."""
        return 2 * self.lanes

    @property
    def query_rows(self) -> int:
        """Queries that one attention tile computes."""
        return min(self.sums * self.lanes // PAGE_SIZE, 12)


_AVX2_FEATURES = ("avx2", "fma", "f16c")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512bw", "avx512vl", "avx512vnni")

AVX512 = Isa("avx512", 16, 12, 24, "vnni", True, _AVX512_FEATURES)
AVX2 = Isa("avx2", 8, 5, 12, "pmadd", True, _AVX2_FEATURES)
NEON = Isa("neon", 4, 8, 20, "sdot", True, ("neon", "dotprod"))
PORTABLE = Isa("portable", 4, 4, 12, "generic", False, ())
ALL = (AVX512, AVX2, NEON, PORTABLE)  # fastest first


def host_features() -> dict[str, bool]:
    features = dict(binding.get_host_cpu_features())
    if platform.machine() == "aarch64":  # LLVM does not ask Linux about this one
        features["dotprod"] = "asimddp" in Path("/proc/cpuinfo").read_text().split()
    elif platform.machine() == "arm64":  # every Apple processor has both
        features |= {"neon": True, "dotprod": True}
    return features


def host_isas() -> list[Isa]:
    """The instruction sets that this processor runs, fastest first."""
    present = host_features()
    return [isa for isa in ALL if all(present.get(feature) for feature in isa.features)]
