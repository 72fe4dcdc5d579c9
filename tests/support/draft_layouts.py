"""Tiny drafts in Muse's and speculators' layouts, and independent implementations of both."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from support.ops import noise
from support.tiny import DFLASH2_SETTINGS, MASK, make_draft, make_target, read_json

LIKELY_TOKENS = [5, 77, 130, 201]


def make_guessable_target(folder, **overrides):
    """With four tokens to choose from, even a random draft is often right."""
    make_target(folder, **{"dtype": torch.bfloat16} | overrides)
    tensors = _tensors(folder)
    head = tensors["lm_head.weight"]
    likely = 8 * torch.cat([head[:2], -head[:2]])  # so that a selector's edges do not outweigh them
    head /= 100
    head[LIKELY_TOKENS] = likely
    _save(folder, tensors)
    return folder


def make_muse_draft(folder, target_folder, **overrides):
    """Saved by transformers, so with its names and config."""
    donor = make_draft(folder, target_folder, generation=1)
    settings = _flat(donor)
    kept = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    kept += ["num_key_value_heads", "head_dim", "rope_parameters", "block_size", "mask_token_id"]
    config = {name: settings[name] for name in [*kept, "target_layer_ids"]} | overrides
    with torch.random.fork_rng(devices=[]):
        model = transformers.MuseGlimmerAssistantModel(
            transformers.MuseGlimmerAssistantConfig(**config)
        )
    tensors = _tensors(donor)
    tensors["encoder.fc.weight"] = tensors.pop("fc.weight")
    tensors["encoder.output_norm_enc.weight"] = tensors.pop("hidden_norm.weight")
    model.load_state_dict(tensors)
    model.bfloat16().save_pretrained(folder)
    return donor


def make_speculators_draft(
    folder, target_folder, generation=1, head_tokens=None, own=(), layers=None, **overrides
):
    """`head_tokens` reduce its vocabulary. `own` may hold "embed_tokens" and "lm_head".

    `layers` change the `transformer_layer_config`, and `overrides` the top level.
    """
    folder = make_draft(folder, target_folder, generation)
    flat, tensors = _flat(folder), _tensors(folder)
    vocabulary, width = flat["vocab_size"], flat["hidden_size"]
    outer = {"architectures", "block_size", "mask_token_id", "dtype", *DFLASH2_SETTINGS}
    dropped = {"dflash_config", "target_layer_ids", "num_target_layers"}
    config = {name: flat[name] for name in outer & set(flat)} | {
        "speculators_model_type": "dflash2" if generation == 2 else "dflash",
        "transformer_layer_config": {n: flat[n] for n in flat if n not in outer | dropped}
        | (layers or {}),
        "aux_hidden_state_layer_ids": [1, 2],
        "draft_vocab_size": len(head_tokens) if head_tokens else vocabulary,
        "target_hidden_size": None,
    }
    for seed, name in enumerate(own):
        tensors[f"{name}.weight"] = (noise(vocabulary, width, seed=seed) / 4).bfloat16()
    if head_tokens:
        tokens = torch.tensor(head_tokens)
        tensors["lm_head.weight"] = _tensors(target_folder)["lm_head.weight"][tokens]
        tensors["d2t"] = tokens - torch.arange(len(tokens))
        tensors["t2d"] = torch.isin(torch.arange(vocabulary), tokens)
    _save(folder, tensors | {"verifier_norm.weight": torch.ones(width)})
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


class _Oracle:
    """`hidden` gives a block's guessing rows, and `scores` every token's score for one of them."""

    def __init__(self, target):
        """`target` is transformers' model."""
        self.target = target
        # Otherwise a tap on the last layer is given the final norm's output in its place.
        target.config.tie_last_hidden_states = False
        target.config.get_text_config().tie_last_hidden_states = False
        self.embedding = target.get_input_embeddings().weight
        self.head = target.get_output_embeddings().weight

    def features(self, tokens, state_indexes):
        states = self.target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        return torch.cat([states[index][0] for index in state_indexes], dim=1)

    def greedy_chain(self, tokens, width):
        hidden, chain = self.hidden(tokens, width), []
        for row in hidden:
            chain.append(self.scores(row, [*tokens, *chain][-1]).argmax().item())
        return chain


class MuseOracle(_Oracle):
    """transformers' module, called as its own assisted decoding calls it."""

    def __init__(self, target, draft_folder):
        super().__init__(target)
        kind = transformers.MuseGlimmerAssistantModel
        self.draft = kind.from_pretrained(draft_folder, dtype=torch.float32).requires_grad_(False)

    def hidden(self, tokens, width):
        config = self.draft.config
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(len(tokens) - 1)
        block = self.embedding[[tokens[-1], *[config.mask_token_id] * width]]
        context = self.features(tokens, [layer + 1 for layer in config.target_layer_ids])
        return self.draft(block[None], context[None], cache=cache).last_hidden_state[0, 1:]

    def scores(self, row, predecessor):
        return self.head @ row


