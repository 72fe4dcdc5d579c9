"""The layers of Qwen3.5 and its successors: gated delta nets, and gated attention."""

import torch
from torch import Tensor, nn

from paceline.backends.base import DeltaRule, Ops
from paceline.models.cache import Recurrent
from paceline.models.config import DecoderConfig
from paceline.models.layers import MLP, CenteredNorm, Linear, RMSNorm, SelfAttention


class GatedAttention(SelfAttention):
    """`q_proj` gives each head's query and then its gate."""

    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__(config, index, outputs_a_query=2)
        self.head_dim = config.head_dim
        self.q_norm = CenteredNorm(config.head_dim, config.rms_norm_eps)
        self.k_norm = CenteredNorm(config.head_dim, config.rms_norm_eps)

    def queries_and_gate(self, ops: Ops, x: Tensor, projected: Tensor) -> tuple[Tensor, Tensor]:
        return ops.unzip(projected, self.head_dim)


class DepthwiseConv(nn.Module):
    def __init__(self, channels: int, taps: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))


class DeltaNet(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        assert config.delta_net is not None
        self.geometry = net = config.delta_net
        hidden, heads = config.hidden_size, net.linear_num_value_heads
        self.in_proj = Linear(hidden, {"in_proj_qkv": net.channels, "in_proj_z": net.value_width})
        # Apart, and never quantized: it is tiny, and an error in a decay compounds.
        self.gates_proj = Linear(hidden, {"in_proj_a": heads, "in_proj_b": heads})
        self.gates_proj.quantizable = False
        self.conv1d = DepthwiseConv(net.channels, net.linear_conv_kernel_dim)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.norm = RMSNorm(net.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = Linear(net.value_width, hidden)

    def forward(self, ops: Ops, x: Tensor, cache: Recurrent, residual: Tensor) -> Tensor:
        gates = self.gates_proj(ops, x)
        inputs, z = self.in_proj.each(ops, x)
        ops.record([inputs, gates], cache.record)
        heads = self.norm(ops, self._recur(ops, inputs, gates, cache))
        return self.out_proj.forward(ops, ops.swiglu(z, heads), residual)

    def replay(self, ops: Ops, cache: Recurrent) -> None:
        recorded, channels = ops.embed(cache.record), self.geometry.channels
        self._recur(ops, recorded[:, :channels], recorded[:, channels:], cache)

    def _recur(self, ops: Ops, inputs: Tensor, gates: Tensor, cache: Recurrent) -> Tensor:
        mixed = ops.causal_conv(inputs, self.conv1d.weight[:, 0], cache.history)
        rule = DeltaRule(self.geometry.linear_num_key_heads, self.A_log, self.dt_bias)
        return ops.delta_rule(mixed, gates, rule, cache.memory)


class HybridLayer(nn.Module):
    def __init__(self, config: DecoderConfig, index: int) -> None:
        super().__init__()
        self.input_layernorm = CenteredNorm(config.hidden_size, config.rms_norm_eps)
        if index in config.recurrent_layers:
            self.linear_attn = DeltaNet(config)
        else:
            self.self_attn = GatedAttention(config, index)
        self.post_attention_layernorm = CenteredNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor | Recurrent) -> Tensor:
        normed = self.input_layernorm(ops, x)
        if isinstance(cache, Recurrent):
            x = self.linear_attn(ops, normed, cache, residual=x)
        else:
            x = self.self_attn(ops, normed, rotary, cache, residual=x)
        return self.mlp.forward(ops, self.post_attention_layernorm(ops, x), residual=x)
