"""A standing team of threads that replays recorded kernel calls in one compiled call.

A tape is a list of stages. A stage makes the same few calls for each of its items (rows, panels,
heads), and starts when the one before has finished. Threads wait for items, never for each other:
each takes its own share and then helps with the others', so one that is asleep or pushed off its
core holds nothing up.
"""

import ctypes
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from paceline.backends.cpu.compiler import Compiler
from paceline.backends.cpu.records import MAX_ARGUMENTS, TAPE, THREADS, YIELD


class Argument(NamedTuple):
    """The value `first + item * per_item + thread * per_thread`."""

    first: int
    per_item: int = 0
    per_thread: int = 0


class Call(NamedTuple):
    kernel: int  # its address
    arguments: Sequence[Argument]


class Stage(NamedTuple):
    counter: int  # the address of an int64, read at each replay
    factor: int  # items for each one counted
    calls: list[Call]


class Tape:
    """Stages as one int64 array: a header, then each stage followed by its calls."""

    def __init__(self, stages: Sequence[Stage], threads: int) -> None:
        # A line for each thread's next item in every stage, and one for the items done.
        self.counters = np.zeros((threads + 1, len(stages) + 8), np.int64)
        words = [len(stages), self.counters.ctypes.data, self.counters.strides[0]]
        for stage in stages:
            words += [stage.counter, stage.factor, len(stage.calls)]
            for kernel, arguments in stage.calls:
                assert len(arguments) <= MAX_ARGUMENTS
                words.append(kernel)
                words += [word for argument in arguments for word in argument]
                words += [0] * 3 * (MAX_ARGUMENTS - len(arguments))
        self.words = np.array(words, np.int64)
        self.address: int = self.words.ctypes.data


class _Work:
    """A thread's compiled loop, which frees the GIL. A helper may outlive its team inside it."""

    def __init__(self, compiler: Compiler, state: np.ndarray) -> None:
        self.loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(compiler.driver("work"))
        self.address = state.ctypes.data
        self.addressed = compiler, state

    def __call__(self, thread: int) -> None:
        self.loop(self.address, thread)


def _help(work: _Work, thread: int, wanted: threading.Event, ended: threading.Event) -> None:
    while wanted.wait() and not ended.is_set():
        work(thread)
        wanted.clear()
        if ended.is_set():
            return


def _dismiss(ended: threading.Event, wanted: Sequence[threading.Event]) -> None:
    for event in (ended, *wanted):
        event.set()


class Team:
    def __init__(self, threads: int, compiler: Compiler) -> None:
        self.threads = threads
        self.state = np.zeros(24, np.int64)
        self.work = _Work(compiler, self.state)
        give_way = ctypes.CDLL(None).sched_yield
        self.state[YIELD // 8] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self.state[THREADS // 8] = threads
        self.lock = threading.Lock()
        self.wanted = [threading.Event() for _ in range(1, threads)]
        ended = threading.Event()
        for thread, wanted in enumerate(self.wanted, start=1):
            arguments = (self.work, thread, wanted, ended)
            threading.Thread(target=_help, args=arguments, name="paceline", daemon=True).start()
        weakref.finalize(self, _dismiss, ended, self.wanted)

    def replay(self, tape: Tape) -> None:
        with self.lock:
            tape.counters.fill(0)
            self.state[TAPE // 8] = tape.address
            for wanted in self.wanted:
                if not wanted.is_set():
                    wanted.set()
            self.work(0)
