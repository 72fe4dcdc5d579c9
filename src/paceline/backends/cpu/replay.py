"""What each thread of a `Team` runs, in Numba. See `drivers` for how it is compiled."""

import numpy as np
from numba import njit

from paceline.backends.cpu.intrinsics import atomic_add, atomic_load, call, pause, pointer
from paceline.backends.cpu.records import INSIDE, MAX_ARGUMENTS, TAPE, THREADS, TICKET, YIELD

# Looking at another thread's share takes a cache line from it, so give it a few microseconds.
_SPINS_BEFORE_HELPING = 200
_SPINS_BEFORE_YIELDING = 2_000
_SPINS_BEFORE_SLEEPING = 8_000  # a few milliseconds: longer than Python takes between steps
_CLAIM_SHARE = 3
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
        call(pointer(state + YIELD, np.int64)[0], (0,))


@njit
def _ends_soon(done: int, items: int, spins: int) -> bool:
    for _ in range(spins):
        if atomic_load(done) == items:
            return True
        pause()
    return False


@njit(error_model="numpy")
def _replay(state: int, thread: int) -> None:
    threads = pointer(state + THREADS, np.int64)[0]
    tape = pointer(state + TAPE, np.int64)[0]
    header = pointer(tape, np.int64)
    counters, line = header[1], header[2]
    at, patience = tape + 24, _SPINS_BEFORE_HELPING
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
            left = size - atomic_load(cursor)
            if turn == 1 and size > 0:  # a neighbour that has not begun is not worth waiting for
                patience = 0 if left == size else _SPINS_BEFORE_HELPING
            while left > 0:
                # Several at a time, since claiming stalls the processor; fewer towards the end.
                claim = 1 + left // _CLAIM_SHARE
                first = atomic_add(cursor, claim)
                for item in range(first, min(first + claim, size)):
                    _run_item(at + 24, stage[2], owner * share + item, thread)
                    finished += 1
                left = size - first - claim
            if finished and atomic_add(done, finished) + finished == items:
                break
            if turn == 0 and _ends_soon(done, items, patience):
                break
        spins = 0
        while atomic_load(done) < items:
            _wait(state, spins)
            spins += 1
        at += 24 + stage[2] * _CALL_BYTES


def work(state: int, thread: int) -> None:
    """Thread 0 leads one replay. Any other helps with replays until it has been idle a while.

    The ticket is odd while a replay is open.
    """
    if thread == 0:
        atomic_add(state + TICKET, 1)
        _replay(state, thread)
        atomic_add(state + TICKET, 1)
        while atomic_load(state + INSIDE):  # the tape may change once all have left it
            _wait(state, _SPINS_BEFORE_YIELDING)
        return
    joined = spins = 0
    while spins < _SPINS_BEFORE_SLEEPING:
        ticket = atomic_load(state + TICKET)
        if ticket % 2 and ticket != joined:
            atomic_add(state + INSIDE, 1)
            if atomic_load(state + TICKET) == ticket:
                _replay(state, thread)
            atomic_add(state + INSIDE, -1)
            joined, spins = ticket, 0
        _wait(state, spins)
        spins += 1
