"""The operations, as launches of Triton kernels over tensors padded to one bucket."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline.backends.base import DeltaRule, Fill, Graph, Norm
from paceline.backends.batch import Batch
from paceline.backends.cuda.deferred import Deferred
from paceline.backends.cuda.device_batch import OUTPUT, DeviceBatch
from paceline.backends.cuda.kernels import attention, matmul, recurrence, rows
from paceline.backends.cuda.kernels import cache as cache_kernels
from paceline.backends.cuda.kernels import candidates as candidate_kernels
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.matrices import DeviceMatrix


class CudaOps:
    """`Ops` for one run of a graph. Most return a placeholder, and launch when it is read."""

    def __init__(self, launch: Launcher, batch: DeviceBatch, arrivals: Tensor) -> None:
        self.launch, self.batch, self.arrivals = launch, batch, arrivals
        self.deferred = Deferred(arrivals.device)
        self.real = self.deferred.compute

    def run(self, graph: Graph) -> list[Tensor]:
        return [self.real(result) for result in graph(self)]

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        tokens = self.batch.lines[Batch.TOKEN]
        write = partial(rows.copy_rows, *self._over(tokens), table, index=tokens, scale=scale)
        return self.deferred.promise(len(tokens), table.shape[1], write)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        residual = None if residual is None else self.real(residual)
        write = partial(rows.rms_norm, *self._over(x), self.real(x), norm, residual)
        return self.deferred.promise(len(x), x.shape[1], write)

    def linear(
        self,
        x: Tensor,
        weight: DeviceMatrix,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        residual = None if residual is None else self.real(residual)
        product = matmul.Product(*self._operand(x, weight), weight, bias, residual)
        write = partial(matmul.multiply, *self._over(x), product, self.arrivals)
        write_gated = partial(write, gated=True) if residual is None else None
        return self.deferred.promise(len(x), weight.shape[0], write, write_gated)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if write := self.deferred.gated_writer(gate, up):
            return self.deferred.promise(len(gate), gate.shape[1], write)
        return self._gated(gate, up, silu=True)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        return self._gated(gate, x, silu=False)

    def unzip(self, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        def from_column(start: int) -> Tensor:
            write = partial(rows.copy_rows, *self._over(x), self.real(x)[:, start:], run=width)
            return self.deferred.promise(len(x), x.shape[1] // 2, write)

        return from_column(0), from_column(width)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        sources, widths = [self.real(part) for part in parts], [part.shape[1] for part in parts]
        copy = partial(rows.copy_rows, *self._over(parts[0]))

        def write(out: Tensor) -> None:
            for source, columns in zip(sources, out.split_with_sizes(widths, dim=1), strict=True):
                copy(source, columns)

        return self.deferred.promise(len(parts[0]), sum(widths), write)

    def output_rows(self, x: Tensor) -> Tensor:
        live, index = self.batch.output_count, self.batch.lines[OUTPUT]
        write = partial(rows.copy_rows, self.launch, live, self.real(x), index=index)
        return self.deferred.promise(self.batch.bucket.outputs, x.shape[1], write)

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        positions = self.batch.lines[Batch.POSITION]
        write = partial(rows.rotary, *self._over(positions), positions, inverse_frequencies)
        return self.deferred.promise(len(positions), 2 * len(inverse_frequencies), write)

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        rotary, keys, values = self.real(rotary), self.real(keys), self.real(values)
        slots = self.batch.lines[Batch.WINDOW_SLOT if sliding else Batch.SLOT]
        cache_kernels.write_cache(*self._over(keys), slots, keys, values, norm, rotary, cache)

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        # The cache is read now, since it may change. Only the merging waits for a reader.
        rotary, queries = self.real(rotary), self.real(queries)
        partials = attention.attend_in_parts(
            self.launch, self.batch, queries, norm, rotary, cache, window, causal
        )
        write = partial(attention.merge_parts, self.launch, self.batch, partials)
        return self.deferred.promise(len(queries), queries.shape[1], write)

    def causal_conv(self, x: Tensor, kernel: Tensor, history: Tensor) -> Tensor:
        return recurrence.causal_conv(self.launch, self.batch, self.real(x), kernel, history)

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, memory: Tensor) -> Tensor:
        x, gates = self.real(x), self.real(gates)
        return recurrence.delta_rule(self.launch, self.batch, x, gates, rule, memory)

    def record(self, parts: Sequence[Tensor], table: Tensor) -> None:
        masks, widths = self.batch.lines[Batch.MASK], [part.shape[1] for part in parts]
        for part, columns in zip(parts, table.split_with_sizes(widths, dim=1), strict=True):
            rows.copy_rows(*self._over(part), self.real(part), columns, masks=masks)

    def dynamic_conv(
        self, x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        residual = None if residual is None else self.real(residual)
        inputs = self.batch.lines[Batch.OFFSET], self.real(x), base, self.real(dynamic), residual
        write = partial(rows.dynamic_conv, self.launch, self.batch.live(x), *inputs)
        return self.deferred.promise(len(x), x.shape[1], write)

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return candidate_kernels.top_k(*self._over(x), self.real(x), k, ids)

    def dot_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return candidate_kernels.dot_rows(*self._over(x), self.real(x), table, ids)

    def soft_cap(self, x: Tensor, multiplier: float, cap: float | None) -> Tensor:
        if cap is not None:
            write = partial(rows.soft_cap, *self._over(x), self.real(x), multiplier, cap)
        elif multiplier != 1:
            write = partial(rows.copy_rows, *self._over(x), self.real(x), scale=multiplier)
        else:
            return x
        return self.deferred.promise(len(x), x.shape[1], write)

    def predecessors(self, candidates: Tensor) -> Tensor:
        lines = self.batch.lines
        fields = lines[OUTPUT], lines[Batch.OFFSET], lines[Batch.TOKEN]
        return candidate_kernels.predecessors(*self._over(candidates), *fields, candidates)

    def edge_scores(
        self,
        unary: Tensor,
        gate: Tensor,
        predecessors: Tensor,
        predecessor_table: Tensor,
        candidates: Tensor,
        candidate_table: Tensor,
    ) -> Tensor:
        return candidate_kernels.edge_scores(
            *self._over(unary),
            self.real(unary),
            self.real(gate),
            predecessors,
            predecessor_table,
            candidates,
            candidate_table,
        )

    def exchange(self, x: Tensor, width: int, fill: Fill) -> Tensor:
        x = self.real(x)
        out = x.new_empty((len(x), width))
        if not self.launch.compile_only:
            fill(x, out)
        return out

    def _gated(self, gate: Tensor, x: Tensor, silu: bool) -> Tensor:
        write = partial(rows.apply_gate, *self._over(x), self.real(gate), self.real(x), silu)
        return self.deferred.promise(len(x), x.shape[1], write)

    def _over(self, x: Tensor) -> tuple[Launcher, Tensor]:
        """The first arguments of a kernel that runs over the rows of `x`."""
        return self.launch, self.batch.live(x)

    def _operand(self, x: Tensor, weight: DeviceMatrix) -> tuple[Tensor, Tensor | None]:
        """`x` as a matmul with `weight` reads it, and what each row was divided by."""
        if weight.scales_rows:
            x = self.real(x)
            scaled, scales = x.new_empty(x.shape, dtype=torch.float16), x.new_empty(len(x))
            rows.scale_into_fp16(*self._over(x), x, scaled, scales)
            return scaled, scales
        if not self.deferred.is_pending(x):
            x = self.concat([x])  # a copy, in the operand's type
        return self.real(x, weight.operand_dtype), None
