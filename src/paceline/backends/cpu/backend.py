"""The CPU back end. A graph is recorded once, and each step replays it in one compiled call."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline import machine
from paceline.backends.base import Graph, Limits, Program
from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cpu.compiler import Compiler
from paceline.backends.cpu.disk_cache import DiskCache
from paceline.backends.cpu.isa import Isa, host_isas
from paceline.backends.cpu.layouts import Layout
from paceline.backends.cpu.memory import Arena, aligned_bytes
from paceline.backends.cpu.packing import PackedMatrix, load_packed
from paceline.backends.cpu.program import CpuProgram
from paceline.backends.cpu.recorder import Recorder
from paceline.backends.cpu.script import Script
from paceline.backends.cpu.team import Argument, Call, Stage, Tape, Team
from paceline.checkpoint.matrix import MatrixSource

_CACHE_WAY = 1 << 16  # bytes


class CpuBackend:
    name = "cpu"
    device = torch.device("cpu")
    step_rows = 192
    cache_dtype = torch.float16

    def __init__(self, threads: int, isa: Isa | None = None) -> None:
        self.isa = isa or host_isas()[0]
        self.disk_cache = DiskCache(machine.cache_folder())
        self.arena = Arena()
        self.compiler = Compiler(self.isa, self.disk_cache)
        self.team = Team(threads, self.compiler)
        self.slot_mover = self.compiler.driver("move_slots")

    def available_memory(self) -> int:
        return machine.available_memory()

    def matrix_bytes(self, source: MatrixSource) -> int:
        return Layout.choose(self.isa, source).matrix_bytes(*source.shape)

    def load_matrix(self, source: MatrixSource) -> PackedMatrix:
        layout = Layout.choose(self.isa, source)
        return load_packed(source, layout, self.disk_cache, self.arena, self.team.threads)

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        shape = (pages, layers, heads, 2, PAGE_SIZE, head_dim)
        size = math.prod(shape[1:]) * self.cache_dtype.itemsize
        # Else a head's keys in every page would compete for the same few sets of the L2 cache.
        stride = size if size % _CACHE_WAY else size + 4096
        memory = torch.from_numpy(aligned_bytes(pages * stride)).view(pages, stride)
        return memory[:, :size].view(self.cache_dtype).view(shape)

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        pairs = [slot for pair in zip(sources, targets, strict=True) for slot in pair]
        words = np.array([cache.shape[1] * cache.shape[2], len(sources), *pairs], np.int64)
        heads = words.ctypes.data
        arguments = [
            Argument(cache.data_ptr(), cache.stride(2) * cache.itemsize),
            Argument(cache.stride(0) * cache.itemsize),
            Argument(cache.shape[-1]),
            Argument(heads + 8),
        ]
        stage = Stage(heads, 1, [Call(self.slot_mover, arguments)])
        self.team.replay(Tape([stage], self.team.threads))

    def compile(self, graph: Graph, limits: Limits) -> Program:
        script = Script(self.compiler, limits, self.team.threads)
        results = [(x, script.activations.count_of(x)) for x in graph(Recorder(script))]
        recorded = script.stages, script.pauses
        return CpuProgram(self.team, *recorded, script.batch, results, script.addressed)
