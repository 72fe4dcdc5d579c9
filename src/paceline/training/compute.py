"""How PyTorch computes for the trainer: in which type, and on how many threads."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


def arithmetic(precision: str, device: torch.device) -> torch.dtype:
    """The type of matrix products. Emulated BF16 is several times slower than float32."""
    if precision != "auto":
        native = precision == "bf16"
    elif device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        features = torch.cpu.get_capabilities()
        native = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """PyTorch's idle threads spin, so it gets only one while the engine's threads have work."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
