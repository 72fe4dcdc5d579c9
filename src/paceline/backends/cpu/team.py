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
from numba import njit

from paceline.backends.cpu.intrinsics import atomic_add, atomic_load, call, pause, pointer

MAX_ARGUMENTS = 8
_SPINS_BEFORE_YIELDING = 2_000
_SPINS_BEFORE_SLEEPING = 8_000  # a few milliseconds: longer than Python takes between steps

# Byte offsets in the team's shared state, a cache line apart.
_TICKET, _INSIDE, _TAPE, _YIELD, _THREADS = 0, 64, 128, 136, 144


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


_CALL_BYTES = 8 * (1 + 3 * MAX_ARGUMENTS)


@njit(inline="always")
def _argument(at: int, index: int, item: int, thread: int) -> int:
    words = pointer(at + 8 + 24 * index, np.int64)
    return int(words[0] + words[1] * item + words[2] * thread)


@njit
def _run_item(calls: int, count: int, item: int, thread: int) -> None:
    for at in range(calls, calls + count * _CALL_BYTES, _CALL_BYTES):
        arguments = (
            _argument(at, 0, item, thread),
            _argument(at, 1, item, thread),
            _argument(at, 2, item, thread),
            _argument(at, 3, item, thread),
            _argument(at, 4, item, thread),
            _argument(at, 5, item, thread),
            _argument(at, 6, item, thread),
            _argument(at, 7, item, thread),
        )
        call(pointer(at, np.int64)[0], arguments)


@njit
def _wait(state: int, spins: int) -> None:
    if spins < _SPINS_BEFORE_YIELDING:
        pause()
    else:
        call(pointer(state + _YIELD, np.int64)[0], (0,))


@njit(error_model="numpy")
def _replay(state: int, thread: int) -> None:
    threads = pointer(state + _THREADS, np.int64)[0]
    tape = pointer(state + _TAPE, np.int64)[0]
    header = pointer(tape, np.int64)
    counters, line = header[1], header[2]
    at = tape + 24
    for index in range(header[0]):
        stage = pointer(at, np.int64)
        items = pointer(stage[0], np.int64)[0] * stage[1]
        done = counters + threads * line + 8 * index
        share = (items + threads - 1) // threads
        for turn in range(threads):
            owner = (thread + turn) % threads
            cursor = counters + owner * line + 8 * index
            size = min(share, items - owner * share)
            finished = 0
            while atomic_load(cursor) < size:
                item = atomic_add(cursor, 1)
                if item < size:
                    _run_item(at + 24, stage[2], owner * share + item, thread)
                    finished += 1
            if finished and atomic_add(done, finished) + finished == items:
                break
        spins = 0
        while atomic_load(done) < items:
            _wait(state, spins)
            spins += 1
        at += 24 + stage[2] * _CALL_BYTES


@njit("void(int64, int64)", nogil=True, cache=True)
def _work(state: int, thread: int) -> None:
    """Thread 0 leads one replay. Any other helps with replays until it has been idle a while.

    The ticket is odd while a replay is open.
    """
    if thread == 0:
        atomic_add(state + _TICKET, 1)
        _replay(state, thread)
        atomic_add(state + _TICKET, 1)
        while atomic_load(state + _INSIDE):  # the tape may change once all have left it
            _wait(state, _SPINS_BEFORE_YIELDING)
        return
    joined = spins = 0
    while spins < _SPINS_BEFORE_SLEEPING:
        ticket = atomic_load(state + _TICKET)
        if ticket % 2 and ticket != joined:
            atomic_add(state + _INSIDE, 1)
            if atomic_load(state + _TICKET) == ticket:
                _replay(state, thread)
            atomic_add(state + _INSIDE, -1)
            joined, spins = ticket, 0
        _wait(state, spins)
        spins += 1


def _help(state: np.ndarray, thread: int, wanted: threading.Event, ended: threading.Event) -> None:
    address = state.ctypes.data
    while wanted.wait() and not ended.is_set():
        _work(address, thread)
        wanted.clear()
        if ended.is_set():
            return


def _dismiss(ended: threading.Event, wanted: Sequence[threading.Event]) -> None:
    for event in (ended, *wanted):
        event.set()


class Team:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.state = np.zeros(24, np.int64)
        self.address = self.state.ctypes.data
        give_way = ctypes.CDLL(None).sched_yield
        self.state[_YIELD // 8] = ctypes.cast(give_way, ctypes.c_void_p).value or 0
        self.state[_THREADS // 8] = threads
        self.lock = threading.Lock()
        self.wanted = [threading.Event() for _ in range(1, threads)]
        ended = threading.Event()
        for thread, wanted in enumerate(self.wanted, start=1):
            arguments = (self.state, thread, wanted, ended)
            threading.Thread(target=_help, args=arguments, name="paceline", daemon=True).start()
        weakref.finalize(self, _dismiss, ended, self.wanted)

    def replay(self, tape: Tape) -> None:
        with self.lock:
            tape.counters.fill(0)
            self.state[_TAPE // 8] = tape.address
            for wanted in self.wanted:
                if not wanted.is_set():
                    wanted.set()
            _work(self.address, 0)
