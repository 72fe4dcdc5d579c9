"""Decides which sequences take part in a step: first come, first served."""

from collections import deque
from typing import NamedTuple

from paceline.backends.base import Limits
from paceline.engine.pages import PagePool
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Speculator


class Schedule(NamedTuple):
    decoding: list[Sequence]
    chunks: list[tuple[Sequence, int]]  # with how many prompt tokens each computes


class Scheduler:
    def __init__(self, pool: PagePool, limits: Limits, speculator: Speculator) -> None:
        self.pool, self.limits, self.speculator = pool, limits, speculator
        self.most_running = min(limits.sequences, limits.rows // speculator.reserved_rows)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first

    def schedule(self) -> Schedule:
        self._make_room()
        schedule = Schedule([sequence for sequence in self.running if sequence.decoding], [])
        rows = self.limits.rows - len(schedule.decoding) * self.speculator.reserved_rows
        prefilling = deque(sequence for sequence in self.running if not sequence.decoding)
        while rows and (sequence := prefilling.popleft() if prefilling else self._admit()):
            count = min(rows, sequence.prefill_length - sequence.computed)
            schedule.chunks.append((sequence, count))
            rows -= count
        return schedule

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
            self.pool.release(sequence)
            self.speculator.forget(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def _reserve(self, sequence: Sequence) -> bool:
        return self.pool.grow(sequence, len(sequence.tokens) + self.speculator.lookahead)

    def _make_room(self) -> None:
        """When pages run out the youngest waits, and later computes its tokens again."""
        index = 0
        while index < len(self.running):
            if self._reserve(self.running[index]):
                index += 1
            else:
                youngest = self.running[-1]
                self.remove(youngest)
                self.waiting.appendleft(youngest)

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) == self.most_running:
            return None
        sequence = self.waiting[0]
        self.pool.reuse_prefix(sequence)
        if not self._reserve(sequence):
            self.pool.release(sequence)
            return None
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        self.running.append(self.waiting.popleft())
        return sequence
