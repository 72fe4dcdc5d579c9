"""Undoes llama.cpp's conversion of a model: its config, and its tensors' names and layouts."""

import re
from collections.abc import Mapping
from typing import Any

from paceline.checkpoint.gguf.header import Entry, Metadata
from paceline.checkpoint.gguf.tensors import Change, Shuffle, describe_tensor
from paceline.checkpoint.stored import StoredTensor

_FAMILIES = {  # model_type, architecture
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen35": ("qwen3_5_text", "Qwen3_5ForCausalLM"),
}
_EMBEDDING, _HEAD, _ROPE_DIVISORS = "token_embd.weight", "output.weight", "rope_freqs.weight"
_OUTSIDE_LAYERS = {
    _EMBEDDING: "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    _HEAD: "lm_head.weight",
}
_MODULES = {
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
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
_IN_LAYERS = {
    f"{theirs}.{kind}": f"{ours}.{kind}"
    for theirs, ours in _MODULES.items()
    for kind in ("weight", "bias")
} | {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_MOST_LAYERS = 4096


def read_config(metadata: Metadata, entries: Mapping[str, Entry]) -> dict[str, Any]:
    """The config.json that the model had, as far as it affects the computation."""
    family = metadata.require("general.architecture", str)
    if family not in _FAMILIES:
        known = ", ".join(_FAMILIES)
        raise metadata.unsupported(f"the architecture {family!r:.60}", f" (these are: {known})")
    _refuse_extensions(metadata, family)
    if _EMBEDDING not in entries:
        raise metadata.damaged(f"{_EMBEDDING} is missing")

    def count(key: str, default: int | None = None) -> int:
        return _count(metadata, f"{family}.{key}", default)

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
    model_type, architecture = _FAMILIES[family]
    config = {
        "model_type": model_type,
        "architectures": [architecture],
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
    if family == "qwen35":
        value_heads = count("ssm.time_step_rank")
        config |= {
            "layer_types": [
                "linear_attention" if f"blk.{layer}.ssm_a" in entries else "full_attention"
                for layer in range(layers)
            ],
            "linear_num_key_heads": count("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": count("ssm.state_size"),
            "linear_value_head_dim": count("ssm.inner_size") // value_heads,
            "linear_conv_kernel_dim": count("ssm.conv_kernel"),
        }
    return config


def original_tensors(
    metadata: Metadata, entries: Mapping[str, Entry], config: Mapping[str, Any]
) -> dict[str, StoredTensor]:
    """By their original names. An unknown tensor keeps its own, and will be found surplus."""
    family = metadata.require("general.architecture", str)
    predictors = range(config["num_hidden_layers"], _count(metadata, f"{family}.block_count"))
    changes = _changes(family, config)
    tensors: dict[str, StoredTensor] = {}
    for name, entry in entries.items():
        original, kind = _OUTSIDE_LAYERS.get(name, name), name
        if name == _ROPE_DIVISORS:
            continue
        if match := _LAYER.fullmatch(name):
            layer, kind = int(match[1]), match[2]
            if layer in predictors:  # for multi-token prediction, which is not used
                continue
            if kind in _IN_LAYERS:
                original = f"model.layers.{layer}.{_IN_LAYERS[kind]}"
        if original in tensors:
            raise metadata.damaged(f"two tensors stand for {original:.80}")
        tensors[original] = describe_tensor(name, entry, changes.get(kind, Change()))
    return tensors


def _changes(family: str, config: Mapping[str, Any]) -> dict[str, Change]:
    if family == "llama":  # a head's two halves were interleaved, for RoPE on adjacent pairs
        heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
        return {
            f"{module}.{kind}": Change(rows=Shuffle(count, 2, config["head_dim"] // 2, 1))
            for module, count in heads.items()
            for kind in ("weight", "bias")
        }
    if family != "qwen35":
        return {}
    # Value heads were in order of their key head; the converter deals them out in turn.
    key_heads = config["linear_num_key_heads"]
    each = Shuffle(1, key_heads, config["linear_num_value_heads"] // key_heads, 1)
    values = each._replace(inner=config["linear_value_head_dim"])
    after_keys = values._replace(start=2 * key_heads * config["linear_key_head_dim"])
    norms = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm")
    return {f"{norm}.weight": Change(values=lambda gain: gain - 1) for norm in norms} | {
        "attn_qkv.weight": Change(rows=after_keys),
        "ssm_conv1d.weight": Change(rows=after_keys, squeezed=True),
        "attn_gate.weight": Change(rows=values),
        "ssm_out.weight": Change(columns=values),
        "ssm_alpha.weight": Change(rows=each),
        "ssm_beta.weight": Change(rows=each),
        "ssm_dt.bias": Change(rows=each),
        "ssm_a": Change(rows=each, values=lambda rate: (-rate).log()),
    }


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


def _count(metadata: Metadata, key: str, default: int | None = None) -> int:
    given = key in metadata.values or default is None
    value = metadata.require(key, int) if given else default
    if not value or value < 0:
        raise metadata.damaged(f"{key} is {value}, but should be greater than 0")
    return value
