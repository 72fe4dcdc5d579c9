"""The memory plan of Qwen3.8-27B in NVFP4 with its DFlash2 draft, on cards of several sizes.

    python benchmarks/gpu_memory.py [GIB ...]

It takes headers alone, and needs no GPU.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from gpu_models import PAIRS, RandomCheckpoint

from paceline.backends.cuda.backend import CudaBackend, usable_memory
from paceline.backends.cuda.card import Card
from paceline.checkpoint.source import Checkpoint
from paceline.errors import MemoryLimitError
from paceline.loading import loader
from paceline.loading.memory import MemoryPlan, Needs, plan_memory
from paceline.loading.options import Options

TAKEN = 900_000_000  # bytes, by the driver and CUDA's context
DEFAULTS = {
    **dict.fromkeys(["quantization", "max_model_len", "threads", "kv_cache_memory_bytes"]),
    "model": "Qwen3.8-27B",
    "draft": "draft",
    "device": "auto",
    "backend": "auto",
    "speculative_config": {},
    "tensor_parallel_size": 1,
    "max_num_seqs": 32,
}


def plan_on(gib: float, nvfp4: bool = True, **options: Any) -> MemoryPlan:
    total, pair = int(gib * 2**30), PAIRS["Qwen3.8-27B"]
    backend = CudaBackend(torch.device("cuda", 0), Card("Ada", (8, 9), 128, 99 << 10))
    with tempfile.TemporaryDirectory() as folder:
        checkpoints = {
            "Qwen3.8-27B": RandomCheckpoint(pair.target, Path(folder), backend.device, nvfp4),
            "draft": RandomCheckpoint(pair.draft, Path(folder), backend.device),
        }
        with (
            patch.object(Checkpoint, "open", lambda name, *_, **__: checkpoints[name]),
            patch.object(loader, "create_backend", lambda *_: backend),
            patch.object(backend, "available_memory", lambda: usable_memory(total - TAKEN, total)),
        ):
            opened = loader.Loader(Options.check(**DEFAULTS | options))
            return plan_memory(Needs(opened.parts(opened.choice)), opened.capacity(opened.choice))


if __name__ == "__main__":
    for size in map(float, sys.argv[1:] or (22.5, 24, 32, 48)):
        try:
            print(f"{size:g} GiB: {plan_on(size).summary}.")
        except MemoryLimitError as error:
            print(f"{size:g} GiB: {error}")
