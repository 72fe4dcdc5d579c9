"""The typed config of a DFlash or DFlash2 draft, in z-lab's nested and flat layouts.

A wrong draft setting never changes the output, only the speed, so nothing here is guessed.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from paceline.checkpoint.layout import is_dflash
from paceline.errors import DraftError
from paceline.models.config import (
    Count,
    DecoderConfig,
    Index,
    LayerConfig,
    Positive,
    Settings,
    StoredSettings,
    reading_config,
    refuse_unless,
)

__all__ = ["DFlashConfig", "is_dflash"]

# The settings that may stand inside `dflash_config`, where they override the top level.
_NESTED = (
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "output_multiplier",
    "input_embedding_scale",
    "final_logit_softcapping",
    "conv_kernel_size",
    "conv_group_size",
    "selector_rank",
    "selector_top_k",
)
_FIRST_GENERATION = {
    "conv_kernel_size": 0,
    "conv_group_size": 0,
    "selector_rank": 0,
    "selector_top_k": 16,
}


def _keeps_order(multiplier: float) -> float:
    if multiplier <= 0:
        raise ValueError(
            "it should be greater than 0 (1.0 changes nothing), because zero erases the order "
            "of the draft's candidates and a negative value reverses it"
        )
    return multiplier


def _cap_or_none(cap: float | None) -> float | None:
    return cap if cap is not None and cap > 0 else None


class _StoredDraft(StoredSettings):
    model_type: Literal["qwen3"] = "qwen3"
    architectures: list[Literal["DFlashDraftModel", "DFlash2DraftModel"]]  # type: ignore[assignment]
    dflash_config: dict[str, Any] | None = None


class _SecondGeneration(Settings):
    conv_kernel_size: Count
    conv_group_size: Count
    selector_rank: Count
    selector_top_k: Count


class DFlashConfig(LayerConfig):
    """A draft of either generation. Its layers are Qwen3's, whatever the target is."""

    block_size: Annotated[int, Field(ge=2, le=64)] = 16  # includes the anchor
    mask_token_id: Index
    # Layer i stands for the residual stream after the target's zero-based layer i.
    target_layer_ids: Annotated[tuple[StrictInt, ...], Field(strict=False, min_length=1)]
    num_target_layers: Count | None = None
    output_multiplier: Annotated[float, AfterValidator(_keeps_order)] = 1.0
    input_embedding_scale: Positive = 1.0
    final_logit_softcapping: Annotated[float | None, AfterValidator(_cap_or_none)] = None
    causal: tuple[bool, ...]  # for each layer
    is_dflash2: bool
    conv_kernel_size: Index
    conv_group_size: Index
    selector_rank: Index
    selector_top_k: Count

    @classmethod
    def parse(cls, config: dict[str, Any], source: str) -> Self:
        """Read a draft's config.json. `source` names the checkpoint in errors."""
        if "speculators_model_type" in config:
            raise DraftError(
                f"{source} is in the speculators layout (speculators_model_type is "
                f"{config['speculators_model_type']!r}), which is not supported. Use a draft "
                "in z-lab's layout."
            )
        with reading_config(config, source, DraftError):
            stored = _StoredDraft.model_validate(config)
            nested = stored.dflash_config or {}
            settings = config | {name: nested[name] for name in _NESTED if name in nested}
            is_dflash2 = "DFlash2DraftModel" in stored.architectures
            if is_dflash2:
                _SecondGeneration.model_validate(settings)
            else:
                settings |= _FIRST_GENERATION
            sliding = stored.sliding_layers()
            resolved = {
                "is_dflash2": is_dflash2,
                "windows": tuple(stored.window if slides else None for slides in sliding),
                # Unless the config says otherwise, sliding layers are causal and full ones not.
                "causal": tuple(
                    slides if stored.is_causal is None else stored.is_causal for slides in sliding
                ),
            }
            draft = cls.model_validate(settings | stored.layer_fields() | resolved)
            for level in (config, nested):
                refuse_unless(level, draft._neutral_extras(stored.window))
            return draft

    def check_fits(self, target: DecoderConfig, source: str) -> None:
        """Refuse a target that this draft, named `source`, cannot have been trained for."""
        layers = target.num_hidden_layers
        sizes = {
            "width (hidden_size)": (self.hidden_size, target.hidden_size),
            "vocabulary (vocab_size)": (self.vocab_size, target.vocab_size),
            "target layer count (num_target_layers)": (self.num_target_layers or layers, layers),
        }
        mismatches = [
            f"its {name} is {ours}, but the target's is {theirs}"
            for name, (ours, theirs) in sizes.items()
            if ours != theirs
        ]
        if max(self.target_layer_ids) >= layers:
            mismatches.append(
                f"its target_layer_ids are {list(self.target_layer_ids)}, but the target's "
                f"layers are 0 to {layers - 1}"
            )
        if mismatches:
            raise DraftError(
                f"The draft {source} does not fit this model: {'; '.join(mismatches)}. "
                "Use a draft that was trained for this model, or the draft 'none'."
            )

    @model_validator(mode="after")
    def _check_ranges(self) -> Self:
        if min(self.target_layer_ids) < 0:
            raise ValueError(
                f"target_layer_ids is {list(self.target_layer_ids)}, but none should be negative"
            )
        if self.mask_token_id >= self.vocab_size:
            raise ValueError(
                f"mask_token_id is {self.mask_token_id}, but should be less than vocab_size "
                f"({self.vocab_size})"
            )
        if self.is_dflash2 and self.selector_top_k > self.vocab_size:
            raise ValueError(
                f"selector_top_k is {self.selector_top_k}, but should be at most vocab_size "
                f"({self.vocab_size})"
            )
        if self.is_dflash2 and self.hidden_size % self.conv_group_size:
            raise ValueError(
                f"conv_group_size is {self.conv_group_size}, but should divide hidden_size "
                f"({self.hidden_size})"
            )
        return self

    def _neutral_extras(self, window: int | None) -> dict[str, object]:
        """The settings that only vLLM implements, each at the value where it agrees with us."""
        return {
            "causal": self.causal[0] if len(set(self.causal)) == 1 else None,
            "use_swa": False,
            "swa_window_size": window,
            "attention_sink_bias": False,
            "attention_value_scale": 1.0,
            "sample_from_anchor": False,
            "is_neox_style": True,
            "logit_scale": 1.0,
            "target_hidden_size": self.hidden_size,
            "draft_vocab_size": self.vocab_size,
            "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in self.target_layer_ids],
        }
