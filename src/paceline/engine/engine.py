"""The step loop. Each sequence gives a step either a chunk of its prompt or a tree."""

import time
from collections.abc import Callable

from paceline.backends.batch import Batch, Span
from paceline.drafting.tree import Node, Tree
from paceline.engine.pages import PagePool
from paceline.engine.scheduler import Scheduler
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Proposal, Speculator
from paceline.engine.target import Target
from paceline.engine.turns import Turns
from paceline.engine.verification import walk


class Engine:
    def __init__(
        self,
        target: Target,
        pool: PagePool,
        speculator: Speculator,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.target, self.pool, self.speculator, self.clock = target, pool, speculator, clock
        self.scheduler = Scheduler(pool, target.limits, speculator)
        self.turns = Turns()  # threads that share the engine `add` and `step` within a turn

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.turns.between(lambda: self.scheduler.remove(sequence))

    def step(self) -> None:
        decoding, chunks = self.scheduler.schedule()
        if not (decoding or chunks):
            return
        chunk_spans = [self._chunk(sequence, count) for sequence, count in chunks]
        proposals = self.speculator.propose(decoding, sum(count for _, count in chunks))

        started = self.clock()
        logits = self.target.run(Batch([p.tree.span() for p in proposals] + chunk_spans))
        now = self.clock()

        paths, first = [], 0
        for sequence, proposal in zip(decoding, proposals, strict=True):
            nodes, path = proposal.tree.nodes, walk(sequence, proposal, logits, first, now)
            sequence.count_round(len(nodes) - 1, max(node.depth for node in nodes), len(path) - 1)
            paths.append((sequence, path))
            first += len(nodes)
        self.target.keep(paths)
        for sequence in decoding:
            sequence.computed = len(sequence.tokens) - 1
        self.speculator.learn(now - started)

        for sequence, count in chunks:
            sequence.computed += count
            if sequence.computed == len(sequence.tokens):
                walk(sequence, Proposal(Tree(Node.root(sequence))), logits, first, now)
                first += 1
        for sequence in (*decoding, *(sequence for sequence, _ in chunks)):
            self.pool.publish(sequence)
            if sequence.finished:
                self.scheduler.remove(sequence)

    def _chunk(self, sequence: Sequence, count: int) -> Span:
        start, end = sequence.computed, sequence.computed + count
        last = end == len(sequence.tokens)
        if last and sequence.room and len(self.scheduler.running) == 1:
            self.speculator.read_prompt(sequence)
        return Span.chunk(sequence.place, start, sequence.tokens[start:end], output=last)
