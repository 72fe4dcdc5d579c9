"""A config.json as it is stored, and how its settings resolve.

A setting that affects the computation is either implemented or refused. Other metadata is ignored.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, model_validator

Count = Annotated[int, Field(gt=0, lt=2**31)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
LayerCount = Annotated[int, Field(gt=0, le=4096)]
HeadWidth = Annotated[int, Field(gt=0, le=256, multiple_of=8)]

# The fields of a `LayerConfig` that a config.json gives just as they are.
GEOMETRY = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "vocab_size",
    "rms_norm_eps",
)


class Settings(BaseModel):
    """Frozen, finite and strictly typed: neither `true` nor "1" passes for a number."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, defer_build=True)


class RopeConfig(Settings):
    """Rotary position embeddings, in the half-split layout."""

    rope_type: Literal["default", "llama3"] = "default"
    rope_theta: Positive = 10000.0
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = (
        1.0  # the part of a head that turns
    )
    frequency_divisors: list[Positive] | None = None  # one a pair: how GGUF stores any scaling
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

    def width(self, head_dim: int) -> int:
        """How many of a head's dimensions turn."""
        return int(head_dim * self.partial_rotary_factor)

    def inverse_frequencies(self, head_dim: int) -> torch.Tensor:
        """Return each pair's angle for one position: float32 [pairs], on the CPU."""
        width = self.width(head_dim)
        exponents = torch.arange(0, width, 2, dtype=torch.float32, device="cpu") / width
        frequencies: torch.Tensor = 1.0 / self.rope_theta**exponents
        if self.frequency_divisors is not None:
            frequencies /= torch.tensor(self.frequency_divisors, device="cpu")
        if self.rope_type == "default":
            return frequencies
        # Pairs that turn often within the original context keep their frequency, those that
        # turn seldom are slowed by `factor`, and those between are blended.
        turns = self.original_max_position_embeddings / (2 * math.pi / frequencies)
        band = self.high_freq_factor - self.low_freq_factor
        kept = ((turns - self.low_freq_factor) / band).clamp(0, 1)
        return (1 - kept) * frequencies / self.factor + kept * frequencies


class StoredSettings(Settings):
    """The settings of a config.json that need resolving, with transformers' defaults."""

    LAYER_TYPES: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    PARTIAL_ROTARY: ClassVar[bool] = False

    model_type: str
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
    layer_types: list[str] | None = None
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

    def decoder_fields(self) -> dict[str, Any]:
        """Return the same for a target's `DecoderConfig`."""
        sliding = self.sliding_layers()
        if any(sliding) and (self.window is None or self.model_type == "llama"):
            raise ValueError(
                "use_sliding_window or layer_types asks for sliding layers, but this model has "
                "no sliding_window"
            )
        windows = tuple(self.window if slides else None for slides in sliding)
        return self.layer_fields() | {"windows": windows}

    @property
    def window(self) -> int | None:
        """How far a sliding layer sees."""
        window = self.sliding_window if self.use_sliding_window else None
        if window is not None and window <= 0:
            raise ValueError(f"sliding_window is {window}, but should be greater than 0")
        return window

    def sliding_layers(self) -> list[bool]:
        """Tell for each layer whether it is of the sliding type."""
        return [kind == "sliding_attention" for kind in self._layer_types()]

    def _usual_layer_type(self, index: int) -> str:
        slides = self.window is not None and index >= self.max_window_layers
        return "sliding_attention" if slides else "full_attention"

    def _layer_types(self) -> list[str]:
        layers = self.num_hidden_layers
        if self.layer_types is None:
            return [self._usual_layer_type(index) for index in range(layers)]
        for kind in self.layer_types:
            if kind not in self.LAYER_TYPES:
                raise ValueError(
                    f"layer_types has {kind!r}, but should have only "
                    f"{' and '.join(self.LAYER_TYPES)}"
                )
        if len(self.layer_types) != layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries, but should have one for each "
                f"of num_hidden_layers ({layers})"
            )
        return self.layer_types

    def _rope(self, context: int) -> RopeConfig:
        nested = self.rope_scaling or self.rope_parameters or {}
        if any(isinstance(value, dict) for value in nested.values()):
            raise ValueError("rope_parameters differ by layer type, which is not supported")
        settings = {
            "rope_type": nested.get("type", "default"),
            "rope_theta": self.rope_theta,
            "partial_rotary_factor": self.partial_rotary_factor or 1.0,
            "original_max_position_embeddings": context,
            **{name: value for name, value in nested.items() if value is not None},
        }
        if not self.PARTIAL_ROTARY:
            refuse_unless(settings, {"partial_rotary_factor": 1.0})
        return RopeConfig.model_validate(settings)


def only(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: settings[name] for name in names if name in settings}


def refuse_unless(settings: Mapping[str, Any], neutral: Mapping[str, object]) -> None:
    """Accept settings that are not implemented only where they would change nothing."""
    for name, allowed in neutral.items():
        value = settings.get(name)
        same = value == allowed and isinstance(value, bool) == isinstance(allowed, bool)
        if value is not None and not same:
            raise ValueError(f"{name} is {value!r}, but only {allowed!r} is supported")
