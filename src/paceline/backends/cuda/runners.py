"""Starts a pass's kernels: one by one from Python, or by replaying a CUDA graph."""

import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import TypeAlias

import torch
import triton
from torch import Tensor

from paceline import machine
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.kernels.launch import Launcher

Work: TypeAlias = Callable[[Launcher], list[Tensor]]  # launches, and never waits for the device


class Stopwatch:
    """Seconds, less those that were spent while it was stopped."""

    def __init__(self) -> None:
        self.lost = 0.0

    def __call__(self) -> float:
        return time.perf_counter() - self.lost

    @contextmanager
    def stopped(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.lost += time.perf_counter() - started


class Launching:
    """Launches each kernel from Python. This is all that Triton's interpreter can do."""

    def __init__(self, card: Card, device: torch.device) -> None:
        self.card, self.device = card, device

    def run(self, key: Hashable, work: Work) -> list[Tensor]:
        """Work with the same key makes the same launches, on the same tensors."""
        return work(Launcher(self.card))

    def compile_kernels(self, work: Work) -> None:
        """Compiles those that Triton has not cached, on every core."""

        def compile_on(pool: Executor) -> None:
            with triton.AsyncCompileMode(pool):
                work(Launcher(self.card, compile_only=True))

        # After Ctrl-C or an error, Triton would leave that mode on, and compile nothing more.
        with ThreadPoolExecutor(machine.available_cores()) as pool:
            copy_context().run(compile_on, pool)


class Replaying(Launching):
    """Captures work when its key first comes up."""

    def __init__(self, card: Card, device: torch.device, stopwatch: Stopwatch) -> None:
        super().__init__(card, device)
        self.stopwatch = stopwatch
        self.captured: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        # Results last only until the next run, so all the graphs can share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream(device)

    def run(self, key: Hashable, work: Work) -> list[Tensor]:
        with torch.cuda.device(self.device):  # Triton launches on the current one
            if key not in self.captured:
                with self.stopwatch.stopped():
                    self.captured[key] = self._capture(work)
            recording, results = self.captured[key]
            recording.replay()
        return results

    def _capture(self, work: Work) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        self.compile_kernels(work)  # whatever a model makes at its first use is made here, too
        torch.cuda.empty_cache()  # a capture can neither use nor free what that pass left
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.capture_stream):
            # Other threads may use the device meanwhile, and Triton loads kernels as it goes.
            recording.capture_begin(self.pool, capture_error_mode="relaxed")
            try:
                results = work(Launcher(self.card))
            finally:
                recording.capture_end()
        return recording, results
