"""The step loop. Each sequence gives a step either a chunk of its prompt or a tree."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from paceline.backends.batch import Span
from paceline.drafting.tree import Node, Tree
from paceline.engine.counters import Counters
from paceline.engine.pages import PagePool
from paceline.engine.scheduler import Schedule, Scheduler
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Proposal, Speculator
from paceline.engine.target import Logits, Step, Target
from paceline.engine.turns import Turns
from paceline.engine.verification import walk

logger = logging.getLogger("paceline")


class Engine:
    def __init__(
        self,
        target: Target,
        pool: PagePool,
        speculator: Speculator,
        clock: Callable[[], float] = time.perf_counter,
        work_clock: Callable[[], float] | None = None,
    ) -> None:
        """`work_clock` times steps for the speculator, and may leave out what happens only once."""
        self.work_clock = work_clock or clock
        self.target, self.pool, self.speculator, self.clock = target, pool, speculator, clock
        self.counters = Counters()
        self.scheduler = Scheduler(pool, target.limits, speculator, self.counters)
        self.turns = Turns()  # threads that share the engine `add` and `step` within a turn
        self.failures = 0  # sequences that `guarded_step` has failed since a step succeeded
        self._interrupted: list[Sequence] = []  # those of a step that raised

    def add(self, sequence: Sequence, submitted_at: float | None = None) -> None:
        """Its time to the first token counts from `submitted_at` on `clock`, or else from now."""
        sequence.submitted_at = self.clock() if submitted_at is None else submitted_at
        self.scheduler.add(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.turns.between(lambda: self.scheduler.remove(sequence))

    def step(self) -> list[Sequence]:
        """Returns the sequences that may have new tokens, or have finished."""
        scheduler, self._interrupted = self.scheduler, []
        try:
            if any(schedule := scheduler.schedule()):
                self._run(schedule)
        except BaseException:
            # Half a step leaves keys and states that fit no tokens, so all start over.
            self._interrupted = scheduler.running.copy()
            for sequence in reversed(self._interrupted):
                scheduler.preempt(sequence)
            raise
        advanced = scheduler.running.copy()
        for sequence in advanced:
            if sequence.finished:
                scheduler.remove(sequence)
        return advanced

    def guarded_step(self) -> list[Sequence]:
        """As `step`, for requests that must not answer for each other's faults.

        The sequences of a step that fails go on one at a time. One that fails alone gets the error.
        """
        try:
            advanced, self.failures = self.step(), 0
        except Exception as error:  # noqa: BLE001 (its reader raises it)
            advanced = self._interrupted or list(islice(self.scheduler.waiting, 1))
            self._blame(advanced, error)
        return advanced

    def _blame(self, sequences: list[Sequence], error: Exception) -> None:
        if len(sequences) > 1:
            kind = type(error).__name__
            logger.warning("A step failed (%s), so its requests go on one at a time.", kind)
            self.scheduler.suspects = {sequence for sequence in sequences if not sequence.finished}
            return
        [culprit] = sequences
        culprit.error = error
        self.scheduler.remove(culprit)
        self.scheduler.suspects.clear()
        self.failures += 1

    def _run(self, schedule: Schedule) -> None:
        decoding, chunks = schedule
        spans = [(sequence, _chunk(sequence, count)) for sequence, count in chunks]
        if chunks and len(self.scheduler.running) == 1:
            [(only, count)] = chunks
            if only.computed + count == len(only.tokens) and only.room > 1:  # after its first token
                self.speculator.read_prompt(only)
        proposals = self.speculator.propose(decoding, sum(count for _, count in chunks))
        trees = [(s, proposal.tree) for s, proposal in zip(decoding, proposals, strict=True)]

        started = self.work_clock()
        logits = self.target.run(Step(trees, spans))
        seconds, now = self.work_clock() - started, self.clock()

        row = self._verify(decoding, proposals, logits, now)
        self.speculator.learn(seconds)
        for sequence, span in spans:
            self._finish_chunk(sequence, span, logits, row, now)
            row += len(span.outputs)
        self.counters.steps += 1

    def _verify(
        self, sequences: list[Sequence], proposals: list[Proposal], logits: Logits, now: float
    ) -> int:
        """Takes each tree's tokens that stand, and makes the caches forget the rest.

        Returns the number of the trees' rows.
        """
        paths, kept, first = [], [], 0
        for sequence, proposal in zip(sequences, proposals, strict=True):
            path = walk(sequence, proposal, logits, first, now)
            sequence.tally.count_round(proposal.tree, len(path) - 1)
            del path[len(sequence.tokens) - 1 - sequence.computed :]  # a last token is not cached
            paths.append((sequence, path))
            if self.pool.states:
                kept.append((sequence, [first + row for row in path]))
            first += len(proposal.tree.nodes)
        self.target.keep(paths)
        for sequence, path in paths:
            sequence.computed += len(path)
            self.counters.generated_tokens += len(path)
            self.pool.publish(sequence)
        if self.pool.states:
            self.pool.states.after_round(kept)
        return first

    def _finish_chunk(
        self, sequence: Sequence, span: Span, logits: Logits, first: int, now: float
    ) -> None:
        """Its results start at row `first`. A prompt's last chunk gives the first token."""
        sequence.computed += len(span.tokens)
        if sequence.scoring:
            sequence.score(lambda at: logits.row(first + at - span.stored), sequence.computed)
        self.pool.publish(sequence)
        if self.pool.states:
            self.pool.states.after_chunk(sequence)
        if sequence.computed == len(sequence.tokens):
            last = first + len(span.outputs) - 1
            walk(sequence, Proposal(Tree(Node.root(sequence))), logits, last, now)
            self.counters.prompt_tokens += sequence.prompt_length
            self.counters.cached_tokens += sequence.cached_tokens
            self.counters.generated_tokens += sequence.generated


def _chunk(sequence: Sequence, count: int) -> Span:
    start, end = sequence.computed, sequence.computed + count
    last = end == len(sequence.tokens)
    span = Span.chunk(sequence.place, start, sequence.tokens[start:end], output=last)
    return replace(span, outputs=range(count)) if sequence.scoring else span
