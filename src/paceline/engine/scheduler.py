"""Decides which sequences take part in a step: first come, first served."""

from collections import deque
from typing import NamedTuple

from paceline.backends.base import Limits
from paceline.engine.counters import Counters
from paceline.engine.pages import PagePool
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Speculator

_PROMPT_SHARE = 4  # while others decode, prompts get one in this many of a step's rows


class Schedule(NamedTuple):
    decoding: list[Sequence]
    chunks: list[tuple[Sequence, int]]  # with how many prompt tokens each computes


class Scheduler:
    def __init__(
        self, pool: PagePool, limits: Limits, speculator: Speculator, counters: Counters
    ) -> None:
        self.pool, self.limits, self.speculator, self.counters = pool, limits, speculator, counters
        self.most_running = min(limits.sequences, limits.rows // speculator.reserved_rows)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def schedule(self) -> Schedule:
        self._make_room()
        schedule = Schedule([sequence for sequence in self.running if sequence.decoding], [])
        for sequence in schedule.decoding:
            self.pool.prepare(sequence, self._reach(sequence))
        rows = self.limits.rows - len(schedule.decoding) * self.speculator.reserved_rows
        if schedule.decoding:
            rows = min(rows, self.limits.rows // _PROMPT_SHARE)
        prefilling = deque(sequence for sequence in self.running if not sequence.decoding)
        while rows and (reading := prefilling.popleft() if prefilling else self._admit()):
            stop = min(reading.computed + rows, reading.prefill_length)
            count = self.pool.prepare(reading, stop) - reading.computed
            schedule.chunks.append((reading, count))
            rows -= count
        return schedule

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
            self.speculator.forget(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def preempt_youngest(self) -> None:
        """It gives up its place, and later computes again what the prefix cache has not kept."""
        youngest = self.running[-1]
        self.remove(youngest)
        if not youngest.finished:
            self.waiting.appendleft(youngest)
            self.counters.preemptions += 1

    def _reach(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + self.speculator.lookahead

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence, self._reach(sequence)):
                index += 1
            else:
                self.preempt_youngest()

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self.most_running:
            return None
        sequence = self.waiting[0]
        if not self.pool.admit(sequence, self._reach(sequence)):
            return None
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence
