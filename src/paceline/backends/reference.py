"""Every operation in plain float32 PyTorch: differentiable, on any device, and the yardstick."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from paceline import machine
from paceline.backends.base import Graph, Limits, Norm, Program
from paceline.backends.batch import PAGE_SIZE, Batch
from paceline.checkpoint.formats import dequantize, quantize
from paceline.checkpoint.matrix import MatrixSource


class ReferenceOps:
    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.batch = batch
        self.fields = torch.from_numpy(batch.row_fields).to(device)
        self.outputs = torch.from_numpy(batch.outputs).to(device)

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        return table[self.fields[Batch.TOKEN]].float() * scale

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps)

    def linear(
        self, x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(x, weight, bias)
        return out if residual is None else out + residual

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        return functional.silu(gate) * up

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)

    def output_rows(self, x: Tensor) -> Tensor:
        return x[self.outputs]

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        angles = self.fields[Batch.POSITION, :, None] * inverse_frequencies
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def rotated_heads(self, x: Tensor, norm: Norm | None, rotary: Tensor) -> Tensor:
        """[rows, heads, head_dim], normalized and then rotated."""
        x = x.unflatten(1, (-1, rotary.shape[1]))
        first, second = (x if norm is None else self.rms_norm(x, norm)).chunk(2, dim=2)
        cos, sin = rotary[:, None].chunk(2, dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2)

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        keys = self.rotated_heads(keys, norm, rotary)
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
        queries = self.rotated_heads(queries, norm, rotary)
        results = []
        for span, start in zip(self.batch.spans, self.batch.starts, strict=False):
            rows = slice(start, start + len(span.tokens))
            # What lies behind the window is never read, so its pages may hold anything.
            first = 0 if window is None else max(0, span.stored - window + 1)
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
                seen &= (index - fields[Batch.POSITION]).abs() < window
            heads = functional.scaled_dot_product_attention(
                queries[None, rows].transpose(1, 2), keys[None], values[None], seen, enable_gqa=True
            )
            results.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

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
        weight = source.read().to(self.device)
        if source.quantization is None:
            return weight.float()
        return dequantize(quantize(weight, source.quantization))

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
