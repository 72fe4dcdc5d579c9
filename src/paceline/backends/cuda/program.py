"""Runs a graph of operations: launch by launch, or by replaying a CUDA graph for each bucket."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
import triton
from torch import Tensor

from paceline import machine
from paceline.backends.base import Graph, Limits
from paceline.backends.batch import Batch
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.device_batch import Bucket, DeviceBatch, array_length, encode
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.kernels.matmul import MAX_SHARED_TILES
from paceline.backends.cuda.ops import CudaOps


class LaunchingProgram:
    """Launches each kernel from Python. This is all that Triton's interpreter can do."""

    def __init__(self, graph: Graph, limits: Limits, card: Card, device: torch.device) -> None:
        self.graph, self.card, self.device = graph, card, device
        length, pinned = array_length(limits), device.type == "cuda"
        self.staged = torch.zeros(length, dtype=torch.int64, device="cpu", pin_memory=pinned)
        self.uploaded = torch.zeros_like(self.staged, device=device)
        self.arrivals = torch.zeros(MAX_SHARED_TILES, dtype=torch.int32, device=device)

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        bucket = Bucket.holding(batch.rows, len(batch.outputs))
        self._upload(batch, bucket)
        counts = {bucket.rows: batch.rows, bucket.outputs: len(batch.outputs)}
        return [result[: counts[result.shape[0]]] for result in self._run(bucket)]

    def compile_kernels(self, bucket: Bucket) -> None:
        """Compiles those that the bucket needs and Triton has not cached, on every core."""
        with ThreadPoolExecutor(machine.available_cores()) as pool, triton.AsyncCompileMode(pool):
            self._launch(bucket, compile_only=True)

    def _upload(self, batch: Batch, bucket: Bucket) -> None:
        length = encode(batch, bucket, self.staged.numpy())
        self.uploaded[:length].copy_(self.staged[:length], non_blocking=True)

    def _run(self, bucket: Bucket) -> list[Tensor]:
        return self._launch(bucket)

    @torch.no_grad()
    def _launch(self, bucket: Bucket, compile_only: bool = False) -> list[Tensor]:
        batch = DeviceBatch(self.uploaded, bucket)
        return CudaOps(Launcher(self.card, compile_only), batch, self.arrivals).run(self.graph)


class ReplayingProgram(LaunchingProgram):
    """Captures a bucket's launches when it first comes up. The context's length is only data."""

    def __init__(self, graph: Graph, limits: Limits, card: Card, device: torch.device) -> None:
        super().__init__(graph, limits, card, device)
        self.captured: dict[Bucket, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}
        # Results last only until the next run, so all the buckets can share their memory.
        self.pool = torch.cuda.graph_pool_handle()
        self.capture_stream = torch.cuda.Stream(device)
        self.upload_done = torch.cuda.Event()

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        with torch.cuda.device(self.device):  # Triton launches on the current one
            return super().__call__(batch)

    def _upload(self, batch: Batch, bucket: Bucket) -> None:
        self.upload_done.synchronize()  # the last batch may still be waiting in `staged`
        super()._upload(batch, bucket)
        self.upload_done.record()

    def _run(self, bucket: Bucket) -> list[Tensor]:
        if bucket not in self.captured:
            self.captured[bucket] = self._capture(bucket)
        recording, results = self.captured[bucket]
        recording.replay()
        return results

    def _capture(self, bucket: Bucket) -> tuple[torch.cuda.CUDAGraph, list[Tensor]]:
        self.compile_kernels(bucket)
        torch.cuda.empty_cache()  # a capture can neither use nor free what that pass left
        recording = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self.capture_stream):
            # Other threads may use the device meanwhile, and Triton loads kernels as it goes.
            recording.capture_begin(self.pool, capture_error_mode="relaxed")
            try:
                results = self._launch(bucket)
            finally:
                recording.capture_end()
        return recording, results
