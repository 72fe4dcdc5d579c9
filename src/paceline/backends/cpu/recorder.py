"""The operations, which here record kernel calls instead of making them."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.backends.base import L2_EPS, DeltaRule, Fill, Limits, Norm
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE, Batch
from paceline.backends.cpu import records
from paceline.backends.cpu.compiler import Compiler, Generator
from paceline.backends.cpu.kernels import attention, inputs, matmul, recurrence, rows
from paceline.backends.cpu.memory import aligned_bytes
from paceline.backends.cpu.packing import PackedMatrix
from paceline.backends.cpu.program import Activations, BatchBuffers, Pause
from paceline.backends.cpu.team import Argument, Call, Stage

# A tensor stands for its item's row, a float for its bits, and None for the address 0.
Given = Tensor | Argument | int | float | None
_ITEM = Argument(0, per_item=1)
_CONV_CHANNELS = 512  # the most in one part of a convolution's state


def _bits(number: float) -> int:
    return int(struct.unpack("I", struct.pack("f", number))[0])


def _stride(x: Tensor) -> int:
    return x.stride(0) * x.itemsize


def _dtype(table: Tensor) -> str:
    return str(table.dtype).removeprefix("torch.")


def _argument(given: Given) -> Argument:
    if isinstance(given, Argument):
        return given
    if isinstance(given, Tensor):
        return Argument(given.data_ptr(), _stride(given))
    return Argument(_bits(given) if isinstance(given, float) else given or 0)


class Recorder:
    def __init__(self, compiler: Compiler, limits: Limits, threads: int) -> None:
        self.compiler, self.threads = compiler, threads
        self.batch = BatchBuffers(limits)
        self.activations = Activations(limits.rows)
        self.stages: list[Stage] = []
        self.pauses: list[Pause] = []
        self.open_count: int | None = None  # set while the last stage can take more row calls
        self.addressed: list[object] = [compiler, self.activations]
        self.zeros = self._address(np.zeros(compiler.isa.panel, np.float32))
        # Each thread's queries, totals and scores.
        self.score_stride = 4 * (limits.tokens + -limits.tokens % (2 * PAGE_SIZE) + PAGE_SIZE)
        size = compiler.isa.query_rows * (self.score_stride + 4 * 256) + 64
        self.scratch = Argument(self._address(aligned_bytes(threads * size, huge=False)), 0, size)
        self.node_scratches: dict[int, Argument] = {}  # of recurrences, by a thread's bytes

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        out = self.activations.new(self.batch.rows, table.shape[1])
        kernel = self.compiler.address(rows.embed, width=table.shape[1], dtype=_dtype(table))
        token = self.batch.field(Batch.TOKEN)
        return self._each_row(out, kernel, self._address(table), token, float(scale), out)

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        out, width = self._like(x), len(norm.weight)
        kernel = self.compiler.address(
            rows.rms_norm, width=width, runs=x.shape[1] // width, adds=residual is not None
        )
        return self._each_row(out, kernel, x, *self._norm(norm), residual, out)

    def linear(
        self,
        x: Tensor,
        weight: PackedMatrix,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Tensor:
        layout, (stripes, panels, blocks, block_bytes) = weight.layout, weight.data.shape
        count, row_bytes = (
            self.activations.count_of(x),
            (1 + stripes * blocks) * layout.record_bytes,
        )
        encoded = self.activations.scratch(row_bytes)
        encode = self.compiler.address(inputs.encode, layout=layout, width=x.shape[1])
        self._each_row(x, encode, x, _ITEM, count, encoded)
        out = self._like(x, weight.outputs)
        job = self._job(
            records.MATMUL,
            rows=count,
            tiles=self._tiles(matmul.tile, layout.tile_rows, layout=layout),
            tile_rows=layout.tile_rows,
            stripes=stripes,
            stripe_bytes=weight.data.strides[0],
            blocks=blocks,
            block_bytes=block_bytes,
            x=encoded,
            row_bytes=row_bytes,
            out_stride=_stride(out),
            residual_stride=0 if residual is None else _stride(residual),
        )
        step = 4 * layout.isa.panel
        if bias is not None:
            bias = torch.nn.functional.pad(bias, (0, layout.isa.panel))
        self._stage(
            self._address(np.ones(1, np.int64)),
            panels,
            self.compiler.driver("matmul_panel"),
            job,
            self.scratch,
            Argument(self._address(weight.data), blocks * block_bytes),
            Argument(out.data_ptr(), step),
            self.zeros if bias is None else Argument(self._address(bias), step),
            self.zeros if residual is None else Argument(residual.data_ptr(), step),
            Argument(self._address(weight.factors), weight.factors.strides[0]),
        )
        return out

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        out = self._like(gate)
        kernel = self.compiler.address(rows.swiglu, width=gate.shape[1])
        return self._each_row(out, kernel, gate, up, out)

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        out = self._like(x)
        kernel = self.compiler.address(rows.sigmoid_gate, width=x.shape[1])
        return self._each_row(out, kernel, gate, x, out)

    def unzip(self, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        half = x.shape[1] // 2
        results = self._like(x, half), self._like(x, half)
        kernel = self.compiler.address(rows.unzip, width=width, runs=half // width)
        self._each_row(x, kernel, x, *results)
        return results

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self._like(parts[0], sum(widths))
        for part, place in zip(parts, out.split_with_sizes(widths, dim=1), strict=True):
            self._each_row(out, self.compiler.address(rows.copy, width=part.shape[1]), part, place)
        return out

    def output_rows(self, x: Tensor) -> Tensor:
        out = self.activations.new(self.batch.output_count, x.shape[1])
        kernel = self.compiler.address(rows.gather, width=x.shape[1])
        self._across_rows(out, kernel, x.data_ptr(), _stride(x), self._output_row(), out)
        return out

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        half = len(inverse_frequencies)
        out = self.activations.new(self.batch.rows, 2 * half)
        position, frequencies = self.batch.field(Batch.POSITION), self._address(inverse_frequencies)
        return self._each_row(out, self.compiler.driver("rotary"), position, frequencies, half, out)

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        heads, head_dim = cache.shape[1], cache.shape[-1]
        kernel = self.compiler.address(
            attention.write_cache, heads=heads, head_dim=head_dim, half=rotary.shape[1] // 2
        )
        slot = self.batch.field(Batch.WINDOW_SLOT if sliding else Batch.SLOT)
        where = slot, self._address(cache), _stride(cache)
        self._each_row(keys, kernel, keys, values, *self._norm(norm), rotary, *where)

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        heads, head_dim = cache.shape[1], cache.shape[-1]
        parts = self.threads * max(1, heads // self.threads)
        tile_rows = self.compiler.isa.query_rows
        out = self._like(queries)
        norm_weight, eps = self._norm(norm)
        job = self._job(
            records.ATTENTION,
            runs=self.batch.runs.ctypes.data,
            run_count=self.batch.run_count,
            parts=parts,
            heads=heads,
            group=queries.shape[1] // (heads * head_dim),
            head_dim=head_dim,
            window=window or 0,
            causal=causal,
            tile_rows=tile_rows,
            positions=self.batch.field(Batch.POSITION).first,
            visible=self.batch.field(Batch.VISIBLE).first,
            masks=self.batch.field(Batch.MASK).first,
            table_starts=self.batch.field(Batch.WINDOW_TABLE if window else Batch.TABLE).first,
            tables=self.batch.tables.ctypes.data,
            cache=self._address(cache),
            page_stride=_stride(cache),
            queries=queries.data_ptr(),
            query_stride=_stride(queries),
            norm=norm_weight,
            eps=eps,
            rotary=rotary.data_ptr(),
            rotary_stride=_stride(rotary),
            out=out.data_ptr(),
            out_stride=_stride(out),
            score_stride=self.score_stride,
            prepare_query=self.compiler.address(
                attention.prepare_query, head_dim=head_dim, half=rotary.shape[1] // 2
            ),
            softmax=self.compiler.address(attention.softmax),
            score_tiles=self._tiles(attention.score_tile, tile_rows, head_dim=head_dim),
            mix_tiles=self._tiles(attention.mix_tile, tile_rows, head_dim=head_dim),
        )
        count = self.batch.run_count
        self._stage(count, parts, self.compiler.driver("attend"), job, _ITEM, self.scratch)
        return out

    def causal_conv(self, x: Tensor, kernel: Tensor, history: Tensor) -> Tensor:
        width, taps = kernel.shape
        channels = math.gcd(width, _CONV_CHANNELS)
        by_part = kernel.view(-1, channels, taps).transpose(1, 2).contiguous()
        step = self.compiler.address(recurrence.conv_step, channels=channels, taps=taps)
        out = self._like(x)
        self._recur(step, history, width // channels, out, x, self._address(by_part), None)
        return out

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, memory: Tensor) -> Tensor:
        _, heads, key_dim, value_dim = memory.shape
        width = heads * value_dim
        unit_length = Norm(torch.full((key_dim,), key_dim**-0.5), L2_EPS / key_dim)
        both, factors = self.rms_norm(x[:, :-width], unit_length), self._like(gates)
        weights = self._address(rule.decay_logs), self._address(rule.decay_biases)
        self._each_row(gates, self.compiler.driver("delta_gates"), gates, *weights, heads, factors)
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
        out = self._like(x, width)
        self._recur(step, memory, width // columns, out, both, x[:, -width:], factors)
        return out

    def record(self, parts: Sequence[Tensor], table: Tensor) -> None:
        self.batch.recordable = min(self.batch.recordable, len(table))
        address, mask = self._address(table), self.batch.field(Batch.MASK)
        for part in parts:
            kernel = self.compiler.address(rows.record, width=part.shape[1])
            self._each_row(part, kernel, part, mask, Argument(address, _stride(table)))
            address += part.shape[1] * part.itemsize

    def dynamic_conv(
        self, x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        lags, width = base.shape
        groups = dynamic.shape[1] // lags
        kernel = self.compiler.address(rows.dynamic_conv, width=width, lags=lags, groups=groups)
        out, offset = self._like(x), self.batch.field(Batch.OFFSET)
        arguments = x, _stride(x), offset, self._address(base), dynamic, residual, out
        self._across_rows(out, kernel, *arguments)
        return out

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, columns = self._like(x, k), self._like(x, k, torch.int64)
        self._each_row(x, self.compiler.driver("top_k"), x, x.shape[1], k, ids, values, columns)
        return values, columns

    def dot_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        out = self._like(ids)
        kernel = self.compiler.address(
            rows.dot_rows, width=x.shape[1], count=ids.shape[1], dtype=_dtype(table)
        )
        return self._each_row(out, kernel, x, self._address(table), ids, out)

    def soft_cap(self, x: Tensor, multiplier: float, cap: float | None) -> Tensor:
        out = self._like(x)
        kernel = self.compiler.address(rows.soft_cap, width=x.shape[1], capped=cap is not None)
        return self._each_row(out, kernel, x, float(multiplier), float(cap or 0), out)

    def predecessors(self, candidates: Tensor) -> Tensor:
        out = self._like(candidates, dtype=torch.int64)
        kernel = self.compiler.address(rows.predecessors, count=candidates.shape[1])
        earlier = Argument(candidates.data_ptr() - _stride(candidates), _stride(candidates))
        tokens, offsets = (self.batch.field(which).first for which in (Batch.TOKEN, Batch.OFFSET))
        self._across_rows(out, kernel, earlier, self._output_row(), tokens, offsets, out)
        return out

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
        dtypes = _dtype(predecessor_table), _dtype(candidate_table)
        kernel = self.compiler.address(
            rows.edge_scores, rank=gate.shape[1], shape=shape, dtypes=dtypes
        )
        out = self._like(unary, shape[0] * shape[1])
        before = predecessors, self._address(predecessor_table)
        after = candidates, self._address(candidate_table)
        return self._each_row(out, kernel, unary, gate, *before, *after, out)

    def exchange(self, x: Tensor, width: int, fill: Fill) -> Tensor:
        out, count = self._like(x, width, x.dtype), self.activations.count_of(x)
        operands = map(self.activations.alias, (x, out))
        self.pauses.append(Pause(len(self.stages), count, fill, *operands))
        self.open_count = None
        return out

    def _like(
        self, x: Tensor, width: int | None = None, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        return self.activations.new(self.activations.count_of(x), width or x.shape[1], dtype)

    def _address(self, constant: Tensor | np.ndarray) -> int:
        """Where a weight, a cache or a table is. It then lives as long as the program."""
        self.addressed.append(constant)
        return constant.data_ptr() if isinstance(constant, Tensor) else constant.ctypes.data

    def _norm(self, norm: Norm | None) -> tuple[int, int]:
        return (0, 0) if norm is None else (self._address(norm.weight), _bits(norm.eps))

    def _output_row(self) -> Argument:
        return Argument(self.batch.outputs.ctypes.data, 8)

    def _job(self, record: np.dtype[Any], **fields: int) -> int:
        return self._address(np.array([fields[name] for name in record.names or ()], np.int64))

    def _tiles(self, generator: Generator, most: int, **constants: Any) -> int:
        counts = range(1, most + 1)
        kernels = [self.compiler.address(generator, rows=count, **constants) for count in counts]
        return self._address(np.array(kernels, np.int64))

    def _stage(self, count: int, factor: int, kernel: int, *arguments: Given) -> None:
        call = Call(kernel, [_argument(argument) for argument in arguments])
        self.stages.append(Stage(count, factor, [call]))
        self.open_count = None

    def _recur(self, step: int, states: Tensor, parts: int, *operands: Given) -> None:
        part_bytes = math.prod(states.shape[1:]) * states.itemsize // parts
        job = self._job(
            records.RECURRENCE,
            starts=self.batch.starts.ctypes.data,
            masks=self.batch.field(Batch.MASK).first,
            slots=self.batch.field(Batch.STATE).first,
            states=self._address(states),
            slot_stride=_stride(states),
            parts=parts,
            part_bytes=part_bytes,
            step=step,
            operands=self._address(np.array([_argument(each)[:2] for each in operands], np.int64)),
        )
        size = MAX_TREE_NODES * part_bytes
        if size not in self.node_scratches:
            room = self._address(aligned_bytes(self.threads * size, huge=False))
            self.node_scratches[size] = Argument(room, per_thread=size)
        scratch = self.node_scratches[size]
        self._stage(
            self.batch.span_count, parts, self.compiler.driver("recur"), job, _ITEM, scratch
        )

    def _across_rows(self, rows_of: Tensor, kernel: int, *arguments: Given) -> None:
        """A call for each row that reads other rows too, and so needs a stage to itself."""
        self._stage(self.activations.count_of(rows_of), 1, kernel, *arguments)

    def _each_row(self, rows_of: Tensor, kernel: int, *arguments: Given) -> Tensor:
        """A call for each row that touches that row alone. Neighbouring ones share a stage."""
        count = self.activations.count_of(rows_of)
        if self.open_count != count:
            self.stages.append(Stage(count, 1, []))
            self.open_count = count
        self.stages[-1].calls.append(Call(kernel, [_argument(given) for given in arguments]))
        return rows_of
