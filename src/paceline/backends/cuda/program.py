"""Runs one pass, or a whole round. Only the buckets choose the launches: the rest is data."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline.backends.base import Graph, Limits, Ops
from paceline.backends.batch import Batch
from paceline.backends.cuda.device_batch import Bucket, DeviceBatch, array_length, encode
from paceline.backends.cuda.kernels import sampling
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.kernels.matmul import MAX_SHARED_TILES
from paceline.backends.cuda.ops import CudaOps
from paceline.backends.cuda.runners import Launching
from paceline.backends.rounds import Guessing, LatticeDraft, Outcome, Rule


class Upload:
    """An array that the host fills, and that kernels always find in the same place."""

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.staged = torch.zeros(length, dtype=dtype, device="cpu", pin_memory=on_gpu)
        self.array = torch.zeros(length, dtype=dtype, device=device)
        self.done = torch.cuda.Event() if on_gpu else None

    def send(self, fill: Callable[[NDArray[Any]], int]) -> None:
        """`fill` returns how much it has written."""
        if self.done is not None:
            self.done.synchronize()  # the last contents may still be waiting in `staged`
        length = fill(self.staged.numpy())
        self.array[:length].copy_(self.staged[:length], non_blocking=True)
        if self.done is not None:
            self.done.record(torch.cuda.current_stream(self.array.device))


class Pass:
    """Where one model's batch lies on the device."""

    def __init__(self, limits: Limits, device: torch.device) -> None:
        self.upload = Upload(array_length(limits), torch.int64, device)
        self.arrivals = torch.zeros(MAX_SHARED_TILES, dtype=torch.int32, device=device)

    def send(self, batch: Batch) -> Bucket:
        bucket = Bucket.holding(batch.rows, len(batch.outputs))
        self.upload.send(partial(encode, batch, bucket))
        return bucket

    def ops(self, launch: Launcher, bucket: Bucket) -> CudaOps:
        return CudaOps(launch, DeviceBatch(self.upload.array, bucket), self.arrivals)


class PassProgram:
    def __init__(self, graph: Graph, limits: Limits, runner: Launching) -> None:
        self.graph, self.runner, self.only = graph, runner, Pass(limits, runner.device)

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        bucket = self.only.send(batch)
        counts = {bucket.rows: batch.rows, bucket.outputs: len(batch.outputs)}
        results = self.runner.run(bucket, partial(self.work, bucket))
        return [result[: counts[result.shape[0]]] for result in results]

    @torch.no_grad()
    def work(self, bucket: Bucket, launch: Launcher) -> list[Tensor]:
        return self.only.ops(launch, bucket).run(self.graph)


class WholeRound:
    """A `RoundProgram`: uploads, one graph, and one small copy back."""

    def __init__(
        self,
        logits: Callable[[Ops], Tensor],
        draft: LatticeDraft | None,
        limits: Limits,
        runner: Launching,
    ) -> None:
        self.logits, self.draft, self.runner = logits, draft, runner
        self.drafting, self.verifying = Pass(limits, runner.device), Pass(limits, runner.device)
        self.rules = Upload(limits.rows * sampling.FIELDS.value, torch.float64, runner.device)
        # A graph keeps its results for good, and logits are large, so graphs share theirs.
        self.logits_by_height: dict[int, Tensor] = {}

    def __call__(self, batch: Batch, rules: Sequence[Rule], guessing: Guessing | None) -> Outcome:
        buckets = guessing and self.drafting.send(guessing.blocks), self.verifying.send(batch)
        self.rules.send(partial(sampling.encode_rules, rules, guessing))
        logits, results = self.runner.run(buckets, partial(self.work, *buckets))
        pairs = results[: len(rules)].tolist()
        return Outcome(logits[: len(rules)], [pair[0] for pair in pairs], [p[1] for p in pairs])

    @torch.no_grad()
    def work(self, blocks: Bucket | None, bucket: Bucket, launch: Launcher) -> list[Tensor]:
        ops, rules = self.verifying.ops(launch, bucket), self.rules.array
        results = rules.new_empty((bucket.outputs, 2), dtype=torch.int64)  # chosen, guessed
        if blocks:
            assert self.draft is not None
            lattice = self.drafting.ops(launch, blocks).run(self.draft.graph)
            sampling.guess(launch, ops.batch, rules, lattice, self.draft.head_tokens, results)
        promised = self.logits(ops)
        if bucket.outputs not in self.logits_by_height:
            self.logits_by_height[bucket.outputs] = torch.empty_like(promised, device=rules.device)
        logits = self.logits_by_height[bucket.outputs]
        ops.deferred.write(promised, logits)
        sampling.choose(launch, ops.batch.output_count, rules, logits, results)
        return [logits, results]