class SpeculatorsOracle(_Oracle):
    """The mathematics, a row and a head at a time."""

    def __init__(self, target, draft_folder):
        super().__init__(target)
        self.config = read_json(draft_folder / "config.json")
        self.layers = self.config["transformer_layer_config"]
        self.second = self.config["speculators_model_type"] == "dflash2"
        stored = _tensors(draft_folder)
        self.w = {name.removesuffix(".weight"): each.float() for name, each in stored.items()}
        self.head = self.w.get("lm_head", self.head)
        self.tokens = torch.arange(len(self.head)) + stored.get("d2t", 0)

    def hidden(self, tokens, width):
        skipped = 0 if self.config.get("sample_from_anchor") else 1
        features = self.features(tokens, self.config["aux_hidden_state_layer_ids"])
        context = self.norm("hidden_norm", features @ self.w["fc"].T)
        block = [tokens[-1], *[MASK] * (width + skipped - 1)]
        x = self.w.get("embed_tokens", self.embedding)[block]
        for index in range(self.layers["num_hidden_layers"]):
            layer = f"layers.{index}"
            u, conv = self.norm(f"{layer}.input_layernorm", x), f"{layer}.attention_conv"
            x = x + self.conv(conv, 1, u, self.attention(index, self.conv(conv, 0, u, u), context))
            u, conv = self.norm(f"{layer}.post_attention_layernorm", x), f"{layer}.mlp_conv"
            x = x + self.conv(conv, 1, u, self.mlp(layer, self.conv(conv, 0, u, u)))
        return self.norm("norm", x)[skipped:]

    def scores(self, row, predecessor):
        logits = torch.full([self.layers["vocab_size"]], -torch.inf)
        logits[self.tokens] = self.head @ row
        if not self.second:
            return logits
        gate = self.w["candidate_selector.hidden_projection"] @ row
        gate = gate * self.w["candidate_selector.predecessor_codebook"][predecessor]
        edges = self.w["candidate_selector.successor_codebook"] @ gate
        least = logits.topk(self.config["selector_top_k"]).values[-1]
        return torch.where(logits >= least, logits + edges, -torch.inf)

    def norm(self, name, x):
        mean_square = x.square().mean(-1, keepdim=True)
        return self.w[name] * x / (mean_square + self.layers["rms_norm_eps"]).sqrt()

    def mlp(self, layer, x):
        gate, up, down = (self.w[f"{layer}.mlp.{name}_proj"] for name in ("gate", "up", "down"))
        return (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T

    def conv(self, name, side, source, x):
        if not self.second:
            return x
        base = self.w[f"{name}.base_kernel"][side]
        dynamic = (source @ self.w[f"{name}.kernel_projection"].T).view(len(x), 2, len(base), -1)
        kernels = base + dynamic[:, side].repeat_interleave(self.config["conv_group_size"], dim=2)
        lags = [range(min(row + 1, len(base))) for row in range(len(x))]
        return torch.stack([sum(kernels[i, j] * x[i - j] for j in lags[i]) for i in range(len(x))])

    def attention(self, index, x, context):
        name, size = f"layers.{index}.self_attn", self.layers["head_dim"]
        every = torch.cat([context, x])
        q, k, v = ((every @ self.w[f"{name}.{p}_proj"].T).unflatten(1, (-1, size)) for p in "qkv")
        q, k = self.turn(self.norm(f"{name}.q_norm", q)), self.turn(self.norm(f"{name}.k_norm", k))
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
        kinds = self.layers.get("layer_types")
        slides = kinds and kinds[index] == "sliding_attention"
        causal = slides and not self.config.get("sliding_window_non_causal", self.second)
        rows = []
        for position in range(len(context), len(every)):
            first = max(0, position - self.layers["sliding_window"]) if slides else 0
            seen = slice(first, position + 1 if causal else None)
            weights = ((k[seen] * q[position]).sum(2, keepdim=True) / size**0.5).softmax(0)
            rows.append((weights * v[seen]).sum(0).flatten())
        return torch.stack(rows) @ self.w[f"{name}.o_proj"].T

    def turn(self, x):
        """Pair i is a complex number, turned by position * theta ** (-i / pairs)."""
        pairs = x.shape[2] // 2
        speeds = self.layers["rope_parameters"]["rope_theta"] ** (-torch.arange(pairs) / pairs)
        angles = torch.arange(len(x))[:, None, None] * speeds
        turned = torch.complex(*x.chunk(2, dim=2)) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], dim=2)


def _flat(folder):
    config = read_json(folder / "config.json")
    return config | config["dflash_config"]


def _tensors(folder):
    return {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}


def _save(folder, tensors):
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
