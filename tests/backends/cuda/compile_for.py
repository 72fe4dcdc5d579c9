"""Compiles every kernel for the card named on the command line, with no GPU and no interpreter.

Prints, as JSON, the name and the shared memory of each kernel compiled.
"""

import json
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from paceline.backends.cuda import probe
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.device_batch import Bucket
from paceline.backends.cuda.matrices import pack
from paceline.backends.rounds import LatticeDraft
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
kernels = probe.Probe(backend, lambda weight, packing: pack(weight, packing, card))
few, many = Bucket.holding(1, 1), Bucket.holding(2048, 1)
for graph, bucket in (kernels.target, few), (kernels.target, many), (kernels.draft, few):
    program = backend.compile(graph, cuda.LIMITS)
    program.runner.compile_kernels(partial(program.work, bucket))

head = torch.empty(1, 248_320)  # as wide as any published vocabulary
draft = LatticeDraft(lambda ops: (torch.zeros(15, 16).long(), torch.zeros(15, 256)), head.long())
whole = backend.compile_round(lambda ops: ops.output_rows(ops.embed(head)), draft, cuda.LIMITS)
whole.runner.compile_kernels(partial(whole.work, few, few))
print(json.dumps(compiled))
