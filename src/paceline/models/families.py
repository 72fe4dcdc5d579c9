"""The families of target models, and the stored settings that only one of them has."""

import math
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from paceline.models.settings import Count, HeadWidth, Positive, Settings, StoredSettings

_MUSE_QUERY_SCALE = 3.87


class DeltaNetConfig(Settings):
    """The geometry of a gated delta net. Several value heads share a key head."""

    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    linear_key_head_dim: HeadWidth = 128
    linear_value_head_dim: HeadWidth = 128
    linear_conv_kernel_dim: Annotated[int, Field(ge=2, le=8)] = 4

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_key_heads is {self.linear_num_key_heads}, but should divide "
                f"linear_num_value_heads ({self.linear_num_value_heads})"
            )
        return self

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys and values."""
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.value_width


class HybridSettings(StoredSettings, DeltaNetConfig):
    """Qwen3.5 and its successors."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "linear_attention")
    PARTIAL_ROTARY: ClassVar[bool] = True

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    partial_rotary_factor: Positive | None = 0.25
    full_attention_interval: Count = 4
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] = "silu"

    def decoder_fields(self) -> dict[str, Any]:
        kinds = self._layer_types()
        geometry = {name: getattr(self, name) for name in DeltaNetConfig.model_fields}
        return super().decoder_fields() | {
            "family": "qwen3_5",
            "qk_norm": True,
            "recurrent_layers": tuple(
                index for index, kind in enumerate(kinds) if kind == "linear_attention"
            ),
            "delta_net": DeltaNetConfig(**geometry),
        }

    def _usual_layer_type(self, index: int) -> str:
        is_full = (index + 1) % self.full_attention_interval == 0
        return "full_attention" if is_full else "linear_attention"


class MuseSettings(StoredSettings):
    num_key_value_heads: Count | None = 2
    head_dim: Count | None = 128
    max_position_embeddings: Count | None = 131072
    hidden_activation: Literal["silu", "swish"] = "silu"
    use_sliding_window: bool = True
    sliding_window: int | None = 2048
    layer_rope_theta: list[float] | None = None  # 0 for a layer without positions
    rms_norm_eps: Positive = 1e-5
    post_norm_eps: Positive = 1e-8
    qk_scale_factor: Positive = _MUSE_QUERY_SCALE
    output_multiplier: Positive = 0.19611613513818404
    final_logit_softcapping: Positive = 20.0

    def decoder_fields(self) -> dict[str, Any]:
        fields = super().decoder_fields()
        # Early conversions stored the scale times sqrt(head_dim).
        scale, early = self.qk_scale_factor, _MUSE_QUERY_SCALE * math.sqrt(fields["head_dim"])
        return fields | {
            "family": "muse_glimmer",
            "unrotated_layers": self._unrotated_layers(fields["rope"].rope_theta),
            "query_scale": _MUSE_QUERY_SCALE if math.isclose(scale, early, rel_tol=1e-4) else scale,
            "rms_norm_eps": self.rms_norm_eps,
            "post_norm_eps": self.post_norm_eps,
            "logit_multiplier": self.output_multiplier,
            "logit_cap": self.final_logit_softcapping,
        }

    def _is_usually_global(self, index: int) -> bool:
        return (self.num_hidden_layers - 1 - index) % 4 == 0

    def _usual_layer_type(self, index: int) -> str:
        return "full_attention" if self._is_usually_global(index) else "sliding_attention"

    def _unrotated_layers(self, theta: float) -> tuple[int, ...]:
        layers, thetas = range(self.num_hidden_layers), self.layer_rope_theta
        if thetas is None:
            return tuple(filter(self._is_usually_global, layers))
        if len(thetas) != len(layers) or not set(thetas) <= {0, theta}:
            raise ValueError(
                f"layer_rope_theta should be 0 or rope_theta ({theta}) for each of "
                f"num_hidden_layers ({len(layers)})"
            )
        return tuple(index for index in layers if not thetas[index])


class Family(NamedTuple):
    architecture: str
    settings: type[StoredSettings] = StoredSettings
    multimodal: bool = False  # its language model's settings are under `text_config`


FAMILIES = {  # by model_type
    "llama": Family("LlamaForCausalLM"),
    "qwen2": Family("Qwen2ForCausalLM"),
    "qwen3": Family("Qwen3ForCausalLM"),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", HybridSettings),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", HybridSettings, multimodal=True),
    "muse_glimmer": Family("MuseGlimmerForConditionalGeneration", MuseSettings, multimodal=True),
}
