"""Undoes llama.cpp's conversion of a model: its config, and its tensors' names and layouts."""

import re
from collections.abc import Mapping
from typing import Any

from paceline.checkpoint.gguf.families import FAMILIES
from paceline.checkpoint.gguf.header import Entry, Metadata
from paceline.checkpoint.gguf.tensors import Change, check_main_type, describe_tensor
from paceline.checkpoint.stored import StoredTensor

_EMBEDDING, _HEAD, _ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_OUTSIDE_LAYERS = {
    _EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    _HEAD: "lm_head.weight",
}
_MODULES: dict[str, str | None] = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_PARAMETERS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_MOST_LAYERS = 4096


def read_config(metadata: Metadata, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The config.json that the model had, as far as it affects the computation."""
    family = metadata.require("general.architecture", str)
    if family not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise metadata.unsupported(f"the architecture {family!r:.60}", f" (these are: {known})")
    _refuse_extensions(metadata, family)
    if _EMBEDDING not in entries:
        raise metadata.damaged(f"{_EMBEDDING} is missing")

    def count(key: str, default: int | None = None) -> int:
        return metadata.count(f"{family}.{key}", default)

    hidden, heads = count("embedding_length"), count("attention.head_count")
    head_dim = count("attention.key_length", hidden // heads)
    layers = count("block_count") - (metadata.get(f"{family}.nextn_predict_layers", int) or 0)
    if not 0 < layers <= _MOST_LAYERS:
        raise metadata.damaged(f"it has {layers} layers")
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": metadata.get(f"{family}.rope.freq_base", float) or 10000.0,
        "partial_rotary_factor": count("rope.dimension_count", head_dim) / head_dim,
    }
    if _ROPE_DIVISORS in entries:  # all that is left of Llama 3's scaling
        if entries[_ROPE_DIVISORS].shape != (min(head_dim, 1024) // 2,):
            raise metadata.damaged(f"{_ROPE_DIVISORS} does not fit heads of {head_dim}")
        divisors = describe_tensor(_ROPE_DIVISORS, entries[_ROPE_DIVISORS], Change())
        rope["frequency_divisors"] = divisors.read().tolist()
    config = {
        "model_type": FAMILIES[family].model_type,
        "architectures": [FAMILIES[family].architecture],
        "vocab_size": entries[_EMBEDDING].shape[0],
        "hidden_size": hidden,
        "intermediate_size": count("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": count("context_length"),
        "rms_norm_eps": metadata.require(f"{family}.attention.layer_norm_rms_epsilon", float),
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_output.bias" in entries,
        "mlp_bias": "blk.0.ffn_down.bias" in entries,
        "tie_word_embeddings": _HEAD not in entries,
    }
    return config | FAMILIES[family].settings(metadata, entries, config)


def original_tensors(
    metadata: Metadata, entries: Mapping[str, Entry], config: dict[str, Any]
) -> dict[str, StoredTensor]:
    """By their original names. An unknown tensor keeps its own, and will be found surplus."""
    family = metadata.require("general.architecture", str)
    predictors = range(config["num_hidden_layers"], metadata.count(f"{family}.block_count"))
    changes = FAMILIES[family].changes(config)
    in_layers = _PARAMETERS | {
        f"{theirs}.{kind}": ours and f"{ours}.{kind}"
        for theirs, ours in {**_MODULES, **FAMILIES[family].modules}.items()
        for kind in ("weight", "bias")
    }
    check_main_type([entry for name, entry in entries.items() if name not in _OUTSIDE_LAYERS])
    tensors: dict[str, StoredTensor] = {}
    for name, entry in entries.items():
        original, kind = _OUTSIDE_LAYERS.get(name, name), name
        if name == _ROPE_DIVISORS:
            continue
        if match := _LAYER.fullmatch(name):
            layer, kind = int(match[1]), match[2]
            # Multi-token prediction is not used, and some tensors have become settings.
            if layer in predictors or not in_layers.get(kind, kind):
                continue
            if kind in in_layers:
                original = f"model.layers.{layer}.{in_layers[kind]}"
        if original in tensors:
            raise metadata.damaged(f"two tensors stand for {original:.80}")
        tensors[original] = describe_tensor(name, entry, changes.get(kind, Change()))
    return tensors


def _refuse_extensions(metadata: Metadata, family: str) -> None:
    neutral = {
        "expert_count": 0,
        "pooling_type": 0,
        "attention.causal": True,
        "rope.scaling.type": "none",
        "rope.scale_linear": 1.0,
    }
    if f"{family}.rope.scaling.type" not in metadata.values:  # a factor alone means "linear"
        neutral["rope.scaling.factor"] = 1.0
    for key, allowed in neutral.items():
        value = metadata.values.get(f"{family}.{key}", allowed)
        if value != allowed:
            raise metadata.unsupported(f"{family}.{key} {value!r:.60}")
