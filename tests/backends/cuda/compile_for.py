"""Compiles every kernel for the card named on the command line, with no GPU and no interpreter.

Prints, as JSON, the name and the shared memory of each kernel compiled.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.backends.cuda import self_check
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.device_batch import Bucket
from paceline.backends.cuda.kernels.cache import move_slots
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.matrices import pack
from support import cuda

card = getattr(cuda, sys.argv[1].upper())
target = GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
)
compiled = []
triton.knobs.compilation.listener = lambda *, metadata, **_: compiled.append(
    (metadata["name"], metadata["shared"])
)

backend = CudaBackend(torch.device("cpu"), card)
probe = self_check.Probe(backend, lambda weight, quantization: pack(weight, quantization, card))


def unfused_swiglu(ops):
    x = ops.embed(probe.table)
    return [ops.swiglu(x, x)]


for graph, rows in (probe.target, 1), (probe.target, 2048), (probe.draft, 1), (unfused_swiglu, 1):
    backend.compile(graph, cuda.LIMITS).compile_kernels(Bucket.holding(rows, 1))
moves = torch.zeros(1, 2, dtype=torch.int64)
move_slots(Launcher(card, compile_only=True), backend.new_cache(1, 1, 1, 128), moves)
print(json.dumps(compiled))
