"""Decides which sequences take part in a step: first come, first served."""

from collections import OrderedDict
from typing import NamedTuple

from paceline.backends.base import Limits
from paceline.engine.counters import Counters
from paceline.engine.pages import PagePool
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Speculator

_PROMPT_SHARE = 4  # while others decode, prompts get one in this many of a step's rows
_SCORED_ROWS = 128  # of prompts in a step, when each row has a vocabulary's worth of logits


class Schedule(NamedTuple):
    decoding: list[Sequence]
    chunks: list[tuple[Sequence, int]]  # with how many prompt tokens each computes


class Scheduler:
    def __init__(
        self, pool: PagePool, limits: Limits, speculator: Speculator, counters: Counters
    ) -> None:
        self.pool, self.limits, self.speculator, self.counters = pool, limits, speculator, counters
        self.most_running = min(limits.sequences, limits.rows // speculator.reserved_rows)
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()  # a queue that any may leave
        self.running: list[Sequence] = []  # oldest first
        self.suspects: set[Sequence] = set()  # while there are any, sequences run one at a time
        # Trying it again would hash its prompt at every step, so that waits until pages are freed
        # or a prompt that it may share has been read.
        self._refused: Sequence | None = None

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def schedule(self) -> Schedule:
        self._make_room()
        decoding, prefilling, chunks = [], [], []
        for sequence in self.running:
            if sequence.decoding:
                self.pool.prepare(sequence, self._reach(sequence))
                decoding.append(sequence)
            else:
                prefilling.append(sequence)
        rows = self.limits.rows - len(decoding) * self.speculator.reserved_rows
        if decoding:
            rows = min(rows, self.limits.rows // _PROMPT_SHARE)
        while rows and (reading := prefilling.pop(0) if prefilling else self._admit()):
            if reading.scoring:
                rows = min(rows, _SCORED_ROWS)
            stop = min(reading.computed + rows, reading.prefill_length)
            count = self.pool.prepare(reading, stop) - reading.computed
            chunks.append((reading, count))
            rows -= count
        if chunks:
            self._refused = None
        return Schedule(decoding, chunks)

    def remove(self, sequence: Sequence) -> None:
        """For good. One that has left already is ignored."""
        if sequence in self.running:
            self._stop(sequence)
        elif sequence in self.waiting:
            del self.waiting[sequence]
        else:
            return
        self.suspects.discard(sequence)
        self.counters.add(sequence.tally)

    def preempt(self, sequence: Sequence) -> None:
        """It gives up its place, and later computes again what the prefix cache has not kept."""
        if sequence.finished:
            self.remove(sequence)
            return
        self._stop(sequence)
        self.add(sequence)
        self.waiting.move_to_end(sequence, last=False)
        self.counters.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence)
        self.speculator.forget(sequence)
        self._refused = None

    def _reach(self, sequence: Sequence) -> int:
        return len(sequence.tokens) + self.speculator.lookahead

    def _make_room(self) -> None:
        index = 0
        while index < len(self.running):
            sequence = self.running[index]
            if self.pool.grow(sequence, self._reach(sequence)):
                index += 1
            else:
                self.preempt(self.running[-1])

    def _admit(self) -> Sequence | None:
        if not self.waiting or len(self.running) >= (1 if self.suspects else self.most_running):
            return None
        sequence = next(iter(self.waiting))
        if sequence is self._refused or not self.pool.admit(sequence, self._reach(sequence)):
            self._refused = sequence
            return None
        if not sequence.generated:
            sequence.cached_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return sequence
