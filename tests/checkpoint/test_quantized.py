"""NVFP4 and FP8 exports."""

import json
import math
import struct

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from paceline.checkpoint.formats import bytes_per_weight
from paceline.checkpoint.methods import declared_formats
from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError, OptionError
from paceline.models.decoder_weights import decoder_weights
from paceline.models.weights import HEAD
from support.cpu import REFERENCE
from support.models import TargetRunner, random_tokens
from support.published import QWEN3_8_27B
from support.quantized import (
    E4M3,
    FP8_GROUP,
    NVFP4_GROUP,
    SCHEMES,
    compressed_tensors,
    declare,
    modelopt,
    quantized_copy,
)
from support.tiny import edit_json

UP, QUERY = "model.layers.0.mlp.up_proj", "model.layers.0.self_attn.q_proj"


@pytest.fixture
def export(tmp_path, tiny_target):
    return quantized_copy(tmp_path / "export", tiny_target, "modelopt_mixed")


def edit_tensors(folder, changes):
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors")


def logits(folder):
    return TargetRunner(folder, REFERENCE, tokens=64).logits(random_tokens(16))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_export_gives_the_logits_of_the_values_it_stands_for(tmp_path, tiny_target, scheme):
    export = quantized_copy(tmp_path / "export", tiny_target, scheme, twin=tmp_path / "twin")
    assert_close(logits(export), logits(tmp_path / "twin"), atol=1e-4, rtol=0)
    assert (logits(export) - logits(tiny_target)).abs().max() > 0.01


@pytest.mark.parametrize(
    ("codes", "scale", "factor"),
    [("weight", "weight_scale_2", 4), ("weight_packed", "weight_global_scale", 1 / 4)],
)
def test_nvfp4_bytes_mean_what_the_specification_says(tmp_path, codes, scale, factor):
    every_code = [0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE]
    tensors = {
        f"m.{codes}": torch.tensor([every_code * 2], dtype=torch.uint8),
        "m.weight_scale": torch.tensor([[0x38, 0x01]], dtype=torch.uint8).view(E4M3),  # 1, 2^-9
        f"m.{scale}": torch.tensor([4.0]),
    }
    save_file(tensors, tmp_path / "model.safetensors")
    declare(tmp_path, modelopt("NVFP4"))
    block = [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    expected = [value * step * factor for step in (1, 2**-9) for value in block]
    assert Checkpoint.open(tmp_path).tensor("m.weight").tolist() == [expected]


def test_activation_and_cache_scales_are_ignored_only_in_a_quantized_model(export, target_copy):
    scales = {
        f"{QUERY}.input_scale": torch.ones(()),
        "model.layers.0.self_attn.k_scale": torch.ones(1),
    }
    edit_tensors(export, scales)
    assert decoder_weights(Checkpoint.open(export)).format_name == "nvfp4+fp8"
    edit_tensors(target_copy, scales)
    with pytest.raises(CheckpointError, match=r"surplus: .*k_scale"):
        decoder_weights(Checkpoint.open(target_copy))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{UP}.weight_scale", None, "wrongly quantized: {} is missing"),
        (f"{UP}.weight_scale_2", None, "wrongly quantized: {} is missing"),
        ("lm_head.weight_scale", None, "wrongly quantized: {} is missing"),
        (f"{QUERY}.weight_scale", None, "wrongly quantized: {} is missing"),
        (f"{UP}.weight_scale", torch.ones(128, 2).to(E4M3), "{} is [128, 2] instead of [128, 4]"),
        (f"{UP}.weight_scale", torch.ones(128, 4).byte(), "{} is uint8 instead of float8_e4m3fn"),
        (f"{UP}.weight_scale_2", torch.ones(2), "{} is [2] instead of [] or [1]"),
        (f"{QUERY}.weight_scale", torch.ones(64, 2), "{} is [64, 2] instead of"),
        (f"{QUERY}.weight", torch.ones(64, 32).to(E4M3), "misshapen: {} is [64, 32] instead of"),
        (f"{QUERY}.weight_scale_2", torch.ones(()), "surplus: {}"),
        (f"{UP}.pre_quant_scale", torch.ones(64), "surplus: {}"),
        (f"{UP}.weight_zero_point", torch.ones(128, 4), "surplus: {}"),
        ("model.embed_tokens.weight_scale", torch.ones(()), "surplus: {}"),
    ],
)
def test_the_one_wrong_tensor_is_named(export, name, tensor, message):
    edit_tensors(export, {name: tensor})
    with pytest.raises(CheckpointError) as caught:
        decoder_weights(Checkpoint.open(export))
    [fault] = str(caught.value).splitlines()[1:-1]
    assert message.format(name) in fault


def test_a_scale_that_is_not_finite_is_refused(export):
    edit_tensors(export, {f"{QUERY}.weight_scale": torch.tensor(math.nan)})
    with pytest.raises(CheckpointError, match="scale that is not finite"):
        logits(export)


@pytest.mark.parametrize("declared", [None, modelopt("FP8")])
def test_a_format_that_the_config_does_not_declare_is_refused(export, declared):
    edit_json(export / "config.json", quantization_config=declared)
    with pytest.raises(CheckpointError, match=r":\n  wrongly quantized: .*no config declares"):
        decoder_weights(Checkpoint.open(export))


