"""The layers of Muse-Glimmer: gated attention, and a norm on both sides of each sublayer."""

from torch import Tensor, nn

from paceline.backends.base import Ops
from paceline.models.config import DecoderConfig
from paceline.models.layers import MLP, CenteredNorm, FixedNorm, Linear, SelfAttention


class MuseAttention(SelfAttention):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__(config, index)
        self.gate_proj = Linear(config.hidden_size, self.query_width)
        self.q_norm = FixedNorm(config.head_dim, config.rms_norm_eps, config.query_scale)
        self.k_norm = FixedNorm(config.head_dim, config.rms_norm_eps)

    def queries_and_gate(self, ops: Ops, x: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
        return projected, self.gate_proj(ops, x)


class MuseLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = CenteredNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = MuseAttention(config, index)
        self.post_attention_layernorm = CenteredNorm(config.hidden_size, config.post_norm_eps)
        self.pre_feedforward_layernorm = CenteredNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)
        self.post_feedforward_layernorm = CenteredNorm(config.hidden_size, config.post_norm_eps)

    def forward(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor) -> Tensor:
        branch = self.self_attn(ops, self.input_layernorm(ops, x), rotary, cache, residual=None)
        x = self.post_attention_layernorm(ops, branch, residual=x)
        branch = self.mlp(ops, self.pre_feedforward_layernorm(ops, x))
        return self.post_feedforward_layernorm.forward(ops, branch, residual=x)
