"""The blocks that targets and drafts share. Parameters are named as in the checkpoints."""

from collections.abc import Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from paceline.backends.base import Matrix, Norm, Ops
from paceline.models.config import LayerConfig


class Linear(nn.Module):
    """One matrix. Given named `outputs`, it stacks those sibling projections of the checkpoint."""

    weight: Matrix
    quantizable = True  # False keeps it as it is stored, whatever the user asks for

    def __init__(self, inputs: int, outputs: int | Mapping[str, int], bias: bool = False) -> None:
        super().__init__()
        self.parts = None if isinstance(outputs, int) else dict(outputs)
        total = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight = nn.Parameter(torch.empty(total, inputs))
        self.bias = nn.Parameter(torch.empty(total)) if bias else None

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.linear(x, self.weight, self.bias, residual)

    def each(self, ops: Ops, x: Tensor) -> tuple[Tensor, ...]:
        """The result of each stacked projection."""
        assert self.parts is not None
        return self.forward(ops, x).split_with_sizes(list(self.parts.values()), dim=1)


class Table(nn.Parameter):
    """[vocabulary, width], read a row at a time, so it stays in the checkpoint's own type."""


class Embedding(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        self.weight = Table(torch.empty(config.vocab_size, config.hidden_size))


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    @property
    def settings(self) -> Norm:
        return Norm(self.weight, self.eps)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.rms_norm(x, self.settings, residual)


class CenteredNorm(RMSNorm):
    """Multiplies by one plus its weight. The sum is made once, at the first use after loading."""

    @cached_property
    def settings(self) -> Norm:
        return Norm(self.weight + 1, self.eps)


class FixedNorm(RMSNorm):
    """Multiplies by a constant, so a checkpoint has no weight for it."""

    def __init__(self, width: int, eps: float, scale: float = 1.0) -> None:
        super().__init__(width, eps)
        del self.weight
        self.register_buffer("weight", torch.full((width,), scale, device="cpu"), persistent=False)


class Rotary(nn.Module):
    inverse_frequencies: Tensor

    def __init__(self, config: LayerConfig, turns: bool = True) -> None:
        super().__init__()
        with torch.device("cpu"):  # computed, not loaded, so real even in a model built on "meta"
            frequencies = config.rope.inverse_frequencies(config.head_dim) * turns
        self.register_buffer("inverse_frequencies", frequencies, persistent=False)

    def forward(self, ops: Ops) -> Tensor:
        return ops.rotary(self.inverse_frequencies)


class MLP(nn.Module):
    def __init__(self, config: LayerConfig) -> None:
        super().__init__()
        hidden, inner = config.hidden_size, config.intermediate_size
        self.gate_up_proj = Linear(hidden, {"gate_proj": inner, "up_proj": inner}, config.mlp_bias)
        self.down_proj = Linear(inner, hidden, config.mlp_bias)

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down_proj.forward(ops, ops.swiglu(*self.gate_up_proj.each(ops, x)), residual)


class Attention(nn.Module):
    """Attention from the projected queries, keys and values on. A subclass projects them."""

    def __init__(
        self, config: LayerConfig, window: int | None = None, causal: bool = False
    ) -> None:
        super().__init__()
        self.window, self.causal = window, causal
        self.query_width = config.num_attention_heads * config.head_dim
        self.key_width = config.num_key_value_heads * config.head_dim
        self.o_proj = Linear(self.query_width, config.hidden_size, config.output_bias)
        self.q_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(config.head_dim, config.rms_norm_eps) if config.qk_norm else None

    def write(self, ops: Ops, keys: Tensor, values: Tensor, rotary: Tensor, cache: Tensor) -> None:
        norm = self.k_norm.settings if self.k_norm else None
        ops.write_cache(keys, values, norm, rotary, cache, sliding=self.window is not None)

    def read(
        self,
        ops: Ops,
        queries: Tensor,
        rotary: Tensor,
        cache: Tensor,
        residual: Tensor | None,
        gate: Tensor | None = None,
    ) -> Tensor:
        norm = self.q_norm.settings if self.q_norm else None
        heads = ops.attend(queries, norm, rotary, cache, self.window, self.causal)
        if gate is not None:
            heads = ops.sigmoid_gate(gate, heads)
        return self.o_proj.forward(ops, heads, residual)


class SelfAttention(Attention):
    """A target's attention, whose queries, keys and values come from one matrix."""

    def __init__(self, config: LayerConfig, index: int, outputs_a_query: int = 1) -> None:
        super().__init__(config, config.windows[index])
        queries = outputs_a_query * self.query_width
        widths = {"q_proj": queries, "k_proj": self.key_width, "v_proj": self.key_width}
        self.qkv_proj = Linear(config.hidden_size, widths, config.qkv_bias)

    def forward(
        self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor, residual: Tensor | None
    ) -> Tensor:
        projected, keys, values = self.qkv_proj.each(ops, x)
        queries, gate = self.queries_and_gate(ops, x, projected)
        self.write(ops, keys, values, rotary, cache)
        return self.read(ops, queries, rotary, cache, residual, gate)

    def queries_and_gate(
        self, ops: Ops, x: Tensor, projected: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        return projected, None
