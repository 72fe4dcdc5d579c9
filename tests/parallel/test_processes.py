"""How ranks start and end. Each of these tests starts processes of its own."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from paceline import PacelineError
from paceline.loading import leader
from paceline.parallel.exchange import Exchange
from paceline.parallel.link import Link
from paceline.parallel.team import Team
from support.engines import load
from support.ranks import is_gone, listening_addresses, workers_of
from support.replies import greedy, spy
from support.waiting import wait_until

PROMPT = "Hello"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

SCRIPT_WITH_NO_GUARD = """
import sys
from paceline import LLM, SamplingParams

llm = LLM(sys.argv[1], draft="none", device="cpu", threads=2, tensor_parallel_size=2)
[reply] = llm.generate("Hello", SamplingParams(max_tokens=8, ignore_eos=True))
print(reply.token_ids, flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def expected(tiny_target):
    return load(tiny_target).generate(PROMPT, greedy(8))[0].token_ids


def test_a_script_listens_on_loopback_only_and_its_death_leaves_nothing(
    tiny_target, tmp_path, expected
):
    (script := tmp_path / "script.py").write_text(SCRIPT_WITH_NO_GUARD)
    (temporary := tmp_path / "temporary").mkdir()
    (tmp_path / "work").mkdir()
    (tmp_path / "work/torch.py").write_text("raise SystemExit('imported from the working folder')")
    with subprocess.Popen(
        [sys.executable, script, tiny_target],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path / "work",
        env=os.environ | {"TMPDIR": str(temporary)},
    ) as running:
        assert json.loads(running.stdout.readline()) == expected
        first = psutil.Process(running.pid)
        [worker] = first.children()
        for process in (first, worker):
            assert {address.ip for address in listening_addresses(process)} == {"127.0.0.1"}
        assert list(temporary.glob("paceline-*"))
        running.kill()
    wait_until(lambda: is_gone(worker))
    assert not list(temporary.glob("paceline-*"))


def test_workers_stay_for_the_last_engine_and_no_longer(tiny_target, expected):
    llm = load(tiny_target, tensor_parallel_size=2)
    [worker], plain = workers_of(llm), llm.without_draft()
    folder = llm.loader.team.workers.store_file.parent
    del llm
    gc.collect()
    assert plain.generate(PROMPT, greedy(8))[0].token_ids == expected
    del plain
    gc.collect()
    assert is_gone(worker)
    assert not folder.exists()


def test_a_death_within_a_step_is_named_and_ends_every_rank(tiny_target, monkeypatch):
    llm = load(tiny_target, tensor_parallel_size=3)
    workers, exchange, calls = workers_of(llm), Exchange._from_every_rank, []

    def killing(*arguments):
        calls.append(None)
        if len(calls) == 10:
            workers[1].send_signal(signal.SIGKILL)
        return exchange(*arguments)

    monkeypatch.setattr(Exchange, "_from_every_rank", killing)
    message = "Rank 2 was killed by signal 9.* load the model again"
    with pytest.raises(PacelineError, match=message):
        llm.generate(PROMPT, greedy(8))
    assert all(map(is_gone, workers))
    assert not llm.loader.healthy
    exchanges = len(calls)
    for later in (lambda: llm.generate(PROMPT, greedy(8)), llm.without_draft):
        with pytest.raises(PacelineError, match=message):
            later()
    assert len(calls) == exchanges


def test_a_worker_that_cannot_start_is_an_error(tiny_target, monkeypatch):
    monkeypatch.setattr(leader, "WORKER_MODULE", "paceline.missing")
    before = psutil.Process().children()
    with pytest.raises(PacelineError, match="exited with status 1 as it started"):
        load(tiny_target, tensor_parallel_size=3)
    assert set(psutil.Process().children()) <= set(before)


def test_a_crash_while_a_worker_loads_is_reported(tiny_target, monkeypatch):
    """At the worst moment: the ranks stop just as rank 0 is about to look in the store."""
    asked, all_posted, folders = spy(monkeypatch, Team, "ask"), Link._all_posted, []

    def look_too_late(link, topic):
        for team in [team for team, name, *_ in asked if name == "build"]:
            folders.append(team.workers.store_file.parent)
            (folders[-1] / "crash").touch()
            wait_until(team._watch.stopped.is_set)
            assert folders[-1].exists()
        return all_posted(link, topic)

    monkeypatch.setattr(Link, "_all_posted", look_too_late)
    monkeypatch.setattr(leader, "WORKER_MODULE", "support.crashing_worker")
    before = psutil.Process().children()
    with pytest.raises(PacelineError, match=r"Rank 1 failed \(OSError: the disk is gone\)"):
        load(tiny_target, tensor_parallel_size=2)
    assert set(psutil.Process().children()) <= set(before)
    assert not folders[-1].exists()


def test_under_torchrun_rank_0_alone_runs_each_command(tiny_target, expected):
    script = Path(__file__).with_name("two_commands.py")
    done = subprocess.run([*TORCHRUN, script, tiny_target], stdout=subprocess.PIPE, check=True)
    replies = map(json.loads, done.stdout.splitlines())
    assert [reply["token_ids"] for reply in replies] == [expected] * 2
