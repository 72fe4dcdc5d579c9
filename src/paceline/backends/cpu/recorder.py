"""The operations, which here record kernel calls instead of making them."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.backends.base import L2_EPS, DeltaRule, Fill, Norm
from paceline.backends.batch import Batch
from paceline.backends.cpu import jobs
from paceline.backends.cpu.kernels import recurrence, rows
from paceline.backends.cpu.packing import PackedMatrix
from paceline.backends.cpu.script import Script, stride
from paceline.backends.cpu.team import Argument
from paceline.checkpoint.stored import type_name

_CONV_CHANNELS = 512  # the most in one part of a convolution's state


class Recorder:
    def __init__(self, script: Script) -> None:
        self.script, self.compiler, self.batch = script, script.compiler, script.batch

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        out = self.script.activations.new(self.batch.rows, table.shape[1])
        kernel = self.compiler.address(
            rows.embed, width=table.shape[1], dtype=type_name(table.dtype)
        )
        token = self.batch.field(Batch.TOKEN)
        return self.script.each_row(
            out, kernel, self.script.address(table), token, float(scale), out
        )

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out, width = self.script.like(x), len(norm.weight)
        kernel = self.compiler.address(
            rows.rms_norm, width=width, runs=x.shape[1] // width, adds=residual is not None
        )
        return self.script.each_row(out, kernel, x, *self.script.norm(norm), residual, out)

    def linear(
        self,
        x: Tensor,
        weight: PackedMatrix,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        return jobs.linear(self.script, x, weight, bias, residual)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self.script.like(gate)
        kernel = self.compiler.address(rows.swiglu, width=gate.shape[1])
        return self.script.each_row(out, kernel, gate, up, out)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        out = self.script.like(x)
        kernel = self.compiler.address(rows.sigmoid_gate, width=x.shape[1])
        return self.script.each_row(out, kernel, gate, x, out)

    def unzip(self, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        half = x.shape[1] // 2
        results = self.script.like(x, half), self.script.like(x, half)
        kernel = self.compiler.address(rows.unzip, width=width, runs=half // width)
        self.script.each_row(x, kernel, x, *results)
        return results

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.script.like(parts[0], sum(widths))
        for part, place in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
            self.script.each_row(
                out, self.compiler.address(rows.copy, width=part.shape[1]), part, place
            )
        return out

    def output_rows(self, x: Tensor) -> Tensor:
        out = self.script.activations.new(self.batch.output_count, x.shape[1])
        kernel = self.compiler.address(rows.gather, width=x.shape[1])
        return self.script.across_rows(
            out, kernel, x.data_ptr(), stride(x), self._output_row(), out
        )

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        half = len(inverse_frequencies)
        out = self.script.activations.new(self.batch.rows, 2 * half)
        position, frequencies = (
            self.batch.field(Batch.POSITION),
            self.script.address(inverse_frequencies),
        )
        return self.script.each_row(
            out, self.compiler.driver("rotary"), position, frequencies, half, out
        )

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        jobs.write_cache(self.script, keys, values, norm, rotary, cache, sliding)

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        return jobs.attend(self.script, queries, norm, rotary, cache, window, causal)

    def causal_conv(self, x: Tensor, kernel: Tensor, history: Tensor) -> Tensor:
        width, taps = kernel.shape
        channels = math.gcd(width, _CONV_CHANNELS)
        by_part = kernel.view(-1, channels, taps).transpose(1, 2).contiguous()
        step = self.compiler.address(recurrence.conv_step, channels=channels, taps=taps)
        out = self.script.like(x)
        jobs.recur(
            self.script,
            step,
            history,
            width // channels,
            out,
            x,
            self.script.address(by_part),
            None,
        )
        return out

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, memory: Tensor) -> Tensor:
        _, heads, key_dim, value_dim = memory.shape
        width = heads * value_dim
        unit_length = Norm(torch.full((key_dim,), key_dim**-0.5), L2_EPS / key_dim)
        both, factors = self.rms_norm(x[:, :-width], unit_length), self.script.like(gates)
        weights = self.script.address(rule.decay_logs), self.script.address(rule.decay_biases)
        self.script.each_row(
            gates, self.compiler.driver("delta_gates"), gates, *weights, heads, factors
        )
        # Four vectors are enough independent sums, and leave room in the registers.
        columns = math.gcd(value_dim, 4 * self.compiler.isa.lanes)
        step = self.compiler.address(
            recurrence.delta_step,
            key_heads=rule.key_heads,
            heads=heads,
            key_dim=key_dim,
            value_dim=value_dim,
            columns=columns,
        )
        out = self.script.like(x, width)
        jobs.recur(self.script, step, memory, width // columns, out, both, x[:, -width:], factors)
        return out

    def record(self, parts: Sequence[Tensor], table: Tensor) -> None:
        self.batch.recordable = min(self.batch.recordable, len(table))
        address, mask = self.script.address(table), self.batch.field(Batch.MASK)
        for part in parts:
            kernel = self.compiler.address(rows.record, width=part.shape[1])
            self.script.each_row(part, kernel, part, mask, Argument(address, stride(table)))
            address += part.shape[1] * part.itemsize

    def dynamic_conv(
        self, x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        lags, width = base.shape
        groups = dynamic.shape[1] // lags
        kernel = self.compiler.address(rows.dynamic_conv, width=width, lags=lags, groups=groups)
        out, offset = self.script.like(x), self.batch.field(Batch.OFFSET)
        arguments = x, stride(x), offset, self.script.address(base), dynamic, residual, out
        return self.script.across_rows(out, kernel, *arguments)

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, columns = self.script.like(x, k), self.script.like(x, k, torch.int64)
        self.script.each_row(
            x, self.compiler.driver("top_k"), x, x.shape[1], k, ids, values, columns
        )
        return values, columns

    def dot_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        out = self.script.like(ids)
        kernel = self.compiler.address(
            rows.dot_rows, width=x.shape[1], count=ids.shape[1], dtype=type_name(table.dtype)
        )
        return self.script.each_row(out, kernel, x, self.script.address(table), ids, out)

    def soft_cap(self, x: Tensor, multiplier: float, cap: float | None) -> Tensor:
        out = self.script.like(x)
        kernel = self.compiler.address(rows.soft_cap, width=x.shape[1], capped=cap is not None)
        return self.script.each_row(out, kernel, x, float(multiplier), float(cap or 0), out)

    def predecessors(self, candidates: Tensor) -> Tensor:
        out = self.script.like(candidates, dtype=torch.int64)
        kernel = self.compiler.address(rows.predecessors, count=candidates.shape[1])
        earlier = Argument(candidates.data_ptr() - stride(candidates), stride(candidates))
        tokens, offsets = (self.batch.field(which).first for which in (Batch.TOKEN, Batch.OFFSET))
        return self.script.across_rows(
            out, kernel, earlier, self._output_row(), tokens, offsets, out
        )

    def edge_scores(
        self,
        unary: Tensor,
        gate: Tensor,
        predecessors: Tensor,
        predecessor_table: Tensor,
        candidates: Tensor,
        candidate_table: Tensor,
    ) -> Tensor:
        shape = predecessors.shape[1], candidates.shape[1]
        dtypes = type_name(predecessor_table.dtype), type_name(candidate_table.dtype)
        kernel = self.compiler.address(
            rows.edge_scores, rank=gate.shape[1], shape=shape, dtypes=dtypes
        )
        out = self.script.like(unary, shape[0] * shape[1])
        before = predecessors, self.script.address(predecessor_table)
        after = candidates, self.script.address(candidate_table)
        return self.script.each_row(out, kernel, unary, gate, *before, *after, out)

    def exchange(self, x: Tensor, width: int, fill: Fill) -> Tensor:
        out = self.script.like(x, width, x.dtype)
        self.script.pause(fill, x, out)
        return out

    def _output_row(self) -> Argument:
        return Argument(self.batch.outputs.ctypes.data, 8)
