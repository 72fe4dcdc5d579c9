"""Writes the config.json of a new draft, sized to the target, the device and the time allowed."""

import math
from collections.abc import Collection
from typing import Any

import torch

from paceline.models.config import DecoderConfig
from paceline.text.tokenizer import Tokenizer

_ARCHITECTURES = ("DFlash2DraftModel",)
_LONG_RUN_MINUTES = 120  # a further layer needs time to repay the steps that it slows
_TARGET_LAYERS_FOR_EACH = 6  # keeps the draft's pass small beside the target's
_MOST_KEY_HEADS = 8
_WINDOW = 1024


def new_draft_config(
    target: DecoderConfig, mask_token: int, device: torch.device, minutes: float | None
) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    long_run = minutes is not None and minutes >= _LONG_RUN_MINUTES
    affordable = 2 + long_run if on_cpu else 3 + 2 * long_run
    layers = min(affordable, max(2, target.num_hidden_layers // _TARGET_LAYERS_FOR_EACH))
    # All that the draft learns of the context passes through its values, so they are wide.
    heads = max(2, 2 * target.hidden_size // (3 * target.head_dim))
    key_heads = min(heads, _MOST_KEY_HEADS)
    return {
        "architectures": list(_ARCHITECTURES),
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": target.hidden_size,
        "intermediate_size": 64 * math.ceil(1.5 * target.hidden_size / 64),
        "num_hidden_layers": layers,
        "num_attention_heads": heads - heads % key_heads,
        "num_key_value_heads": key_heads,
        "head_dim": target.head_dim,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_hidden_layers,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_position_embeddings,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": _WINDOW,
        "max_window_layers": layers,
        "is_causal": False,
        "tie_word_embeddings": False,
        "dflash_config": {
            "block_size": 6 if on_cpu else 8,
            "mask_token_id": mask_token,
            "target_layer_ids": _taps(target.num_hidden_layers, 4 if on_cpu else 5),
            **_second_generation_settings(target),
        },
    }


def as_second_generation(config: dict[str, Any], target: DecoderConfig) -> dict[str, Any]:
    """An existing draft's config, with convolutions and a selector if it had none."""
    # `auto_map` names code that is not copied along, and the weights are saved in BF16.
    kept = {key: value for key, value in config.items() if key not in ("auto_map", "torch_dtype")}
    if tuple(config["architectures"]) != _ARCHITECTURES:
        nested = (config.get("dflash_config") or {}) | _second_generation_settings(target)
        kept |= {"architectures": list(_ARCHITECTURES), "dflash_config": nested}
    return kept | {"dtype": "bfloat16"}


def choose_mask_token(tokenizer: Tokenizer, vocab_size: int, in_use: Collection[int]) -> int:
    """The last special token that conversations do not use, or else the last token of all."""
    for token in sorted(tokenizer.vocabulary().values(), reverse=True):
        if token < vocab_size and token not in in_use and not tokenizer.token_bytes(token):
            return token
    return vocab_size - 1


def _second_generation_settings(target: DecoderConfig) -> dict[str, int]:
    return {
        "conv_kernel_size": 2,
        "conv_group_size": math.gcd(16, target.hidden_size),
        "selector_rank": 32 * math.ceil(target.hidden_size / 1024),
        "selector_top_k": min(16, target.vocab_size),
    }


def _taps(layers: int, count: int) -> list[int]:
    """Evenly spread, short of the last layer, whose output transformers gives only normalized."""
    last = max(0, layers - 2)
    first = 1 if last >= count else 0
    return sorted({round(first + (last - first) * tap / (count - 1)) for tap in range(count)})
