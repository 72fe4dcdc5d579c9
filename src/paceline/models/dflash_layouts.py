"""The ways in which drafts' configs are published, each translated to `DFlashConfig`'s fields."""

from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt

from paceline.models.settings import GEOMETRY, Count, Settings, StoredSettings, only, refuse_unless

Layout = Literal["z-lab", "muse", "speculators"]
Fields = dict[str, Any]

_BLOCK = ("block_size", "mask_token_id")
_SECOND_GENERATION = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_FIRST_GENERATION = {
    "conv_kernel_size": 0,
    "conv_group_size": 0,
    "selector_rank": 0,
    "selector_top_k": 16,
}
# The settings that may stand inside z-lab's `dflash_config`, where they override the top level.
_NESTED = (
    *_BLOCK,
    *_SECOND_GENERATION,
    "target_layer_ids",
    "output_multiplier",
    "input_embedding_scale",
    "final_logit_softcapping",
)
# transformers' defaults, which are Muse-Glimmer-30B's. The vocabulary is the target's.
_MUSE_DEFAULTS = {
    "hidden_size": 6656,
    "intermediate_size": 19968,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 202048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "max_position_embeddings": 131072,
    "sliding_window": 2048,
    "mask_token_id": 201818,
    "target_layer_ids": (1, 13, 25, 37, 49),
}
_SPECULATORS_DEFAULTS = {
    "block_size": 8,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}


class _ZLab(StoredSettings):
    model_type: Literal["qwen3"] = "qwen3"
    architectures: list[Literal["DFlashDraftModel", "DFlash2DraftModel"]]  # type: ignore[assignment]
    dflash_config: dict[str, Any] | None = None


class _SecondGeneration(Settings):
    conv_kernel_size: Count
    conv_group_size: Count
    selector_rank: Count
    selector_top_k: Count


class _Speculators(Settings):
    speculators_model_type: Literal["dflash", "dflash2"]
    transformer_layer_config: dict[str, Any]
    # Indexes into the target's hidden states, of which number 0 is the embedding.
    aux_hidden_state_layer_ids: Annotated[
        list[Annotated[StrictInt, Field(ge=1)]], Field(min_length=1)
    ]
    draft_vocab_size: Count = 32000
    sample_from_anchor: bool = False
    sliding_window_non_causal: bool | None = None


class _SpeculatorsLayers(StoredSettings):
    model_type: Literal["llama", "qwen3"] = "qwen3"


def draft_fields(config: Fields, target_vocabulary: int | None) -> Fields:
    """Raises `ValueError` for a setting that is wrong or not implemented."""
    if "speculators_model_type" in config:
        return _speculators(config) | {"layout": "speculators"}
    if config.get("model_type") == "muse_glimmer_assistant":
        return _muse(config, target_vocabulary) | {"layout": "muse"}
    return _z_lab(config) | {"layout": "z-lab"}


def _z_lab(config: Fields) -> Fields:
    stored = _ZLab.model_validate(config)
    nested = stored.dflash_config or {}
    settings = config | only(nested, *_NESTED)
    sliding = stored.sliding_layers()
    return {
        **only(settings, *_NESTED, "num_target_layers"),
        **_layers(settings, stored),
        **_generation(settings, "DFlash2DraftModel" in stored.architectures),
        "windows": tuple(stored.window if slides else None for slides in sliding),
        # Unless the config says otherwise, sliding layers are causal and full ones not.
        "causal": tuple(
            slides if stored.is_causal is None else stored.is_causal for slides in sliding
        ),
    }


def _muse(config: Fields, target_vocabulary: int | None) -> Fields:
    given = {name: value for name, value in config.items() if value is not None}
    vocabulary = {"vocab_size": target_vocabulary} if target_vocabulary else {}
    qwen3 = {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 0}
    settings = _MUSE_DEFAULTS | vocabulary | given | qwen3
    stored = StoredSettings.model_validate(settings)
    refuse_unless(config, {"attention_bias": False, "is_causal": False})
    return {
        **only(settings, *_BLOCK, "target_layer_ids"),
        **_layers(settings, stored),
        **_generation(settings, is_dflash2=False),
        "windows": _inclusive_windows(stored),
        "causal": (False,) * stored.num_hidden_layers,
    }


def _speculators(config: Fields) -> Fields:
    outer = _Speculators.model_validate(config)
    layers = outer.transformer_layer_config
    if layers.get("model_type") == "llama":  # which has no switch for its window
        layers = {"sliding_window": None} | layers
        layers |= {"use_sliding_window": True, "max_window_layers": 2**31}
    stored = _SpeculatorsLayers.model_validate(layers)
    refuse_unless(config, {"target_hidden_size": stored.hidden_size})
    is_dflash2 = outer.speculators_model_type == "dflash2"
    non_causal = outer.sliding_window_non_causal
    non_causal = is_dflash2 if non_causal is None else non_causal
    settings, windows = _SPECULATORS_DEFAULTS | config, _inclusive_windows(stored)
    return {
        **only(settings, *_BLOCK),
        **_layers(layers, stored),
        **_generation(settings, is_dflash2),
        "qk_norm": True,  # the layers are Qwen3's, whichever family's config describes them
        "mlp_bias": False,
        "target_layer_ids": [index - 1 for index in outer.aux_hidden_state_layer_ids],
        "draft_vocab_size": outer.draft_vocab_size,
        "sample_from_anchor": outer.sample_from_anchor,
        "windows": windows,
        "causal": tuple(window is not None and not non_causal for window in windows),
    }


def _layers(settings: Fields, stored: StoredSettings) -> Fields:
    return only(settings, *GEOMETRY) | stored.layer_fields()


def _generation(settings: Fields, is_dflash2: bool) -> Fields:
    if is_dflash2:
        return _SecondGeneration.model_validate(settings).model_dump() | {"is_dflash2": True}
    return _FIRST_GENERATION | {"is_dflash2": False}


def _inclusive_windows(stored: StoredSettings) -> tuple[int | None, ...]:
    """For layouts in which a key exactly `sliding_window` positions back is still seen."""
    window = stored.window and stored.window + 1
    return tuple(window if slides else None for slides in stored.sliding_layers())
