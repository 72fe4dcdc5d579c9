"""The DFlash2 draft. DFlash is the same without the convolutions and the selector.

The draft's cache holds a context: keys and values made from the target's tapped layers. A block is
the newest token (the anchor) followed by masks; row i of it guesses the token at its own position.
Unless its checkpoint has an embedding or a head of its own, the draft is lent the target's.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.backends.base import Ops
from paceline.models.dflash_config import DFlashConfig
from paceline.models.head import CandidateHead
from paceline.models.layers import MLP, Attention, Embedding, Linear, RMSNorm, Rotary, Table

Sublayer = Callable[[Tensor, Tensor | None], Tensor]  # input, residual to add


class Lattice(NamedTuple):
    """For each masked row, K candidates and their logits after each possible predecessor."""

    candidates: Tensor  # [rows, K]
    # [rows, K * K], by predecessor first: the row before's candidates, or K times the anchor.
    # [rows, K] in the first generation, whose scores depend on no predecessor.
    scores: Tensor


class DraftAttention(Attention):
    def __init__(self, config: DFlashConfig, index: int) -> None:
        super().__init__(config, config.windows[index], config.causal[index])
        # Queries stand apart, since the context makes none.
        self.q_proj = Linear(config.hidden_size, self.query_width, config.qkv_bias)
        widths = {"k_proj": self.key_width, "v_proj": self.key_width}
        self.kv_proj = Linear(config.hidden_size, widths, config.qkv_bias)

    def remember(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor) -> None:
        keys, values = self.kv_proj.each(ops, x)
        self.write(ops, keys, values, rotary, cache)

    def forward(
        self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor, residual: Tensor | None
    ) -> Tensor:
        queries = self.q_proj(ops, x)
        self.remember(ops, x, rotary, cache)
        return self.read(ops, queries, rotary, cache, residual)


class DynamicConv(nn.Module):
    """Convolves a sublayer's input and its output, both with kernels computed from the input."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        lags, width = config.conv_kernel_size, config.hidden_size
        self.base_kernel = nn.Parameter(torch.empty(2, lags, width))
        self.kernel_projection = Linear(width, 2 * lags * width // config.conv_group_size)

    def forward(self, ops: Ops, x: Tensor, sublayer: Sublayer, residual: Tensor) -> Tensor:
        before, after = self.kernel_projection(ops, x).chunk(2, dim=1)
        x = sublayer(ops.dynamic_conv(x, self.base_kernel[0], before), None)
        return ops.dynamic_conv(x, self.base_kernel[1], after, residual)


class DraftLayer(nn.Module):
    def __init__(self, config: DFlashConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = DraftAttention(config, index)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        self.attention_conv = DynamicConv(config) if config.is_dflash2 else None
        self.mlp_conv = DynamicConv(config) if config.is_dflash2 else None

    def forward(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor) -> Tensor:
        def attention(normed: Tensor, residual: Tensor | None) -> Tensor:
            return self.self_attn.forward(ops, normed, rotary, cache, residual)

        def mlp(normed: Tensor, residual: Tensor | None) -> Tensor:
            return self.mlp.forward(ops, normed, residual)

        for norm, conv, sublayer in (
            (self.input_layernorm, self.attention_conv, attention),
            (self.post_attention_layernorm, self.mlp_conv, mlp),
        ):
            normed = norm(ops, x)
            x = conv(ops, normed, sublayer, x) if conv else sublayer(normed, x)
        return x


class Selector(nn.Module):
    """Adds to each candidate's logit how well it follows a predecessor."""

    def __init__(self, config: DFlashConfig) -> None:
        super().__init__()
        self.hidden_projection = Linear(config.hidden_size, config.selector_rank)
        self.predecessor_codebook = Table(torch.empty(config.vocab_size, config.selector_rank))
        self.successor_codebook = Table(torch.empty(config.vocab_size, config.selector_rank))

    def forward(
        self, ops: Ops, hidden: Tensor, unary: Tensor, predecessors: Tensor, candidates: Tensor
    ) -> Tensor:
        return self.link(ops, self.hidden_projection(ops, hidden), unary, predecessors, candidates)

    def link(
        self, ops: Ops, gate: Tensor, unary: Tensor, predecessors: Tensor, candidates: Tensor
    ) -> Tensor:
        return ops.edge_scores(
            unary,
            gate,
            predecessors,
            self.predecessor_codebook,
            candidates,
            self.successor_codebook,
        )


class DFlash(nn.Module):
    def __init__(
        self, config: DFlashConfig, own_embedding: bool = False, own_head: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding(config) if own_embedding else None
        self.lm_head = Linear(config.hidden_size, config.head_size) if own_head else None
        self.head_tokens: np.ndarray | None = None  # the token of each row of a reduced head
        self.fc = Linear(len(config.target_layer_ids) * config.hidden_size, config.hidden_size)
        self.hidden_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(DraftLayer(config, i) for i in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.candidate_selector = Selector(config) if config.is_dflash2 else None

    def write_context(self, ops: Ops, taps: Sequence[Tensor], cache: Sequence[Tensor]) -> None:
        context = self.hidden_norm(ops, self.fc(ops, ops.concat(taps)))
        rotary = self.rotary(ops)
        for layer, layer_cache in self._with_caches(cache):
            layer.self_attn.remember(ops, context, rotary, layer_cache)

    def forward(self, ops: Ops, embedding: Tensor, cache: Sequence[Tensor]) -> Tensor:
        """What the head reads, for the masked rows of the batch's blocks."""
        x = ops.embed(embedding, self.config.input_embedding_scale)
        rotary = self.rotary(ops)
        for layer, layer_cache in self._with_caches(cache):
            x = layer(ops, x, rotary, layer_cache)
        return self.norm.forward(ops, ops.output_rows(x))

    def candidates(self, ops: Ops, hidden: Tensor, head: CandidateHead) -> Lattice:
        """Each row's best rows of the head, with scores that depend on no predecessor."""
        config = self.config
        # A positive multiplier and the cap keep the order, so only the survivors need them.
        logits, candidates = head.top(ops, hidden, config.selector_top_k)
        scores = ops.soft_cap(logits, config.output_multiplier, config.final_logit_softcapping)
        return Lattice(candidates, scores)

    def lattice(self, ops: Ops, hidden: Tensor, head: CandidateHead) -> Lattice:
        """For blocks whose masked rows guess."""
        candidates, scores = self.candidates(ops, hidden, head)
        if self.candidate_selector:
            predecessors = ops.predecessors(candidates)
            scores = self.candidate_selector(ops, hidden, scores, predecessors, candidates)
        return Lattice(candidates, scores)

    def _with_caches(self, cache: Sequence[Tensor]) -> Iterator[tuple[DraftLayer, Tensor]]:
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, DraftLayer)
            yield layer, cache[index]
