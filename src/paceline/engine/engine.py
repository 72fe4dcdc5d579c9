"""The step loop. Each sequence gives a step either a chunk of its prompt or a tree."""

import time
from collections.abc import Callable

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

    def add(self, sequence: Sequence) -> None:
        self.scheduler.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        self.turns.between(lambda: self.scheduler.remove(sequence))

    def step(self) -> None:
        schedule = self.scheduler.schedule()
        if not any(schedule):
            return
        try:
            self._run(schedule)
        except BaseException:
            # Half a step leaves keys and states that fit no tokens, so all start over.
            while self.scheduler.running:
                self.scheduler.preempt_youngest()
            raise
        for sequence in [sequence for sequence in self.scheduler.running if sequence.finished]:
            self.scheduler.remove(sequence)

    def _run(self, schedule: Schedule) -> None:
        decoding, chunks = schedule
        chunk_spans = [(sequence, self._chunk(sequence, count)) for sequence, count in chunks]
        proposals = self.speculator.propose(decoding, sum(count for _, count in chunks))
        trees = [(s, proposal.tree) for s, proposal in zip(decoding, proposals, strict=True)]

        started = self.work_clock()
        logits = self.target.run(Step(trees, chunk_spans))
        seconds, now = self.work_clock() - started, self.clock()

        self._verify(decoding, proposals, logits, now)
        self.speculator.learn(seconds)
        self._finish_chunks(chunks, logits, sum(len(p.tree.nodes) for p in proposals), now)
        self.counters.steps += 1

    def _verify(
        self, sequences: list[Sequence], proposals: list[Proposal], logits: Logits, now: float
    ) -> None:
        """Takes each tree's tokens that stand, and makes the caches forget the rest."""
        paths, kept, first = [], [], 0
        for sequence, proposal in zip(sequences, proposals, strict=True):
            nodes, path = proposal.tree.nodes, walk(sequence, proposal, logits, first, now)
            sequence.count_round(len(nodes) - 1, max(node.depth for node in nodes), len(path) - 1)
            self.counters.count_round(proposal.tree, len(path) - 1)
            del path[len(sequence.tokens) - 1 - sequence.computed :]  # a last token is not cached
            paths.append((sequence, path))
            kept.append((sequence, [first + row for row in path]))
            first += len(nodes)
        self.target.keep(paths)
        for sequence, path in paths:
            sequence.computed += len(path)
            self.counters.generated_tokens += len(path)
            self.pool.publish(sequence)
        if self.pool.states:
            self.pool.states.after_round(kept)

    def _finish_chunks(
        self, chunks: list[tuple[Sequence, int]], logits: Logits, first: int, now: float
    ) -> None:
        """A prompt's last chunk gives the first token, from row `first` on of `logits`."""
        for sequence, count in chunks:
            sequence.computed += count
            self.pool.publish(sequence)
            if self.pool.states:
                self.pool.states.after_chunk(sequence)
            if sequence.computed == len(sequence.tokens):
                walk(sequence, Proposal(Tree(Node.root(sequence))), logits, first, now)
                first += 1
                self.counters.prompt_tokens += sequence.prompt_length
                self.counters.cached_tokens += sequence.cached_tokens
                self.counters.generated_tokens += sequence.generated

    def _chunk(self, sequence: Sequence, count: int) -> Span:
        start, end = sequence.computed, sequence.computed + count
        last = end == len(sequence.tokens)
        if last and sequence.room and len(self.scheduler.running) == 1:
            self.speculator.read_prompt(sequence)
        return Span.chunk(sequence.place, start, sequence.tokens[start:end], output=last)
