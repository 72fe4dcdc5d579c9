"""What a new user gets wrong with `train` and `check`."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
import torch

from paceline.checkpoint.source import Checkpoint
from paceline.training.run_record import RunRecord, target_digest
from support.gguf_files import gguf_copy


@pytest.mark.parametrize("limit", ["--steps", "--minutes"])
def test_a_limit_too_far_to_show_as_time_left_is_refused(command, tmp_path, limit):
    result = command("train", "model", "--out", tmp_path, limit, 10**15)
    assert (result.status, "less than" in result.err) == (2, True)


def test_init_takes_the_built_in_draft_by_its_name(command, tiny_target, tmp_path):
    result = command("train", tiny_target, "--out", tmp_path, "--init", "built-in")
    assert "its width (hidden_size) is 576" in result.err


def test_init_refuses_a_model(command, tiny_target, tmp_path):
    result = command("train", tiny_target, "--out", tmp_path, "--init", tiny_target)
    assert (result.status, "is not a DFlash draft" in result.err) == (2, True)


def test_a_record_that_is_cut_short_does_not_cost_the_draft(command, tiny_draft, tmp_path):
    out = shutil.copytree(tiny_draft, tmp_path / "run")
    (out / "run.json").write_text("{")
    result = command("train", "model", "--out", out)
    assert (result.status, "--init" in result.err) == (2, True)


def test_a_file_name_that_is_not_utf_8_is_printed(command, monkeypatch):
    record = RunRecord(target="model", target_digest="", prompt_files=["caf\udce9.txt"])
    monkeypatch.setattr("paceline.training.trainer.train", lambda *_: record)
    result = command("train", "model", "--out", "run", "--json")
    assert json.loads(result.out)["prompt_files"] == record.prompt_files


@pytest.mark.parametrize(("available", "warned"), [(10**6, True), (10**12, False)])
def test_a_lack_of_memory_is_foretold_and_explained(
    command, tiny_target, tmp_path, monkeypatch, available, warned
):
    def run_out(supply):
        raise torch.OutOfMemoryError

    machine = SimpleNamespace(available_memory=lambda: available, available_cores=lambda: 1)
    monkeypatch.setattr("paceline.training.trainer.machine", machine)
    monkeypatch.setattr("paceline.training.supply.Supply.held_out", run_out)
    result = command("train", tiny_target, "--out", tmp_path, "--backend", "reference")
    assert ("the system may kill it" in result.err) == warned
    assert (result.status, "ran out of the GPU's memory" in result.err) == (2, True)


@pytest.mark.parametrize("draft", ["none", "lookup"])
def test_check_needs_a_draft_before_it_needs_the_model(command, tmp_path, draft):
    result = command("check", tmp_path / "absent", "--draft", draft)
    assert (result.status, "no draft model to check" in result.err) == (2, True)


def test_check_names_a_prompt_that_is_too_long(command, tiny_target, tiny_draft, tmp_path):
    (tmp_path / "long.txt").write_text("Hi\n" + "word " * 100)
    options = "--prompts", tmp_path / "long.txt", "--max-model-len", 256
    result = command("check", tiny_target, "--draft", tiny_draft, *options)
    assert (result.status, "Prompt 2 " in result.err) == (2, True)


def test_a_quantized_target_keeps_the_digest_of_its_widened_tensors(tiny_target, tmp_path):
    gguf_copy(tmp_path / "model.gguf", tiny_target, "Q4_0")
    checkpoint = Checkpoint.open(tmp_path / "model.gguf")
    starts = (checkpoint.tensor(name).flatten()[:256] for name in sorted(checkpoint.tensors))
    values = b"".join(start.float().numpy().astype("<f4").tobytes() for start in starts)
    assert target_digest(checkpoint) == hashlib.sha256(values).hexdigest()
