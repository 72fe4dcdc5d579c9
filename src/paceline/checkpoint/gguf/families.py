"""What llama.cpp's converter does to one family of models only."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from paceline.checkpoint.gguf.header import Entry, Metadata
from paceline.checkpoint.gguf.tensors import Change, Shuffle, describe_tensor

Config = dict[str, Any]
Entries = Mapping[str, Entry]


def _interleaved_heads(config: Config) -> dict[str, Change]:
    """A head's two halves were interleaved, for RoPE on adjacent pairs."""
    heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    return {
        f"{module}.{kind}": Change(rows=Shuffle(count, 2, config["head_dim"] // 2, 1))
        for module, count in heads.items()
        for kind in ("weight", "bias")
    }


def _centered(*norms: str) -> dict[str, Change]:
    """These norms multiply by one plus their weight, and the converter has added the one."""
    return {f"{norm}.weight": Change(values=lambda gain: gain - 1) for norm in norms}


def _hybrid_settings(metadata: Metadata, entries: Entries, config: Config) -> Config:
    value_heads = metadata.count("qwen35.ssm.time_step_rank")
    return {
        "layer_types": [
            "linear_attention" if f"blk.{layer}.ssm_a" in entries else "full_attention"
            for layer in range(config["num_hidden_layers"])
        ],
        "linear_num_key_heads": metadata.count("qwen35.ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.count("qwen35.ssm.state_size"),
        "linear_value_head_dim": metadata.count("qwen35.ssm.inner_size") // value_heads,
        "linear_conv_kernel_dim": metadata.count("qwen35.ssm.conv_kernel"),
    }


def _hybrid_changes(config: Config) -> dict[str, Change]:
    """Value heads were in order of their key head; the converter deals them out in turn."""
    key_heads = config["linear_num_key_heads"]
    each = Shuffle(1, key_heads, config["linear_num_value_heads"] // key_heads, 1)
    values = each._replace(inner=config["linear_value_head_dim"])
    after_keys = values._replace(start=2 * key_heads * config["linear_key_head_dim"])
    norms = ("attn_norm", "post_attention_norm", "attn_q_norm", "attn_k_norm", "output_norm")
    return _centered(*norms) | {
        "attn_qkv.weight": Change(rows=after_keys),
        "ssm_conv1d.weight": Change(rows=after_keys, squeezed=True),
        "attn_gate.weight": Change(rows=values),
        "ssm_out.weight": Change(columns=values),
        "ssm_alpha.weight": Change(rows=each),
        "ssm_beta.weight": Change(rows=each),
        "ssm_dt.bias": Change(rows=each),
        "ssm_a": Change(rows=each, values=lambda rate: (-rate).log()),
    }


def _muse_settings(metadata: Metadata, entries: Entries, config: Config) -> Config:
    layers = range(config["num_hidden_layers"])
    key = "muse-glimmer.attention.sliding_window_pattern"
    if isinstance(metadata.values.get(key), list):
        sliding = metadata.array(key, bool)
    else:  # the period of the full layers
        sliding = [(layer + 1) % metadata.count(key, 4) > 0 for layer in layers]
    rope = config["rope_parameters"]
    theta = metadata.get("muse-glimmer.rope.freq_base_swa", float) or rope["rope_theta"]

    def gain(norm: str) -> float:
        return _uniform(metadata, entries, [f"blk.{layer}.{norm}.weight" for layer in layers])

    return {
        "text_config": {},  # all its settings stand at the top
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "rope_parameters": rope | {"rope_theta": theta},
        "layer_rope_theta": [theta * slides for slides in sliding],
        "sliding_window": metadata.count("muse-glimmer.attention.sliding_window"),
        "output_multiplier": metadata.require("muse-glimmer.logit_scale", float),
        "final_logit_softcapping": metadata.require("muse-glimmer.final_logit_softcapping", float),
        # The model's own norms of queries and keys have no weights. These hold its factor.
        "qk_scale_factor": gain("attn_q_norm") * gain("attn_k_norm"),
    }


def _uniform(metadata: Metadata, entries: Entries, names: list[str]) -> float:
    """The one value that fills all these vectors."""
    values: set[float] = set()
    for name in names:
        if name not in entries or len(entries[name].shape) != 1:
            raise metadata.damaged(f"{name} is missing, or is not a vector")
        values.update(describe_tensor(name, entries[name], Change()).read().unique().tolist())
        if len(values) > 1:
            raise metadata.unsupported(f"weights that vary in {name}")
    return values.pop()


def _muse_changes(config: Config) -> dict[str, Change]:
    norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
    return _interleaved_heads(config) | _centered(*norms)


class Family(NamedTuple):
    model_type: str
    architecture: str
    settings: Callable[[Metadata, Entries, Config], Config] = lambda *_: {}  # given the common ones
    changes: Callable[[Config], dict[str, Change]] = lambda _: {}  # by a tensor's name in its layer
    # The original names of its own modules. None stands for one that became a setting.
    modules: Mapping[str, str | None] = MappingProxyType({})


FAMILIES = {  # by general.architecture
    "llama": Family("llama", "LlamaForCausalLM", changes=_interleaved_heads),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM"),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM"),
    "qwen35": Family(
        "qwen3_5_text",
        "Qwen3_5ForCausalLM",
        _hybrid_settings,
        _hybrid_changes,
        {
            "attn_qkv": "linear_attn.in_proj_qkv",
            "attn_gate": "linear_attn.in_proj_z",
            "ssm_alpha": "linear_attn.in_proj_a",
            "ssm_beta": "linear_attn.in_proj_b",
            "ssm_conv1d": "linear_attn.conv1d",
            "ssm_norm": "linear_attn.norm",
            "ssm_out": "linear_attn.out_proj",
        },
    ),
    "muse-glimmer": Family(
        "muse_glimmer",
        "MuseGlimmerForConditionalGeneration",
        _muse_settings,
        _muse_changes,
        {
            "attn_gate": "self_attn.gate_proj",
            "ffn_norm": "pre_feedforward_layernorm",
            "post_ffw_norm": "post_feedforward_layernorm",
            "attn_q_norm": None,
            "attn_k_norm": None,
        },
    ),
}
