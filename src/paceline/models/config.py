"""Typed configs of the target models.

A setting that affects the computation is either implemented or refused. Other metadata is ignored.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from paceline.checkpoint.layout import CONFIG, is_dflash
from paceline.errors import CheckpointError, PacelineError, describe

Count = Annotated[int, Field(gt=0, lt=2**31)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
LayerCount = Annotated[int, Field(gt=0, le=4096)]
LayerType = Literal["full_attention", "sliding_attention"]

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}


class Settings(BaseModel):
    """Frozen, finite and strictly typed: neither `true` nor "1" passes for a number."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class RopeConfig(Settings):
    """Rotary position embeddings over the whole head, in the half-split layout."""

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: Positive = 10000.0
    # Llama 3's scaling; the default type ignores these.
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Count = 8192

    @model_validator(mode="after")
    def _check_scaling(self) -> Self:
        if self.rope_type == "llama3":
            for name in ("factor", "low_freq_factor", "high_freq_factor"):
                if name not in self.model_fields_set:
                    raise ValueError(f"{name} is missing, and llama3 RoPE scaling requires it")
            if self.high_freq_factor <= self.low_freq_factor:
                raise ValueError(
                    f"high_freq_factor is {self.high_freq_factor}, but should be greater than "
                    f"low_freq_factor ({self.low_freq_factor})"
                )
        return self

    def inverse_frequencies(self, head_dim: int) -> torch.Tensor:
        """Return each pair's angle for one position: float32 [head_dim / 2], on the CPU."""
        exponents = torch.arange(0, head_dim, 2, dtype=torch.float32, device="cpu") / head_dim
        frequencies: torch.Tensor = 1.0 / self.rope_theta**exponents
        if self.rope_type == "default":
            return frequencies
        # Pairs that turn often within the original context keep their frequency, those that
        # turn seldom are slowed by `factor`, and those between are blended.
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = self.high_freq_factor - self.low_freq_factor
        kept = ((turns - self.low_freq_factor) / band).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class LayerConfig(Settings):
    """The geometry of a stack of transformer layers, a target's or a draft's."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: Annotated[int, Field(gt=0, le=256, multiple_of=8)]
    vocab_size: Count
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Count
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[Count | None, ...]  # how far each layer sees; None for all the way

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads is {self.num_key_value_heads}, but should divide "
                f"num_attention_heads ({self.num_attention_heads})"
            )
        return self


class StoredSettings(Settings):
    """The settings of a config.json that need resolving, with transformers' defaults."""

    model_type: Literal["llama", "qwen2", "qwen3"]
    architectures: list[str] | None = None
    hidden_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Positive = 10000.0
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Positive | None = None
    use_sliding_window: bool = False
    sliding_window: int | None = 4096
    max_window_layers: Index = 28
    layer_types: list[LayerType] | None = None
    is_causal: bool | None = None

    def layer_fields(self) -> dict[str, Any]:
        """Return those fields of `LayerConfig` that depend on the family or on each other."""
        family = self.model_type
        head_dim = 128 if family == "qwen3" else self.hidden_size // self.num_attention_heads
        context = self.max_position_embeddings or (2048 if family == "llama" else 32768)
        return {
            "num_key_value_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or head_dim,
            "max_position_embeddings": context,
            "rope": self._rope(context),
            "qkv_bias": family == "qwen2" or self.attention_bias,
            "output_bias": family != "qwen2" and self.attention_bias,
            "mlp_bias": family == "llama" and self.mlp_bias,
            "qk_norm": family == "qwen3",
            "windows": (None,) * self.num_hidden_layers,
        }

    @property
    def window(self) -> int | None:
        """How far a sliding layer sees."""
        window = self.sliding_window if self.use_sliding_window else None
        if window is not None and window <= 0:
            raise ValueError(f"sliding_window is {window}, but should be greater than 0")
        return window

    def sliding_layers(self) -> list[bool]:
        """Tell for each layer whether it is of the sliding type."""
        layers = self.num_hidden_layers
        if self.layer_types is None:
            return [self.window is not None and i >= self.max_window_layers for i in range(layers)]
        if len(self.layer_types) != layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, but should have one for each "
                f"of num_hidden_layers ({layers})"
            )
        return [kind == "sliding_attention" for kind in self.layer_types]

    def _rope(self, context: int) -> RopeConfig:
        nested = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in nested.values()):
            raise ValueError("rope_parameters differ by layer type, which is not supported")
        settings = {
            "rope_type": nested.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor,
            "original_max_position_embeddings": context,
            **nested,
        }
        refuse_unless(settings, {"partial_rotary_factor": 1.0})
        return RopeConfig.model_validate(settings)


class DecoderConfig(LayerConfig):
    """A Llama, Qwen2 or Qwen3 language model."""

    tie_word_embeddings: bool = False

    @classmethod
    def parse(cls, config: dict[str, Any], source: str) -> Self:
        """Read a config.json. `source` names the checkpoint in errors."""
        if is_dflash(config):
            raise CheckpointError(
                f"{source} is a DFlash draft, which cannot run alone. Give the model that it "
                f"was trained for as the model, and {source} as the draft (--draft)."
            )
        _check_architecture(config, source)
        with reading_config(config, source, CheckpointError):
            stored = StoredSettings.model_validate(config)
            refuse_unless(config, {"is_causal": True})
            if any(stored.sliding_layers()):
                raise ValueError(
                    f"use_sliding_window or layer_types turns on a sliding_window of "
                    f"{stored.sliding_window}, but a target's layers should all be full_attention"
                )
            return cls.model_validate(config | stored.layer_fields())


@contextmanager
def reading_config(
    config: Mapping[str, Any], source: str, refusal: type[PacelineError]
) -> Iterator[None]:
    """Refuse quantized checkpoints, and report a `ValueError` in the body as a `refusal`."""
    if config.get("quantization_config") is not None:
        raise refusal(
            f"{source} is already quantized (its {CONFIG} has a quantization_config), which is "
            "not supported. Use the BF16 or FP16 original, with quantization q8_0 or q4_0."
        )
    try:
        yield
    except ValueError as error:
        cause = describe(error) if isinstance(error, ValidationError) else str(error)
        raise refusal(
            f"Cannot use {source}: {cause}. Correct its {CONFIG} if that is a mistake; "
            "otherwise choose another checkpoint."
        ) from error


def refuse_unless(settings: Mapping[str, Any], neutral: Mapping[str, object]) -> None:
    """Accept settings that are not implemented only where they would change nothing."""
    for name, allowed in neutral.items():
        value = settings.get(name)
        same = value == allowed and isinstance(value, bool) == isinstance(allowed, bool)
        if value is not None and not same:
            raise ValueError(f"{name} is {value!r}, but only {allowed!r} is supported")


def _check_architecture(config: dict[str, Any], source: str) -> None:
    family, named = config.get("model_type"), config.get("architectures")
    supported = _ARCHITECTURES.get(str(family))
    if supported is None or named not in (None, [supported]):
        raise CheckpointError(
            f"{source} has model_type {family!r} and architectures {named!r}, which is not "
            f"supported. Choose a model of one of these: {', '.join(_ARCHITECTURES.values())}."
        )
