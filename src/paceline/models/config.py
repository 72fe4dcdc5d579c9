"""Typed configs of the models, with every setting resolved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import ValidationError, model_validator

from paceline.checkpoint.layout import CONFIG, is_dflash
from paceline.errors import CheckpointError, PacelineError, describe
from paceline.models.families import FAMILIES, DeltaNetConfig, Family
from paceline.models.settings import (
    GEOMETRY,
    Count,
    HeadWidth,
    Index,
    LayerCount,
    Positive,
    RopeConfig,
    Settings,
    only,
    refuse_unless,
)


class LayerConfig(Settings):
    """The geometry of a stack of transformer layers, a target's or a draft's."""

    hidden_size: Count
    intermediate_size: Count
    num_hidden_layers: LayerCount
    num_attention_heads: Count
    num_key_value_heads: Count
    head_dim: HeadWidth
    vocab_size: Count
    rms_norm_eps: Positive = 1e-6
    max_position_embeddings: Count
    rope: RopeConfig
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    windows: tuple[Count | None, ...]  # how far each layer sees; None for all the way
    recurrent_layers: tuple[Index, ...] = ()  # these have a delta net in place of attention
    delta_net: DeltaNetConfig | None = None

    @property
    def is_recurrent(self) -> bool:
        return bool(self.recurrent_layers)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"num_key_value_heads is {self.num_key_value_heads}, but should divide "
                f"num_attention_heads ({self.num_attention_heads})"
            )
        width, divisors = self.rope.width(self.head_dim), self.rope.frequency_divisors
        if width == 0 or width % 2:
            raise ValueError(
                f"partial_rotary_factor is {self.rope.partial_rotary_factor}, but should leave "
                f"an even number of head_dim ({self.head_dim})"
            )
        if divisors is not None and len(divisors) != width // 2:
            raise ValueError(
                f"frequency_divisors has {len(divisors)} entries, but should have {width // 2}"
            )
        return self


class DecoderConfig(LayerConfig):
    """A language model. Llama, Qwen2 and Qwen3 are of the "plain" family."""

    family: Literal["plain", "qwen3_5", "muse_glimmer"] = "plain"
    tie_word_embeddings: bool = False
    unrotated_layers: tuple[Index, ...] = ()
    query_scale: Positive = 1.0  # on top of 1 / sqrt(head_dim)
    post_norm_eps: Positive = 1e-8  # of the norms after a sublayer
    logit_multiplier: Positive = 1.0
    logit_cap: Positive | None = None

    @classmethod
    def parse(cls, config: dict[str, Any], source: str) -> Self:
        """Read a config.json. `source` names the checkpoint in errors."""
        if is_dflash(config):
            raise CheckpointError(
                f"{source} is a DFlash draft, which cannot run alone. Give the model that it "
                f"was trained for as the model, and {source} as the draft (--draft)."
            )
        family = _family(config, source)
        with reading_config(source, CheckpointError):
            if family.multimodal and not isinstance(config.get("text_config"), dict):
                raise ValueError("text_config is missing, and is required")
            text = text_settings(config) if family.multimodal else config
            refuse_unless(text, {"is_causal": True})
            fields = family.settings.model_validate(text).decoder_fields()
            return cls.model_validate(only(text, *GEOMETRY, "tie_word_embeddings") | fields)


def text_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A config.json, with its language model's settings at the top even if it is multimodal."""
    text = config.get("text_config")
    if not isinstance(text, dict):
        return config
    tied = {"tie_word_embeddings": True} if config.get("tie_word_embeddings") is True else {}
    return config | text | tied


@contextmanager
def reading_config(source: str, refusal: type[PacelineError]) -> Iterator[None]:
    """Report a `ValueError` in the body as a `refusal`."""
    try:
        yield
    except ValueError as error:
        cause = describe(error) if isinstance(error, ValidationError) else str(error)
        raise refusal(
            f"Cannot use {source}: {cause}. Correct its {CONFIG} if that is a mistake; "
            "otherwise choose another checkpoint."
        ) from error


def _family(config: dict[str, Any], source: str) -> Family:
    kind, named = config.get("model_type"), config.get("architectures")
    family = FAMILIES.get(str(kind))
    # A model that has lost its vision tower may keep the architecture's name.
    whole = FAMILIES.get(str(kind).removesuffix("_text"))
    if family is None or named not in (None, *([f.architecture] for f in (family, whole) if f)):
        what = "a mixture of experts, which is" if "moe" in str(kind) else "which is"
        supported = ", ".join(family.architecture for family in FAMILIES.values())
        raise CheckpointError(
            f"{source} has model_type {kind!r} and architectures {named!r}, {what} not "
            f"supported. Choose a model of one of these: {supported}."
        )
    return family
