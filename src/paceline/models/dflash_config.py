"""The typed config of a DFlash or DFlash2 draft, whatever layout it is published in.

A wrong draft setting never changes the output, only the speed, so nothing here is guessed.
"""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, StrictInt, model_validator

from paceline.errors import DraftError
from paceline.models.config import DecoderConfig, LayerConfig, reading_config
from paceline.models.dflash_layouts import Layout, draft_fields
from paceline.models.settings import Count, Index, Positive, refuse_unless


def _keeps_order(multiplier: float) -> float:
    if multiplier <= 0:
        raise ValueError(
            "it should be greater than 0 (1.0 changes nothing), because zero erases the order "
            "of the draft's candidates and a negative value reverses it"
        )
    return multiplier


def _cap_or_none(cap: float | None) -> float | None:
    return cap if cap is not None and cap > 0 else None


class DFlashConfig(LayerConfig):
    """A draft of either generation. Its layers are Qwen3's, whatever the target is."""

    layout: Layout
    block_size: Annotated[int, Field(ge=2, le=64)] = 16  # includes the anchor
    mask_token_id: Index
    # Layer i stands for the residual stream after the target's zero-based layer i.
    target_layer_ids: Annotated[tuple[StrictInt, ...], Field(strict=False, min_length=1)]
    num_target_layers: Count | None = None
    output_multiplier: Annotated[float, AfterValidator(_keeps_order)] = 1.0
    input_embedding_scale: Positive = 1.0
    final_logit_softcapping: Annotated[float | None, AfterValidator(_cap_or_none)] = None
    causal: tuple[bool, ...]  # for each layer
    sample_from_anchor: bool = False  # each row guesses the token after it, the anchor's too
    draft_vocab_size: Count | None = None  # the rows of its own head, if it names a number
    is_dflash2: bool
    conv_kernel_size: Index
    conv_group_size: Index
    selector_rank: Index
    selector_top_k: Count

    @classmethod
    def parse(
        cls, config: dict[str, Any], source: str, target: DecoderConfig | None = None
    ) -> Self:
        """Read a draft's config.json, and refuse it if it does not fit a given `target`.

        `source` names the checkpoint in errors.
        """
        with reading_config(source, DraftError):
            draft = cls.model_validate(draft_fields(config, target.vocab_size if target else None))
            if draft.layout == "z-lab":
                for level in (config, config.get("dflash_config") or {}):
                    refuse_unless(level, draft._neutral_extras())
        if target:
            draft.check_fits(target, source)
        return draft

    @property
    def first_guessing_row(self) -> int:
        """The row of a block that guesses the token after the anchor."""
        return 0 if self.sample_from_anchor else 1

    @property
    def head_size(self) -> int:
        """How many tokens it can guess."""
        return self.draft_vocab_size or self.vocab_size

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
        if self.head_size > self.vocab_size or (
            self.is_dflash2 and self.head_size < self.vocab_size
        ):
            raise ValueError(
                f"draft_vocab_size is {self.head_size}, but should be "
                f"{'' if self.is_dflash2 else 'at most '}vocab_size ({self.vocab_size})"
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

    def _neutral_extras(self) -> dict[str, object]:
        """vLLM's additions to z-lab's layout, each at the value where it changes nothing."""
        return {
            "causal": self.causal[0] if len(set(self.causal)) == 1 else None,
            "use_swa": False,
            "swa_window_size": next(filter(None, self.windows), None),
            "attention_sink_bias": False,
            "attention_value_scale": 1.0,
            "sample_from_anchor": False,
            "is_neox_style": True,
            "logit_scale": 1.0,
            "target_hidden_size": self.hidden_size,
            "draft_vocab_size": self.vocab_size,
            "eagle_aux_hidden_state_layer_ids": [layer + 1 for layer in self.target_layer_ids],
        }
