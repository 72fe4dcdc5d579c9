"""A run's folder: resuming it, extending it, and leaving other folders alone."""

import errno
import hashlib
import json
import os
import shutil
import struct
from itertools import count

import pytest
import torch
from safetensors.torch import save_file

from paceline.checkpoint.source import Checkpoint
from paceline.errors import PacelineError
from paceline.training.card import render_card
from paceline.training.clock import RunningTime
from paceline.training.run_folder import RunFolder
from paceline.training.run_record import RunRecord, target_digest
from support.tiny import edit_json, make_draft, make_target, read_json


class Killed(BaseException):
    pass


def stop_at(step, kind):
    def watch(progress):
        if progress.record.steps == step:
            raise kind

    return watch


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.stat().st_size}


def test_ctrl_c_saves_and_the_same_call_resumes(run_briefly, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_briefly(tmp_path, steps=8, watch=stop_at(3, KeyboardInterrupt))
    assert read_json(tmp_path / "run.json")["steps"] == 3
    steps = set()
    run_briefly(tmp_path, steps=8, watch=lambda progress: steps.add(progress.record.steps))
    assert steps == set(range(3, 9))


def test_a_killed_run_resumes_from_its_last_save(run_briefly, tmp_path):
    with pytest.raises(Killed):
        run_briefly(tmp_path, steps=8, watch=stop_at(6, Killed))
    (tmp_path / ".paceline-partial").write_bytes(b"half a file")
    assert read_json(tmp_path / "run.json")["steps"] == 4
    assert [point.steps for point in run_briefly(tmp_path, steps=8).curve] == [4, 8]


@pytest.mark.parametrize("whole_files", range(6))
def test_a_disk_that_fills_at_any_file_leaves_a_run_that_resumes(
    run_briefly, tmp_path, monkeypatch, whole_files
):
    written = count()

    def fill_up(descriptor):
        if next(written) == whole_files:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("paceline.training.run_folder.os.fsync", fill_up)
    with pytest.raises(PacelineError, match=r"No space left.*same command"):
        run_briefly(tmp_path, steps=1)
    assert run_briefly(tmp_path, steps=1).steps == 1


def test_a_failed_save_keeps_the_one_before(run_briefly, trained, trained_copy, monkeypatch):
    def fill_up(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("paceline.training.run_folder.os.fsync", fill_up)
    with pytest.raises(PacelineError, match="No space left"):
        run_briefly(trained_copy, steps=151)
    assert contents(trained_copy) == contents(trained)


def test_a_finished_run_is_left_as_it_is(run_briefly, trained, trained_copy):
    assert run_briefly(trained_copy, steps=150).steps == 150
    assert contents(trained_copy) == contents(trained)


def test_more_minutes_extend_a_run_under_another_recipe(
    run_training, served, tiny_target, trained_copy, monkeypatch
):
    edit_json(trained_copy / "run.json", seconds=600.0)
    monkeypatch.setattr("paceline.training.shape._WINDOW", 7)
    config = read_json(trained_copy / "config.json")
    changes = {"anchors": 32, "label_tokens": 3}
    record = run_training(trained_copy, minutes=11, changes=changes, clock=count().__next__)
    assert record.steps > 150
    assert 660 <= record.seconds < 680
    assert read_json(trained_copy / "config.json") == config
    assert served(tiny_target, trained_copy) > 1.5


def test_a_run_of_the_first_version_opens(run_briefly, tiny_target, tmp_path):
    make_draft(tmp_path, tiny_target)
    first_version = {
        "format": "paceline-training-run",
        "version": 1,
        "target": "somewhere/else",
        "target_digest": target_digest(Checkpoint.open(tiny_target)),
        "init": None,
        "prompt_files": ["mine.txt"],
        "steps": 7,
        "seconds": 12.5,
        "answer_tokens": 900,
        "curve": [{"steps": 7, "seconds": 12.5, "acceptance_length": 1.01}],
    }
    (tmp_path / "run.json").write_text(json.dumps(first_version))
    assert [point.steps for point in run_briefly(tmp_path, steps=8).curve] == [7, 8]


def test_the_targets_digest_stays_what_the_first_version_wrote(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {"b": torch.arange(300.0).bfloat16(), "a": torch.ones(2, 2)}
    save_file(tensors, tmp_path / "model.safetensors")
    expected = hashlib.sha256(struct.pack("<260f", 1, 1, 1, 1, *range(256))).hexdigest()
    assert target_digest(Checkpoint.open(tmp_path)) == expected


@pytest.mark.parametrize(
    ("change", "complaint"), [({"version": 2}, "Upgrade"), ({"steps": "many"}, "steps is 'many'")]
)
def test_an_unreadable_record_is_refused(run_briefly, trained_copy, change, complaint):
    edit_json(trained_copy / "run.json", **change)
    with pytest.raises(PacelineError, match=complaint):
        run_briefly(trained_copy, steps=200)


def test_a_run_that_lost_its_weights_does_not_start_over(run_briefly, trained_copy):
    (trained_copy / "model.safetensors").unlink()
    with pytest.raises(PacelineError, match="has lost its model"):
        run_briefly(trained_copy, steps=200)


@pytest.mark.parametrize("stray", [{}, {"run.json": '{"steps": 3}'}])
def test_a_folder_that_is_not_a_run_is_refused_untouched(run_briefly, tiny_draft, tmp_path, stray):
    folder = shutil.copytree(tiny_draft, tmp_path / "theirs")
    for name, text in stray.items():
        (folder / name).write_text(text)
    before = sorted(os.listdir(folder)), contents(folder)
    with pytest.raises(PacelineError, match="not a training run"):
        run_briefly(folder, steps=1)
    assert (sorted(os.listdir(folder)), contents(folder)) == before


def test_a_file_is_refused_as_the_folder(run_briefly, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(PacelineError, match="another --out"):
        run_briefly(tmp_path / "notes", steps=1)


def test_a_run_is_not_resumed_for_another_model_or_start(
    run_briefly, trained, trained_copy, tiny_draft, tmp_path
):
    with pytest.raises(PacelineError, match="has other weights"):
        run_briefly(trained_copy, make_target(tmp_path / "other", seed=1), steps=200)
    with pytest.raises(PacelineError, match="began from scratch"):
        run_briefly(trained_copy, init=str(tiny_draft), steps=200)
    assert contents(trained_copy) == contents(trained)


def test_a_run_follows_its_model_to_another_folder(run_briefly, trained_copy, target_copy):
    assert run_briefly(trained_copy, target_copy, steps=151).steps == 151


def test_two_processes_cannot_share_a_run(run_briefly, tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(PacelineError, match="Another process"):
        run_briefly(tmp_path, steps=1)


def test_disk_use_does_not_grow_with_the_run(run_briefly, trained, tmp_path):
    run_briefly(tmp_path, steps=15)
    short, long = contents(tmp_path), contents(trained)
    files = {"config.json", "model.safetensors", "run.json", "README.md", "curve.png"}
    assert set(short) == set(long) == files
    assert long["curve.png"].startswith(b"\x89PNG")
    sizes = [sum(map(len, each.values())) - len(each["curve.png"]) for each in (short, long)]
    assert abs(sizes[0] - sizes[1]) < 200


def test_the_card_names_the_target_the_data_and_the_acceptance(trained, tiny_target):
    card, record = (trained / "README.md").read_text(), read_json(trained / "run.json")
    assert f"`{tiny_target}`" in card
    assert f"{record['answer_tokens']:,} tokens" in card
    assert f"**{record['curve'][-1]['acceptance_length']:.2f}**" in card


def test_the_card_keeps_its_credits_and_says_when_a_run_is_unfinished(run_briefly, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run_briefly(tmp_path, steps=4, credit="Some data, MIT", watch=stop_at(1, KeyboardInterrupt))
    assert "not finished:** this is 25%" in (tmp_path / "README.md").read_text()
    run_briefly(tmp_path, steps=4)
    card = (tmp_path / "README.md").read_text()
    assert "Some data, MIT" in card
    assert "not finished" not in card


def test_time_spent_stopped_does_not_count_and_more_cores_count_once():
    wall, processor = iter([0, 10, 1010, 1020]), iter([0, 20, 21, 41])
    clock = RunningTime(wall.__next__, processor.__next__)
    assert [clock() for _ in range(3)] == [10, 11, 21]


def test_names_stay_text_in_the_card():
    record = RunRecord(target="a`<img src=x>\n# b", target_digest="", prompt_files=["\x1b[2J"])
    card = render_card(record, "curve.png")
    assert "`` a`<img src=x>\\n# b ``" in card
    assert "`\\x1b[2J`" in card