def changed(group, **changes):
    return compressed_tensors((group[0], group[1] | changes))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        *[({"quant_method": name}, name) for name in ("awq", "gptq", "mxfp4", "bitsandbytes")],
        *[(modelopt(name), name) for name in ("NVFP4_AWQ", "W4A16_AWQ", "MXFP8", "INT8")],
        (modelopt("MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "MXFP4"}}), "MXFP4"),
        (modelopt("NVFP4", group_size=32), "group_size 32"),
        (modelopt("NVFP4", pre_quant_scale=True), "pre_quant_scale"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, r"\[64, 64\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (changed(FP8_GROUP, type="int"), "int8"),
        (changed(FP8_GROUP, strategy="group"), "strategy 'group'"),
        (changed(FP8_GROUP, symmetric=False), "symmetric"),
        (changed(NVFP4_GROUP, actorder="group"), "actorder"),
        (compressed_tensors(("mxfp4-pack-quantized", NVFP4_GROUP[1])), "mxfp4"),
        (changed(NVFP4_GROUP) | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (changed(FP8_GROUP) | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        (changed(FP8_GROUP) | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        ({}, "quant_method None"),
        ("fp8", "quantization_config 'fp8'"),
    ],
)
def test_other_methods_are_refused_by_name(settings, named):
    for config in (
        {"quantization_config": settings},
        {"text_config": {"quantization_config": settings}},
    ):
        with pytest.raises(CheckpointError, match=f"a/b is quantized with .*{named}"):
            declared_formats(config, {}, "a/b")


def test_only_a_draft_is_quantized_twice(export):
    weights = decoder_weights(Checkpoint.open(export))
    with pytest.raises(OptionError, match=r"already quantized, in nvfp4\+fp8"):
        weights.set_format("q8_0")
    weights.set_format("q4_0", requantize=True)
    assert weights.format_name == "q4_0"


def test_widening_a_stack_of_different_formats_is_announced(export, caplog):
    plain = {f"{QUERY}.weight": torch.ones(64, 64).bfloat16(), f"{QUERY}.weight_scale": None}
    edit_tensors(export, plain)
    decoder_weights(Checkpoint.open(export)).load(REFERENCE)
    assert f"stores {QUERY}.weight, " in caplog.text


@pytest.fixture(scope="module")
def shapes_27b():
    settings = {key: value for key, value in QWEN3_8_27B.items() if key != "model_type"}
    config = transformers.AutoConfig.for_model("qwen3_5", **settings, vision_config={"depth": 1})
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(config)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    return shapes | {"mtp.fc.weight": (5120, 10240)}


def stored_as(kind, outputs, inputs):
    """The type and shape of each tensor of a module."""
    if kind.startswith("nvfp4"):
        codes, scales = ("U8", [outputs, inputs // 2]), ("F8_E4M3", [outputs, inputs // 16])
        one = "F32", [1] if kind == "nvfp4_packed" else []
        names = ["weight", "weight_scale", "weight_scale_2", "input_scale"]
        if kind == "nvfp4_packed":
            names = ["weight_packed", "weight_scale", "weight_global_scale", "input_global_scale"]
        return dict(zip(names, [codes, scales, one, one], strict=True))
    return {"weight": ("F8_E4M3", [outputs, inputs])} | {
        "fp8_tensor": {"weight_scale": ("F32", []), "input_scale": ("F32", [])},
        "fp8_channel": {"weight_scale": ("BF16", [outputs, 1])},
        "fp8_block": {"weight_scale_inv": ("BF16", [outputs // 128, inputs // 128])},
    }[kind]


def write_hollow(folder, tensors):
    """Shards that are all header: the rest of each file is a hole, which takes no disk."""
    names, shards = list(tensors), {}
    for start in range(0, len(names), 100):
        header, end = {}, 0
        for name in names[start : start + 100]:
            dtype, shape = tensors[name]
            size = math.prod(shape) * {"F32": 4, "BF16": 2}.get(dtype, 1)
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
            shards[name], end = f"{start}.safetensors", end + size
        text = json.dumps(header).encode()
        with (folder / f"{start}.safetensors").open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def test_a_shard_may_be_larger_than_the_memory(tmp_path):
    write_hollow(tmp_path, {f"rows.{index}": ("BF16", [2**16, 2**16]) for index in range(100)})
    (tmp_path / "config.json").write_text("{}")
    assert len(Checkpoint.open(tmp_path).tensors) == 100


@pytest.mark.parametrize(
    ("scheme", "fp8_layers", "formats", "head", "gigabytes"),
    [
        (SCHEMES["modelopt_mixed"], (), "nvfp4+fp8", "nvfp4", 17.6),
        (SCHEMES["modelopt_mixed"]._replace(legacy=True, head=None), (), "nvfp4+fp8", None, 19.4),
        (SCHEMES["compressed_mixed"], range(56, 64), "nvfp4+fp8", "fp8", 19.1),
        (SCHEMES["fp8_block"], (), "fp8", None, 26.9),
    ],
    ids=["modelopt", "modelopt-bf16-head", "compressed-tensors", "fp8"],
)
def test_each_export_of_the_27b_loads_strictly_from_its_headers(
    tmp_path, shapes_27b, scheme, fp8_layers, formats, head, gigabytes
):
    tensors = {}
    for name, shape in shapes_27b.items():
        kind = scheme.kind(name)
        if kind and any(f".layers.{layer}." in name for layer in fp8_layers):
            kind = "fp8_channel"
        module, _, last = name.rpartition(".")
        parts = stored_as(kind, *shape) if kind else {last: ("BF16", shape)}
        tensors |= {f"{module}.{part}": stored for part, stored in parts.items()}
    write_hollow(tmp_path, tensors)
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8_27B))
    declare(tmp_path, scheme.config, scheme.legacy)
    weights = decoder_weights(Checkpoint.open(tmp_path))
    assert (weights.format_name, weights.matrices[HEAD].format) == (formats, head)
    sources = weights.matrices.values()
    held = sum(math.prod(s.shape) * bytes_per_weight(s.dtype, s.format) for s in sources)
    assert round(held / 1e9, 1) == gigabytes
