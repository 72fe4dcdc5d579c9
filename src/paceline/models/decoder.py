"""The Llama, Qwen2 and Qwen3 decoder."""

from collections.abc import Sequence

from torch import Tensor, nn

from paceline.backends.base import Ops
from paceline.models.config import DecoderConfig
from paceline.models.layers import MLP, Attention, Embedding, Linear, RMSNorm, Rotary


class SelfAttention(Attention):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        widths = {"q_proj": self.query_width, "k_proj": self.key_width, "v_proj": self.key_width}
        self.qkv_proj = Linear(config.hidden_size, widths, config.qkv_bias)

    def forward(
        self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor, residual: Tensor
    ) -> Tensor:
        queries, keys, values = self.qkv_proj.each(ops, x)
        self.write(ops, keys, values, rotary, cache)
        return self.read(ops, queries, rotary, cache, residual)


class DecoderLayer(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = SelfAttention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, ops: Ops, x: Tensor, rotary: Tensor, cache: Tensor) -> Tensor:
        x = self.self_attn(ops, self.input_layernorm(ops, x), rotary, cache, residual=x)
        return self.mlp.forward(ops, self.post_attention_layernorm(ops, x), residual=x)


class DecoderBody(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = Embedding(config)
        self.rotary = Rotary(config)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        self.model = DecoderBody(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)

    @property
    def embedding(self) -> Tensor:
        return self.model.embed_tokens.weight

    def forward(
        self, ops: Ops, cache: Sequence[Tensor], tap_layers: Sequence[int] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """What the head reads, for the output rows; and every row's residual after each tap."""
        x = ops.embed(self.embedding)
        rotary = self.model.rotary(ops)
        taps = {}
        for index, layer in enumerate(self.model.layers):
            x = layer(ops, x, rotary, cache[index])
            if index in tap_layers:
                taps[index] = x
        return self.model.norm(ops, ops.output_rows(x)), [taps[index] for index in tap_layers]
