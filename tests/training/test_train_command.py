import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.tiny import read_json


def test_one_command_makes_a_draft_that_generate_takes(command, tiny_target, tmp_path):
    prompts, out = tmp_path / "mine.txt", tmp_path / "new/draft"
    prompts.write_bytes(b"\xef\xbb\xbfFirst\r\n\r\nSecond\r\n")
    small = "--max-model-len", 96, "--threads", 1
    result = command(
        "train", tiny_target, "--out", out, "--steps", 2, "--prompts", prompts, *small, "--json"
    )
    assert result.status == 0
    assert json.loads(result.out) == read_json(out / "run.json")
    assert "held-out acceptance length" in result.err
    assert " left" in result.err
    assert "`mine.txt`" in (out / "README.md").read_text()
    reply = command(
        "generate", tiny_target, "Hi", "--draft", out, "--spec-tokens", 3, *small, "--json"
    )
    assert json.loads(reply.out)["stats"]["drafted"] > 0


def test_a_bad_prompt_line_is_named_before_anything_is_made(command, tiny_target, tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"prompt": "Fine"}\n\n{"prompt": 3}\n')
    out = tmp_path / "draft"
    result = command("train", tiny_target, "--out", out, "--prompts", tmp_path / "mine.jsonl")
    assert result.status == 2
    assert "line 3" in result.err
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "value"),
    [("minutes", "0"), ("minutes", "nan"), ("steps", "0"), ("precision", "f8"), ("threads", "0")],
)
def test_a_bad_option_is_named(command, tiny_target, tmp_path, name, value):
    result = command("train", tiny_target, "--out", tmp_path, f"--{name}", value)
    assert result.status == 2
    assert f"{name} is" in result.err


def test_two_ranks_train_one_draft_on_different_data(tiny_target, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = Path(__file__).with_name("train_one_rank.py")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(
        [*launcher, *loopback, script, tiny_target, tmp_path], check=True, env=environment
    )
    first, second = (read_json(tmp_path / f"rank{rank}.json") for rank in range(2))
    assert first["weights"] == second["weights"]
    assert first["losses"] != second["losses"]
    assert sum(first["losses"][-4:]) < 0.9 * sum(first["losses"][:4])
    assert read_json(tmp_path / "run0/run.json")["steps"] == len(second["losses"]) == 30
    assert not (tmp_path / "run1").exists()
