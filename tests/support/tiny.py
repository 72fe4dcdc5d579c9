"""Tiny seeded checkpoints, in the same files as real ones.

Token ids 0 to 255 are the bytes of the same value, so `list(text.encode())` is a prompt.
"""

import copy
import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
END_OF_TEXT, TURN_START, EOS, MASK = range(256, 260)
# As in real models, the last rows of the embedding belong to no token.
VOCAB_SIZE = 288

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# Sharp attention makes each token depend on its context, a strong embedding keeps greedy text out
# of loops, and a wide head gives clear winners.
GAINS = {
    **dict.fromkeys(["q_proj", "k_proj", "q_norm", "k_norm"], 1.5),
    "embed_tokens": 4,
    "o_proj": 0.5,
    "lm_head": 2,
    "kernel_projection": 0.3,
}

# What each family needs besides the common settings. Qwen's head_dim is not hidden_size / heads.
FAMILY_SETTINGS = {
    "qwen3": {"head_dim": 32},
    "qwen3_5_text": {
        "num_hidden_layers": 4,
        "layer_types": ["linear_attention", "full_attention", *["linear_attention"] * 2],
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 16,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [2, 1, 1],
        },
    },
    # Three sliding layers, then one that is full and unrotated.
    "muse_glimmer_text": {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "sliding_window": 24,
        "qk_scale_factor": 2.0,
        "output_multiplier": 0.8,
        "final_logit_softcapping": 8.0,
    },
}
_VISION = {"hidden_size": 8, "intermediate_size": 8}
MULTIMODAL_SETTINGS = {
    "qwen3_5": {
        "vision_config": _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 8},
    },
    "muse_glimmer": {
        "vision_config": _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
}

DFLASH2_SETTINGS = {
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 32,
    "selector_top_k": 16,
}
NESTED_DRAFT_SETTINGS = {
    "block_size",
    "mask_token_id",
    "target_layer_ids",
    "output_multiplier",
    "input_embedding_scale",
    "final_logit_softcapping",
    *DFLASH2_SETTINGS,
}


def make_target(
    folder, architecture="llama", dtype=torch.float32, seed=0, shards=False, **config_overrides
):
    """Save a random model with a tokenizer; return its folder.

    `architecture` is its model_type. In a multimodal one, the overrides go to `text_config`.
    """
    settings = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
        "bos_token_id": None,
        "eos_token_id": EOS,
    }
    extras = MULTIMODAL_SETTINGS.get(architecture)
    text_type = f"{architecture}_text" if extras else architecture
    settings |= copy.deepcopy(FAMILY_SETTINGS.get(text_type, {})) | config_overrides
    if extras:
        tied = settings["tie_word_embeddings"]
        settings = {"text_config": settings, "tie_word_embeddings": tied, **copy.deepcopy(extras)}
    config = transformers.AutoConfig.for_model(architecture, **settings)
    with torch.random.fork_rng(devices=[]):
        model = auto_class(architecture).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        values = _random_tensor(name.replace("language_model.", ""), parameter.shape, generator)
        # A norm that starts from zeros multiplies by one plus its weight.
        is_centered = name.endswith("norm.weight") and not parameter.any()
        parameter.data.copy_(values - 1 if is_centered else values)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB" if shards else "1GB")
    write_tokenizer(folder)
    return Path(folder)


def auto_class(model_type):
    if model_type in MULTIMODAL_SETTINGS:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def make_draft(folder, target_folder, generation=2, seed=0, **overrides):
    """Save a random BF16 DFlash (1) or DFlash2 (2) draft for a target; return its folder.

    Each override goes where z-lab keeps that setting: in `dflash_config` or at the top level.
    """
    config = draft_config(read_json(Path(target_folder) / "config.json"), generation, **overrides)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: _random_tensor(name, shape, generator).bfloat16()
        for name, shape in _draft_shapes(config, generation).items()
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


def draft_config(target, generation=2, **overrides):
    """The config.json of a draft for the `target` config. Its layers are full by default."""
    target, layers = target.get("text_config", target), overrides.get("num_hidden_layers", 2)
    settings = {
        "architectures": ["DFlash2DraftModel" if generation == 2 else "DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "hidden_size": target["hidden_size"],
        "vocab_size": target["vocab_size"],
        "num_target_layers": target["num_hidden_layers"],
        "max_position_embeddings": target["max_position_embeddings"],
        "intermediate_size": 96,
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rms_norm_eps": 1e-6,
        "attention_bias": False,
        "rope_parameters": {"rope_type": "default", "rope_theta": 5000.0},
        "block_size": 6,
        "mask_token_id": min(MASK, target["vocab_size"] - 1),
        "target_layer_ids": sorted({0, target["num_hidden_layers"] - 1}),
        **(DFLASH2_SETTINGS if generation == 2 else {}),
    }
    if overrides.get("sliding_window"):  # a window alone makes every layer slide
        settings |= {"use_sliding_window": True, "layer_types": ["sliding_attention"] * layers}
    settings |= overrides
    nested = {name: settings.pop(name) for name in sorted(NESTED_DRAFT_SETTINGS & set(settings))}
    return {"dflash_config": nested} | settings


def write_tokenizer(folder, **config_overrides):
    """Save a tokenizer with one token for each byte, and a ChatML template."""
    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(config | config_overrides))


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, **changes):
    """Change top-level keys of a JSON file in place."""
    Path(path).write_text(json.dumps(read_json(path) | changes))


def _random_tensor(name, shape, generator):
    """Values large enough that a mistake in any part of the model shows in its logits."""
    noise = torch.randn(tuple(shape), generator=generator)
    gain = GAINS.get(name.split(".")[-2], 1)
    if name == "model.norm.weight":  # mixed signs, or a tied head would echo its input
        return noise.sign() + 0.2 * noise
    if name.endswith("norm.weight"):
        return gain * (1 + 0.2 * noise)
    if name.endswith(".bias"):
        return 0.2 * noise
    if name.endswith("A_log"):  # from heads that remember for long to some that soon forget
        return torch.linspace(-4, 1, len(noise))
    if name.endswith("base_kernel"):  # [side, lag, channel]: around the identity
        noise *= 0.3
        noise[:, 0] += 1
        return noise
    if name.endswith("codebook"):
        return 0.5 * noise
    return noise * gain / shape[-1] ** 0.5


def _draft_shapes(config, generation):
    settings = config | config["dflash_config"]
    hidden, inner, head = (settings[k] for k in ("hidden_size", "intermediate_size", "head_dim"))
    queries, keys = settings["num_attention_heads"] * head, settings["num_key_value_heads"] * head
    shapes = {
        "fc.weight": (hidden, len(settings["target_layer_ids"]) * hidden),
        "hidden_norm.weight": (hidden,),
        "norm.weight": (hidden,),
    }
    layer = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (head,),
        "self_attn.k_norm.weight": (head,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    if settings["attention_bias"]:
        for projection in (f"self_attn.{letter}_proj" for letter in "qkvo"):
            layer[f"{projection}.bias"] = layer[f"{projection}.weight"][:1]
    if generation == 2:
        lags, rank = settings["conv_kernel_size"], settings["selector_rank"]
        groups = hidden // settings["conv_group_size"]
        for convolution in ("attention_conv", "mlp_conv"):
            layer[f"{convolution}.base_kernel"] = (2, lags, hidden)
            layer[f"{convolution}.kernel_projection.weight"] = (2 * lags * groups, hidden)
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        for side in ("predecessor", "successor"):
            shapes[f"candidate_selector.{side}_codebook"] = (settings["vocab_size"], rank)
    for index in range(settings["num_hidden_layers"]):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes
