import ctypes
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paceline import machine
from paceline.backends.cpu.backend import CpuBackend
from paceline.backends.cpu.team import Argument, Call, Stage, Tape, Team
from support.cpu import cpu_backend
from support.models import TargetRunner, random_tokens
from support.ops import assert_identical

PATIENCE = 120  # seconds; only a failure waits this long
Kernel = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def replayer(team, function, counts, factor=1):
    """Replays a stage for each of `counts`, calling `function(stage, item, thread)`."""
    kernel = Kernel(function)
    address = ctypes.cast(kernel, ctypes.c_void_p).value
    stages = [
        Stage(
            counts[index:].ctypes.data,
            factor,
            [Call(address, [Argument(index), Argument(0, per_item=1), Argument(0, per_thread=1)])],
        )
        for index in range(len(counts))
    ]
    tape = Tape(stages, team.threads)
    return lambda keep_alive=kernel: team.replay(tape)


@pytest.mark.parametrize("threads", [1, 2, 3, min(4 * machine.available_cores() + 1, 33)])
def test_each_item_runs_once_and_after_the_stage_before(threads):
    counts, log, rng = np.zeros(6, np.int64), [], np.random.default_rng(0)
    replay = replayer(
        Team(threads, cpu_backend().compiler), lambda *call: log.append(call), counts, factor=3
    )
    for _ in range(10):
        counts[:] = rng.choice([0, 1, 2, 11], len(counts))
        log.clear()
        replay()
        expected = [(stage, item) for stage, n in enumerate(counts) for item in range(3 * n)]
        assert sorted(call[:2] for call in log) == expected
        assert [call[0] for call in log] == [stage for stage, _ in expected]


def test_every_thread_takes_part_and_the_next_stage_waits_for_the_slowest():
    meeting, log = threading.Barrier(3, timeout=PATIENCE), []

    def meet(stage, _item, thread):
        meeting.wait()
        log.append((stage, thread))

    replayer(Team(3, cpu_backend().compiler), meet, np.array([3, 3], np.int64))()
    assert sorted(log[:3]) + sorted(log[3:]) == [(s, t) for s in range(2) for t in range(3)]


def test_programs_of_one_back_end_may_run_from_several_threads(tiny_target):
    runners = [TargetRunner(tiny_target, cpu_backend()) for _ in range(3)]

    def decode(index):
        return runners[index].logits(random_tokens(200, seed=index), chunk=1)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(decode, range(3)))
    for index, logits in enumerate(together):
        assert_identical(logits, decode(index))


@pytest.mark.parametrize("used", [False, True])
def test_helper_threads_end_when_the_back_end_is_dropped(tiny_target, used):
    before = set(threading.enumerate())
    backend = CpuBackend(4)
    helpers = set(threading.enumerate()) - before
    assert len(helpers) == 3
    if used:
        TargetRunner(tiny_target, backend).logits(random_tokens(5))
    del backend
    gc.collect()
    for helper in helpers:
        helper.join(PATIENCE)
        assert not helper.is_alive()


def test_a_program_outlives_its_back_end_and_its_model(tiny_target):
    runner, tokens = TargetRunner(tiny_target, CpuBackend(2)), random_tokens(20)
    place = runner.new_place(len(tokens))
    expected = runner.feed(place, tokens)
    runner.backend = runner.model = runner.cache = None
    gc.collect()
    assert_identical(runner.feed(place, tokens), expected)
