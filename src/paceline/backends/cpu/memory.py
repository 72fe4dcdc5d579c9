"""Memory that kernels address directly."""

import mmap
import sys

import numpy as np

_HUGE_PAGE = 2 << 20
_REGION = 64 << 20


def aligned_bytes(size: int, huge: bool = True) -> np.ndarray:
    """Zeros that take up room only once touched; in huge pages if large, which stream faster."""
    slack = _HUGE_PAGE if huge and size >= _HUGE_PAGE else 0
    region = mmap.mmap(-1, max(size + slack, 1), access=mmap.ACCESS_COPY)
    whole = np.frombuffer(region, np.uint8)
    start = -whole.ctypes.data % _HUGE_PAGE if slack else 0
    if slack and sys.platform == "linux":
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return whole[start : start + size]


class Arena:
    """Hands out zeros from large regions, so that small matrices lie in huge pages too."""

    def __init__(self) -> None:
        self.rest = np.empty(0, np.uint8)

    def take(self, size: int) -> np.ndarray:
        if size > _REGION // 2:
            return aligned_bytes(size)
        if size > len(self.rest):
            self.rest = aligned_bytes(_REGION)
        piece, self.rest = self.rest[:size], self.rest[size + -size % 64 :]
        return piece
