"""Tiny GGUF models, converted from tiny checkpoints in the way that llama.cpp converts real ones.

Tensor names and quantized blocks come from the `gguf` package.
"""

from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file

from support.tiny import read_json

FAMILIES = {
    "llama": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
    "qwen3_5_text": gguf.MODEL_ARCH.QWEN35,
}
# The package does not know Muse. Its other tensors are named as Qwen3's are.
MUSE_MODULES = {
    "self_attn.gate_proj": "attn_gate",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


def gguf_copy(file, original, kind="F32", types=None, metadata=None, tensors=None, **writing):
    """Convert a one-file checkpoint, with its matrices in the type `kind`; return the file.

    `types` overrides the type of single tensors. `metadata` and `tensors` add or replace entries,
    or remove those given as None. Tensors that are given as bytes are written as they are.
    """
    config = read_json(Path(original) / "config.json")
    if is_muse := config["model_type"] == "muse_glimmer":
        config, family = config["text_config"], "muse-glimmer"
    else:
        family = gguf.MODEL_ARCH_NAMES[FAMILIES[config["model_type"]]]
    values = {f"{family}.{key}": value for key, value in _settings(config).items()}
    values |= {"general.architecture": family} | _tokenizer(Path(original), config["vocab_size"])
    values |= metadata or {}
    writer = gguf.GGUFWriter(file, values.pop("general.architecture"), **writing)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    converted = (_muse_tensors if is_muse else _tensors)(original, config)
    for name, tensor in (converted | (tensors or {})).items():
        if tensor is None:
            continue
        data = np.ascontiguousarray(tensor.numpy())
        is_matrix = data.ndim == 2 and "conv1d" not in name
        own = Type[(types or {}).get(name, kind if is_matrix else "F32")]
        stored = data if data.dtype == np.uint8 else gguf.quantize(data, own)
        writer.add_tensor(name, stored, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(file)


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _settings(config):
    rope, head_dim = config["rope_parameters"], _head_dim(config)
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
    }
    if "linear_num_key_heads" in config:
        settings |= {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": config["linear_num_key_heads"],
            "ssm.time_step_rank": config["linear_num_value_heads"],
            "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }
    if "output_multiplier" in config:
        settings |= {
            "logit_scale": config["output_multiplier"],
            "final_logit_softcapping": config["final_logit_softcapping"],
            "attention.sliding_window": config["sliding_window"],
            "attention.sliding_window_pattern": ["sliding" in t for t in config["layer_types"]],
        }
    return settings


def _tokenizer(folder, size):
    stored, config = (read_json(folder / f) for f in ("tokenizer.json", "tokenizer_config.json"))
    ids = stored["model"]["vocab"] | {t["content"]: t["id"] for t in stored["added_tokens"]}
    tokens = sorted(ids, key=ids.get)
    types = [gguf.TokenType.NORMAL] * len(tokens) + [gguf.TokenType.UNUSED] * (size - len(tokens))
    for added in stored["added_tokens"]:
        types[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens + [f"[PAD{index}]" for index in range(len(tokens), size)],
        "tokenizer.ggml.token_type": [int(kind) for kind in types],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in stored["model"]["merges"]] or None,
        "tokenizer.ggml.eos_token_id": ids[config["eos_token"]],
        "tokenizer.chat_template": config["chat_template"],
    }


def _tensors(original, config):
    names = gguf.get_tensor_name_map(FAMILIES[config["model_type"]], config["num_hidden_layers"])
    convert = {"llama": _llama_tensor, "qwen3_5_text": _hybrid_tensor}.get(config["model_type"])
    return {
        names.get_name(name.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias")): (
            convert(name, tensor.float(), config) if convert else tensor.float()
        )
        for name, tensor in load_file(Path(original) / "model.safetensors").items()
    }


def _muse_tensors(original, config):
    layers = range(config["num_hidden_layers"])
    names, tensors, own = gguf.get_tensor_name_map(FAMILIES["qwen3"], len(layers)), {}, {}
    for layer in layers:
        for norm, gain in {"q": config["qk_scale_factor"], "k": 1.0}.items():
            tensors[f"blk.{layer}.attn_{norm}_norm.weight"] = torch.ones(_head_dim(config)) * gain
        for module, theirs in MUSE_MODULES.items():
            own[f"model.layers.{layer}.{module}.weight"] = f"blk.{layer}.{theirs}.weight"
    for stored, tensor in load_file(Path(original) / "model.safetensors").items():
        if "vision" not in (name := stored.replace("language_model.", "")):
            values = _llama_tensor(name, tensor.float(), config) + ("layernorm" in name)
            tensors[own.get(name) or names.get_name(name, (".weight",))] = values
    return tensors


def _llama_tensor(name, tensor, config):
    if "q_proj" not in name and "k_proj" not in name:
        return tensor
    head = _head_dim(config)
    pairs = [at + half for at in range(head // 2) for half in (0, head // 2)]
    return torch.cat([rows[pairs] for rows in tensor.split(head)])


def _hybrid_tensor(name, tensor, config):
    if "linear_attn." not in name:
        return tensor + 1 if name.endswith("norm.weight") else tensor
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    group = values // keys
    order = [key * group + member for member in range(group) for key in range(keys)]

    def dealt(part, dim=0):
        heads = part.chunk(values, dim)
        return torch.cat([heads[index] for index in order], dim)

    if "in_proj_qkv" in name or "conv1d" in name:
        start = 2 * keys * config["linear_key_head_dim"]
        return torch.cat([tensor[:start], dealt(tensor[start:])]).squeeze(1)
    if name.endswith("norm.weight"):
        return tensor
    return dealt(-tensor.exp() if name.endswith("A_log") else tensor, int("out_proj" in name))
