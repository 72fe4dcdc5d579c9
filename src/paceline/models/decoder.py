"""The target: an embedding, a stack of one family's layers, and a head."""

from collections.abc import Sequence

from torch import Tensor, nn

from paceline.backends.base import Ops
from paceline.models.cache import LayerCache
from paceline.models.config import DecoderConfig
from paceline.models.hybrid import HybridLayer
from paceline.models.layers import (
    MLP,
    CenteredNorm,
    Embedding,
    FixedNorm,
    Linear,
    RMSNorm,
    Rotary,
    SelfAttention,
)
from paceline.models.muse import MuseLayer


class DecoderLayer(nn.Module):
    """Of Llama, Qwen2 and Qwen3."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config, index)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor) -> Tensor:
        x = self.self_attn(ops, self.input_layernorm(ops, x), rotary, cache, residual=x)
        return self.mlp.forward(ops, self.post_attention_layernorm(ops, x), residual=x)


# By family: its layer, its norm of the embedding, and its final norm.
_PARTS: dict[str, tuple[type[nn.Module], type[RMSNorm] | None, type[RMSNorm]]] = {
    "plain": (DecoderLayer, None, RMSNorm),
    "qwen3_5": (HybridLayer, None, CenteredNorm),
    "muse_glimmer": (MuseLayer, FixedNorm, RMSNorm),
}


class DecoderBody(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        layer, first_norm, last_norm = _PARTS[config.family]
        norm_settings = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = Embedding(config)
        self.embed_norm = first_norm(*norm_settings) if first_norm else None
        self.rotary = Rotary(config)
        self.unrotated = Rotary(config, turns=False) if config.unrotated_layers else None
        self.layers = nn.ModuleList(layer(config, i) for i in range(config.num_hidden_layers))
        self.norm = last_norm(*norm_settings)


class Head(Linear):
    """Gives the logits. A draft is lent the `weight` alone, without the multiplier and the cap."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config.hidden_size, config.vocab_size)
        self.multiplier, self.cap = config.logit_multiplier, config.logit_cap

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        logits = super().forward(ops, x, residual)
        return logits if self.cap is None else ops.soft_cap(logits, self.multiplier, self.cap)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.model = DecoderBody(config)
        self.lm_head = Head(config)

    @property
    def embedding(self) -> Tensor:
        return self.model.embed_tokens.weight

    def forward(
        self, ops: Ops, cache: Sequence[LayerCache], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """What the head reads, for the output rows; and every row's residual after each tap."""
        body = self.model
        x = ops.embed(self.embedding)
        x = body.embed_norm(ops, x) if body.embed_norm else x
        rotary = body.rotary(ops)
        unrotated = body.unrotated(ops) if body.unrotated else None
        taps = {}
        for index, layer in enumerate(body.layers):
            angles = unrotated if index in self.config.unrotated_layers else rotary
            x = layer(ops, x, angles, cache[index])
            if index in tap_layers:
                taps[index] = x
        return body.norm(ops, ops.output_rows(x)), [taps[index] for index in tap_layers]

    def replay(self, ops: Ops, cache: Sequence[LayerCache]) -> list[Tensor]:
        """A graph with no results, which advances recurrent states by accepted nodes.

        Its batch holds chunks whose tokens are the rows that those nodes had in the last pass.
        """
        for index in self.config.recurrent_layers:
            layer = self.model.layers[index]
            assert isinstance(layer, HybridLayer)
            layer.linear_attn.replay(ops, cache[index])
        return []
