"""What `LLM` refuses at load, before it reads any weight."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline import LLM, machine
from paceline.errors import CheckpointError, DraftError, MemoryLimitError, OptionError
from paceline.models.weights import Weights
from support.tiny import edit_json, make_draft, make_target, read_json


def load(model, draft="none", **options):
    return LLM(model, draft, device="cpu", backend="reference", **options)


@pytest.fixture
def refused(monkeypatch):
    """Checks that loading fails with an error of this kind, whose message has these words."""
    monkeypatch.setattr(Weights, "load", lambda *_: pytest.fail("weights were read"))

    def refused(kind, words, *models, **options):
        with pytest.raises(kind) as caught:
            load(*models, **options)
        assert [word for word in words if word not in str(caught.value)] == [], caught.value

    return refused


@pytest.fixture
def draft_copy(tmp_path, tiny_draft):
    return shutil.copytree(tiny_draft, tmp_path / "draft")


def edit_draft(folder, **changes):
    """Changes the nested settings. None removes one."""
    nested = read_json(folder / "config.json")["dflash_config"] | changes
    kept = {name: value for name, value in nested.items() if value is not None}
    edit_json(folder / "config.json", dflash_config=kept)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("output_multiplier", 0.0, ["0.0", "greater than 0"]),
        ("output_multiplier", -0.5, ["-0.5", "reverses"]),
        ("output_multiplier", torch.inf, ["inf", "finite"]),
        ("output_multiplier", torch.nan, ["nan", "finite"]),
        ("output_multiplier", "1.0", ["'1.0'", "number"]),
        ("block_size", 1, ["is 1", "greater than or equal to 2"]),
        ("selector_top_k", 2.5, ["2.5", "integer"]),
        ("conv_group_size", 24, ["24", "divide hidden_size"]),
        ("mask_token_id", 288, ["288", "less than vocab_size"]),
        ("target_layer_ids", None, ["missing"]),
        ("target_layer_ids", [-1, 2], ["[-1, 2]", "negative"]),
        ("target_layer_ids", [0, 3], ["[0, 3]", "0 to 2"]),
        ("sample_from_anchor", True, ["True", "only False"]),
    ],
)
def test_a_bad_draft_setting_is_named(refused, tiny_target, draft_copy, name, value, words):
    edit_draft(draft_copy, **{name: value})
    refused(DraftError, [name, str(draft_copy), *words], tiny_target, draft_copy)


@pytest.mark.parametrize("multiplier", [1, 1.0, 0.196, 40.0])
def test_a_positive_multiplier_loads(tiny_target, draft_copy, multiplier):
    edit_draft(draft_copy, output_multiplier=multiplier)
    assert "DFlash2" in load(tiny_target, draft_copy).description.draft


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("model_type", "gpt2", ["'gpt2'", "LlamaForCausalLM"]),
        ("hidden_act", "gelu", ["'gelu'", "'silu'"]),
        ("hidden_size", "64", ["'64'", "integer"]),
        ("num_key_value_heads", 3, ["is 3", "divide"]),
    ],
)
def test_a_bad_target_setting_is_named(refused, target_copy, name, value, words):
    edit_json(target_copy / "config.json", **{name: value})
    refused(CheckpointError, [name, *words], target_copy)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"hidden_size": 96}, ["hidden_size", "is 64", "is 96"]),
        ({"vocab_size": 320}, ["vocab_size", "is 288", "is 320"]),
        ({"num_hidden_layers": 4}, ["num_target_layers", "is 3", "is 4"]),
    ],
)
def test_a_draft_for_another_target_names_the_mismatch(
    refused, tmp_path, tiny_draft, change, words
):
    refused(DraftError, [*words, "Use a draft"], make_target(tmp_path, **change), tiny_draft)


DAMAGES = {
    "missing": lambda name, tensor: {},
    "surplus": lambda name, tensor: {name: tensor, f"{name}_scale": tensor.clone()},
    "_packed": lambda name, tensor: {f"{name}_packed": tensor},
    "misshapen": lambda name, tensor: {name: tensor[1:]},
    "int8": lambda name, tensor: {name: tensor.to(torch.int8)},
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        ("target", "model.layers.1.self_attn.v_proj.weight"),
        ("target", "lm_head.weight"),
        ("draft", "fc.weight"),
        ("draft", "layers.1.mlp.up_proj.weight"),
        ("draft", "layers.0.mlp_conv.base_kernel"),
        ("draft", "candidate_selector.successor_codebook"),
    ],
)
def test_a_wrong_tensor_is_named(refused, target_copy, draft_copy, owner, name, damage):
    file = (target_copy if owner == "target" else draft_copy) / "model.safetensors"
    tensors = load_file(file)
    replacement = DAMAGES[damage](name, tensors.pop(name))
    save_file(tensors | replacement, file)
    refused(CheckpointError, [name, damage, "Use a complete"], target_copy, draft_copy)


def test_second_generation_weights_do_not_pass_for_the_first(refused, tiny_target, draft_copy):
    edit_json(draft_copy / "config.json", architectures=["DFlashDraftModel"])
    refused(CheckpointError, ["surplus", "candidate_selector"], tiny_target, draft_copy)


def test_a_width_that_cannot_be_quantized_is_named(refused, tmp_path, tiny_target):
    target = make_target(tmp_path / "target", intermediate_size=100)
    draft = make_draft(tmp_path / "draft", tiny_target, intermediate_size=100)
    words = ["q4_0", "down_proj", "100", "without quantization"]
    refused(OptionError, words, target, quantization="q4_0")
    fixed = {"num_speculative_tokens": 3}
    refused(OptionError, words, tiny_target, draft, quantization="q4_0", speculative_config=fixed)


def test_a_model_that_will_not_fit_is_refused(refused, monkeypatch, tiny_target):
    monkeypatch.setattr(machine, "available_memory", lambda: 400_000)
    refused(MemoryLimitError, ["does not fit", "0.40 MB", "smaller model"], tiny_target)
