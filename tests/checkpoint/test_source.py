import codecs
import os
import shutil
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.checkpoint.source import Checkpoint
from paceline.errors import CheckpointError
from support.tiny import edit_json, make_target

INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(tmp_path):
    return make_target(tmp_path / "sharded", shards=True)


def shapes_of(checkpoint):
    return {name: info.shape for name, info in checkpoint.tensors.items()}


def test_sharded_and_single_files_give_the_same_tensors(tiny_target, sharded):
    expected = load_file(tiny_target / "model.safetensors")
    assert len(list(sharded.glob("*.safetensors"))) > 2
    for checkpoint in (Checkpoint.open(tiny_target), Checkpoint.open(str(sharded))):
        assert shapes_of(checkpoint) == {name: t.shape for name, t in expected.items()}
        assert all(torch.equal(checkpoint.tensor(name), t) for name, t in expected.items())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensors_keep_their_stored_type(tmp_path, dtype):
    checkpoint = Checkpoint.open(make_target(tmp_path, dtype=dtype))
    assert checkpoint.tensors["lm_head.weight"].dtype == dtype
    assert checkpoint.tensor("lm_head.weight").dtype == dtype


def test_tensors_of_every_size_are_found_in_their_file(target_copy):
    stored = {
        "odd": torch.arange(3, dtype=torch.uint8),
        "empty": torch.zeros(0, 2),
        "scalar": torch.tensor(2.5),
        "flags": torch.tensor([True, False]),
        "wide": torch.arange(6).view(2, 3),
    }
    file = target_copy / "model.safetensors"
    save_file(stored, file)
    checkpoint = Checkpoint.open(target_copy)
    torch.testing.assert_close({name: checkpoint.tensor(name) for name in stored}, stored)
    file.write_bytes(file.read_bytes() + bytes(8))  # this would shift them all
    with pytest.raises(CheckpointError, match="damaged"):
        Checkpoint.open(target_copy)


@pytest.mark.skipif(sys.platform != "linux", reason="counts resident pages as Linux does")
def test_a_tensor_is_resident_only_from_its_use_until_it_is_dropped(target_copy):
    size = 64 * 2**20
    save_file({"big": torch.ones(size // 4)}, target_copy / "model.safetensors")
    checkpoint, process = Checkpoint.open(target_copy), psutil.Process()
    start = process.memory_info().rss
    tensor = checkpoint.tensor("big")
    assert process.memory_info().rss - start < size / 4
    assert tensor.max() == 1
    in_use = process.memory_info().rss
    del tensor
    assert in_use - process.memory_info().rss > size * 3 / 4


def test_writing_to_a_tensor_leaves_the_file_alone(target_copy):
    checkpoint = Checkpoint.open(target_copy)
    checkpoint.tensor("model.norm.weight").zero_()
    assert checkpoint.tensor("model.norm.weight").any()


def test_the_fingerprint_follows_the_weight_files(target_copy, tmp_path):
    first = Checkpoint.open(target_copy).fingerprint
    (tmp_path / "link").symlink_to(target_copy)
    assert Checkpoint.open(tmp_path / "link").fingerprint == first
    os.utime(target_copy / "model.safetensors", ns=(1, 1))
    assert Checkpoint.open(target_copy).fingerprint != first


def test_json_may_be_absent_or_begin_with_a_byte_order_mark(tiny_target, target_copy):
    config = target_copy / "config.json"
    config.write_bytes(codecs.BOM_UTF8 + config.read_bytes())
    checkpoint = Checkpoint.open(target_copy)
    assert checkpoint.config == Checkpoint.open(tiny_target).config
    assert checkpoint.read_json("absent.json") == {}


@pytest.mark.parametrize(
    "content", [b"", b'{"a": ', b"[1]", b"\xff\xfe{}", b"[" * 100_000], ids=len
)
def test_a_damaged_config_is_named(target_copy, content):
    (target_copy / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=r"config\.json.*again"):
        Checkpoint.open(target_copy)


@pytest.mark.parametrize(
    "name", ["", "./absent", "/absent/model", "a/b/c", "a/b.gguf", "a b", "a\0", "x" * 999]
)
def test_a_mistyped_path_is_refused_without_asking_the_hub(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert not Checkpoint.is_local(name)
    with pytest.raises(CheckpointError, match="is not a folder"):
        Checkpoint.open(name)


def test_a_file_or_a_folder_without_a_model_is_refused(tiny_target, tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        Checkpoint.open(tiny_target / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        Checkpoint.open(tmp_path)


def test_pickled_weights_are_never_read(target_copy):
    (target_copy / "model.safetensors").rename(target_copy / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"Only safetensors.*pickled"):
        Checkpoint.open(target_copy)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_file_is_named(target_copy, kept):
    file = target_copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is cut short"):
        Checkpoint.open(target_copy)


def test_a_missing_shard_is_named(sharded):
    shard = max(sharded.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(CheckpointError, match=shard.name):
        Checkpoint.open(sharded)


def test_a_tensor_in_two_shards_is_refused(sharded):
    first, second, *_ = sorted(sharded.glob("*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(CheckpointError, match="is in both"):
        Checkpoint.open(sharded)


@pytest.mark.parametrize(
    "weight_map",
    [None, {}, {"a": 1}, {"a": "../b.safetensors"}, {"a": "/b.safetensors"}, {"a": "b.bin"}],
)
def test_an_index_may_only_name_safetensors_in_its_folder(sharded, weight_map):
    edit_json(sharded / INDEX, weight_map=weight_map)
    with pytest.raises(CheckpointError, match="needs a weight_map"):
        Checkpoint.open(sharded)


def test_every_kind_of_wrong_tensor_is_named_at_once(target_copy):
    stored = {
        "right": torch.zeros(2),
        "wide": torch.zeros(2, 4),
        "packed": torch.zeros(2, dtype=torch.int8),
        "extra": torch.zeros(1),
        "rotary.inv_freq": torch.zeros(1),
    }
    save_file(stored, target_copy / "model.safetensors")
    expected = {"right": (2,), "wide": (2, 3), "packed": (2,), "absent": (1,)}
    with pytest.raises(CheckpointError) as caught:
        Checkpoint.open(target_copy).check_tensors(expected, ignored=["*.inv_freq"])
    assert str(caught.value).splitlines()[1:-1] == [
        "  missing: absent",
        "  surplus: extra",
        "  misshapen: wide is [2, 4] instead of [2, 3]",
        "  not BF16, FP16 or FP32: packed is int8",
    ]


def test_matching_tensors_pass_and_long_lists_are_cut_short(tiny_target):
    checkpoint = Checkpoint.open(tiny_target)
    checkpoint.check_tensors(shapes_of(checkpoint))
    with pytest.raises(CheckpointError, match=f"and {len(checkpoint.tensors) - 8} more"):
        checkpoint.check_tensors({})
