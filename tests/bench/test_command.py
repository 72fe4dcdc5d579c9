import json

import pytest

from paceline.cli.main import main
from paceline.cli.options import ModelOptions


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run.json"


@pytest.fixture
def bench(tmp_path, out, tiny_target, capsys):
    """Runs the command on three prompts, and returns its status and what it printed."""
    prompts = tmp_path / "prompts.jsonl"
    lines = [("a", "one two one two"), ("b", "three four"), ("a", "five six")]
    prompts.write_text("\n".join(json.dumps({"task": t, "prompt": p}) for t, p in lines))

    def run(*options, model=tiny_target):
        arguments = ["bench", model, "--prompts", prompts, "--out", out, "--max-tokens", 8]
        with pytest.raises(SystemExit) as caught:
            main([str(argument) for argument in (*arguments, *options)])
        return caught.value.code, capsys.readouterr()

    return run


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_plain_and_speculative_give_the_same_texts(bench, out, tiny_draft, temperature):
    status, printed = bench(
        "--draft", tiny_draft, "--temperature", temperature, "--repeats", 2, "--json"
    )
    result = json.loads(printed.out)
    assert status == 0
    assert result == json.loads(out.read_text())
    assert result["complete"]
    assert {"model", "weight_format", "draft", "device", "threads"} <= set(result["setup"])
    assert list(result["tasks"]) == ["a", "b"]
    assert list(result["overall"]) == ["speculative", "plain"]
    plain = result["overall"]["plain"]
    assert (plain["identical"], plain["replies"], plain["acceptance_length"]) == (6, 6, 1)


def test_a_model_that_drafts_for_itself_is_always_accepted(bench, out, tiny_target):
    bench("--draft", tiny_target, "--spec-tokens", 2, "--max-tokens", 7, "--no-plain")
    [figures] = json.loads(out.read_text())["overall"].values()
    assert figures["acceptance_length"] == 3
    assert figures["acceptance_by_position"] == [1, 1]


def test_a_peer_is_timed_on_the_same_batches(bench, out, mock_peer):
    status, printed = bench("--draft", "none", "--peer", f"echo={mock_peer.url}", "--streams", 2)
    assert status == 0
    assert "Speedup: plain over this row" in printed.out
    assert out.with_suffix(".png").exists()
    trials = json.loads(out.read_text())["trials"]
    assert [[reply["text"] for reply in trial["replies"]["echo"]] for trial in trials] == [
        ["one two one two ", "three four "],
        ["five six ", "one two one two "],
    ]
    assert [len(trial["replies"]["plain"]) for trial in trials] == [2, 2]


def test_peers_alone_are_compared_with_the_first_and_no_model_loads(
    bench, out, mock_peer, monkeypatch
):
    monkeypatch.delattr(ModelOptions, "load")
    mock_peer.stats = {"rounds": 2, "accepted_per_position": [2], "drafted": 6}
    peers = "--peer", f"ours={mock_peer.url}", "--peer", f"plain={mock_peer.url}"
    status, printed = bench("--peers-only", *peers, "--limit", 1)
    assert status == 0
    assert "Speedup: ours over this row" in printed.out
    assert "over HTTP" in printed.out
    assert out.with_suffix(".png").exists()
    ours, other = json.loads(out.read_text())["overall"].values()
    assert (ours["acceptance_length"], ours["acceptance_by_position"]) == (2, [1])
    assert other["identical"] == 1


def test_a_prompt_that_is_too_long_is_named_before_any_trial(bench, out, tmp_path):
    (tmp_path / "long.txt").write_text("Hi\n" + "word " * 100)
    status, printed = bench("--prompts", tmp_path / "long.txt", "--max-model-len", 256)
    assert (status, "Prompt 2 " in printed.err, out.exists()) == (2, True, False)


def test_a_run_that_fails_keeps_its_finished_trials(bench, out, mock_peer):
    mock_peer.answers_left = 3  # the warm-up and two prompts
    status, printed = bench("--draft", "none", "--peer", mock_peer.url)
    result = json.loads(out.read_text())
    assert (status, result["complete"], len(result["trials"])) == (2, False, 2)
    assert "Stopped after 2 of 3 trials" in printed.out
    assert "overloaded" in printed.err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task", "c"], "No prompt has the task 'c'"),
        (["--limit", 2, "--streams", 3], "the run has 2"),
        (["--temperature", -1], "temperature"),
        (["--repeats", 0], "--repeats"),
        (["--peer", "nowhere"], "not an HTTP URL"),
        (["--peers-only"], "nothing to time"),
        (["--peers-only", "--peer", "nowhere", "--threads", 1], "Give them to the servers"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(bench, tmp_path, out, options, message):
    status, printed = bench(*options, model=tmp_path / "absent")
    assert status == 2
    assert message in printed.err
    assert not out.exists()
