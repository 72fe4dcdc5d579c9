"""Writes the config.json of a new draft, sized to the target, the device and the time allowed."""

import math
from collections.abc import Collection
from typing import Any

import torch

from paceline.models.config import DecoderConfig
from paceline.models.dflash_config import DFlashConfig
from paceline.text.tokenizer import Tokenizer
from paceline.training import copying

_ARCHITECTURES = ("DFlash2DraftModel",)
_LONG_RUN_MINUTES = 120  # a further layer needs time to repay the steps that it slows
_TARGET_LAYERS_FOR_EACH = 6  # keeps the draft's pass small beside the target's
_MOST_KEY_HEADS = 8
_WINDOW = 2048
# So high that most of a head does not rotate, and can match a token at any distance.
_ROPE_THETA = 1e10


def new_draft_config(
    target: DecoderConfig, mask_token: int, device: torch.device, minutes: float | None
) -> dict[str, Any]:
    on_cpu = device.type == "cpu"
    long_run = minutes is not None and minutes >= _LONG_RUN_MINUTES
    affordable = 4 + long_run if on_cpu else 5
    layers = min(affordable, max(2, target.num_hidden_layers // _TARGET_LAYERS_FOR_EACH))
    # Each layer copies one more token, so many thin layers beat a few wide ones.
    width = target.hidden_size
    head_dim = min(target.head_dim, 64 if width < 2048 else 128, 2 * (width // 8))
    heads = max(copying.HEADS + 1, round(0.55 * width / head_dim))
    key_heads = min(heads, _MOST_KEY_HEADS)
    return {
        "architectures": list(_ARCHITECTURES),
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": width,
        "intermediate_size": 64 * math.ceil((0.66 if on_cpu else 1.5) * width / 64),
        "num_hidden_layers": layers,
        "num_attention_heads": heads - heads % key_heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_dim,
        "vocab_size": target.vocab_size,
        "num_target_layers": target.num_hidden_layers,
        "hidden_act": "silu",
        "attention_bias": False,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": target.max_position_embeddings,
        "rope_parameters": {"rope_type": "default", "rope_theta": _ROPE_THETA},
        "layer_types": ["sliding_attention"] * layers,
        "use_sliding_window": True,
        "sliding_window": _WINDOW,
        "max_window_layers": layers,
        "is_causal": True,
        "tie_word_embeddings": False,
        "dflash_config": {
            "block_size": 6 if on_cpu else 8,
            "mask_token_id": mask_token,
            "target_layer_ids": _taps(target.num_hidden_layers, on_cpu),
            **_second_generation_settings(target),
        },
    }


def has_copying_heads(config: DFlashConfig) -> bool:
    """Whether the draft began with `wire_copying`. No other draft has such a rotary base."""
    return config.rope.rope_theta == _ROPE_THETA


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


def _taps(layers: int, on_cpu: bool) -> list[int]:
    """Short of the last layer, whose output transformers gives only normalized."""
    depths = [0.04, copying.KEY_DEPTH, 0.75, 1] + [0.3] * (not on_cpu)
    return sorted({min(int(depth * layers), max(0, layers - 2)) for depth in depths})
