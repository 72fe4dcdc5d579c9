"""Every operation in plain float32 PyTorch: differentiable, on any device, and the yardstick."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paceline import machine
from paceline.backends.base import L2_EPS, DeltaRule, Fill, Graph, Limits, Norm, Program
from paceline.backends.batch import PAGE_SIZE, Batch
from paceline.checkpoint.formats import dequantize
from paceline.checkpoint.matrix import MatrixSource


class ReferenceOps:
    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.batch = batch
        self.fields = torch.from_numpy(batch.row_fields).to(device)
        self.outputs = torch.from_numpy(batch.outputs).to(device)

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        return table[self.fields[Batch.TOKEN]].float() * scale

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        runs = x.float().unflatten(-1, (-1, len(norm.weight)))
        out = functional.rms_norm(runs, runs.shape[-1:], norm.weight, norm.eps).flatten(-2)
        return out if residual is None else out + residual

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(x, weight, bias)
        return out if residual is None else out + residual

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        return gate.sigmoid() * x

    def unzip(self, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        first, second = x.unflatten(1, (-1, 2, width)).unbind(2)
        return first.flatten(1), second.flatten(1)

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def output_rows(self, x: Tensor) -> Tensor:
        return x[self.outputs]

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        angles = self.fields[Batch.POSITION, :, None] * inverse_frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotated_heads(
        self, x: Tensor, norm: Norm | None, rotary: Tensor, head_dim: int | None = None
    ) -> Tensor:
        """[rows, heads, head_dim], normalized and then rotated: all of a head by default."""
        x = x.unflatten(1, (-1, head_dim or rotary.shape[1]))
        x = x if norm is None else self.rms_norm(x, norm)
        cos, sin = rotary[:, None].chunk(2, dim=2)
        half = cos.shape[2]
        first, second, rest = x.split_with_sizes([half, half, x.shape[2] - 2 * half], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        keys = self.rotated_heads(keys, norm, rotary, cache.shape[-1])
        slots = self.fields[Batch.WINDOW_SLOT if sliding else Batch.SLOT]
        both = torch.stack([keys, values.reshape(keys.shape)], dim=2)
        cache[slots // PAGE_SIZE, :, :, slots % PAGE_SIZE] = both

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        queries = self.rotated_heads(queries, norm, rotary, cache.shape[-1])
        results = []
        for span, start in zip(self.batch.spans, self.batch.starts, strict=False):
            rows = slice(start, start + len(span.tokens))
            # What lies behind the window is never read, so its pages may hold anything.
            first = 0 if window is None else max(0, min(span.positions) - window + 1)
            index = torch.arange(first, span.stored + len(span.tokens), device=cache.device)
            table = span.place.table(sliding=window is not None)
            pages = torch.tensor(table, device=cache.device)[index // PAGE_SIZE]
            keys, values = cache[pages, :, :, index % PAGE_SIZE].permute(2, 1, 0, 3)
            fields = self.fields[:, rows, None]
            bit = index - fields[Batch.VISIBLE]
            seen = (bit < 0) | (fields[Batch.MASK] >> bit.clamp(0, 63) & 1).bool()
            if causal:
                seen &= index <= fields[Batch.POSITION]
            if window is not None:
                seen_later = seen.sum(1, keepdim=True) - seen.cumsum(1)
                distance = torch.where(bit < 0, index - fields[Batch.POSITION], seen_later)
                seen &= distance.abs() < window
            heads = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2), keys[None], values[None], seen, enable_gqa=True
            )
            results.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def causal_conv(self, x: Tensor, kernel: Tensor, history: Tensor) -> Tensor:
        def step(row: int, earlier: Tensor) -> tuple[Tensor, Tensor]:
            window = torch.cat([earlier, x[row, None]])
            return (window * kernel.T).sum(0), window[1:]

        return functional.silu(self._recur(step, history))

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, memory: Tensor) -> Tensor:
        _, heads, key_dim, value_dim = memory.shape
        both = x[:, : -heads * value_dim].unflatten(1, (2, rule.key_heads, 1, key_dim))
        both = both * (both.square().sum(4, keepdim=True) + L2_EPS).rsqrt()
        queries, keys = both.repeat_interleave(heads // rule.key_heads, dim=2).unbind(1)
        values = x[:, -heads * value_dim :].unflatten(1, (heads, 1, value_dim))
        a, b = gates.chunk(2, dim=1)
        decays = (-rule.decay_logs.exp() * functional.softplus(a + rule.decay_biases)).exp()

        def step(row: int, state: Tensor) -> tuple[Tensor, Tensor]:
            state = state * decays[row, :, None, None]
            change = b[row, :, None, None].sigmoid() * (values[row] - keys[row] @ state)
            state = state + keys[row].transpose(1, 2) * change
            return (queries[row] @ state).flatten() * key_dim**-0.5, state

        return self._recur(step, memory)

    def _recur(
        self, step: Callable[[int, Tensor], tuple[Tensor, Tensor]], states: Tensor
    ) -> Tensor:
        """`step(row, state before)` gives the row's result and the state after it."""
        results = []
        for span, start in zip(self.batch.spans, self.batch.starts, strict=False):
            certain = states[span.place.state].clone()
            nodes: dict[int, Tensor] = {}  # the states that they leave, by mask
            for offset, mask in enumerate(span.masks):
                if mask <= 1:
                    result, certain = step(start + offset, certain)
                else:
                    parent = nodes.get(mask - (1 << offset), certain)
                    result, nodes[mask] = step(start + offset, parent)
                results.append(result)
            states[span.place.state] = certain
        return torch.stack(results)

    def record(self, parts: Sequence[Tensor], table: Tensor) -> None:
        rows = (self.fields[Batch.MASK] > 1).nonzero()[:, 0]
        table[rows] = self.concat(parts)[rows]

    def dynamic_conv(
        self, x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        lags, width = base.shape
        dynamic = dynamic.unflatten(1, (lags, -1, 1))  # [rows, lags, groups, 1]
        kernels = (base.view(lags, dynamic.shape[2], -1) + dynamic).view(-1, lags, width)
        out = kernels[:, 0] * x
        for lag in range(1, lags):
            in_span = self.fields[Batch.OFFSET, :, None] >= lag
            out = out + kernels[:, lag] * torch.where(in_span, x.roll(lag, dims=0), 0)
        return out if residual is None else out + residual

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        values, columns = (part[:, :k] for part in x.sort(descending=True, stable=True))
        return values, columns if ids is None else ids.gather(1, columns)

    def dot_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        return torch.einsum("iw,ijw->ij", x, table[ids].float())

    def soft_cap(self, x: Tensor, multiplier: float, cap: float | None) -> Tensor:
        return x * multiplier if cap is None else torch.tanh(x * multiplier / cap) * cap

    def predecessors(self, candidates: Tensor) -> Tensor:
        before = self.fields[:, self.outputs - 1, None]
        follows_anchor = before[Batch.OFFSET] == 0
        return torch.where(follows_anchor, before[Batch.TOKEN], candidates.roll(1, dims=0))

    def edge_scores(
        self,
        unary: Tensor,
        gate: Tensor,
        predecessors: Tensor,
        predecessor_table: Tensor,
        candidates: Tensor,
        candidate_table: Tensor,
    ) -> Tensor:
        gated = predecessor_table[predecessors].float() * gate[:, None]  # [rows, P, rank]
        edges = gated @ candidate_table[candidates].float().transpose(1, 2)
        return (unary[:, None] + edges).flatten(1)

    def exchange(self, x: Tensor, width: int, fill: Fill) -> Tensor:
        out = x.new_empty(len(x), width)
        fill(x, out)
        return out


class ReferenceBackend:
    name = "reference"
    step_rows = 512
    cache_dtype = torch.float32

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def available_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.mem_get_info(self.device)[0]
        return machine.available_memory()

    def matrix_bytes(self, source: MatrixSource) -> int:
        return source.shape[0] * source.shape[1] * torch.float32.itemsize

    def load_matrix(self, source: MatrixSource) -> Tensor:
        weight = dequantize(source.blocks()) if source.format else source.read().float()
        return weight.to(self.device)

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        shape = (pages, layers, heads, 2, PAGE_SIZE, head_dim)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        source, target = torch.tensor([sources, targets], dtype=torch.int64, device=self.device)
        moved = cache[source // PAGE_SIZE, :, :, :, source % PAGE_SIZE]
        cache[target // PAGE_SIZE, :, :, :, target % PAGE_SIZE] = moved

    def compile(self, graph: Graph, limits: Limits) -> Program:
        @torch.no_grad()
        def run(batch: Batch) -> Sequence[Tensor]:
            return graph(ReferenceOps(batch, self.device))

        return run
