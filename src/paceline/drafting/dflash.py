"""Drafts with DFlash: one pass scores a whole block, and every later question is a look-up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.backends.base import Backend, Limits, Ops
from paceline.backends.batch import Batch, Span
from paceline.backends.reference import ReferenceOps
from paceline.drafting.base import FiniteCheck, Guesses
from paceline.drafting.tree import Node, Subject
from paceline.models.cache import Cache
from paceline.models.dflash import DFlash
from paceline.models.head import CandidateHead
from paceline.sampling.filters import Scores


class _Block(NamedTuple):
    candidates: np.ndarray  # [depth, K]
    scores: np.ndarray  # [depth, predecessors, K]; one predecessor in the first generation


class DFlashDrafter:
    def __init__(
        self,
        name: str,
        model: DFlash,
        embedding: Tensor,
        head: CandidateHead,
        backend: Backend,
        cache: Cache,
        limits: Limits,
        depth: int,
    ) -> None:
        self.model, self.cache, self.limits, self.depth = model, cache, limits, depth
        self.tap_layers = model.config.target_layer_ids
        self.finite = FiniteCheck(name)
        self.blocks: dict[Subject, _Block] = {}
        # `Ops.predecessors` takes the anchor's row to guess nothing. Where it does guess, the
        # selector's last step follows the program.
        late_selector = model.candidate_selector if model.config.sample_from_anchor else None
        self.late_selector = late_selector

        def graph(ops: Ops) -> Sequence[Tensor]:  # `self` in it would keep the weights alive
            hidden = model(ops, embedding, cache.layers)
            if late_selector:
                gate = late_selector.hidden_projection(ops, hidden)
                return *model.candidates(ops, hidden, head), gate
            return model.lattice(ops, hidden, head)

        self.graph, self.program = graph, backend.compile(graph, limits)

    def write_context(self, ops: Ops, taps: Sequence[Tensor]) -> None:
        """Part of every step of the target, so the context is whole even while drafting pauses."""
        self.model.write_context(ops, taps, self.cache.layers)

    def rows_needed(self, node: Node) -> int | None:
        if node.parent is None:
            return self._block_rows(node.subject)
        return None if self._predecessor(node) is None else 0

    def guess(self, nodes: Sequence[Node]) -> list[Guesses | None]:
        subjects = [node.subject for node in nodes if node.parent is None]
        at_a_time = self.limits.rows // (self.depth + 1)
        for first in range(0, len(subjects), at_a_time):
            self._run(subjects[first : first + at_a_time])
        return [self._after(node) for node in nodes]

    def read_prompt(self, subject: Subject) -> None:
        pass  # the target's own steps have written the context

    def forget(self, subject: Subject) -> None:
        self.blocks.pop(subject, None)

    def span(self, subject: Subject) -> Span:
        config, rows = self.model.config, self._block_rows(subject)
        tokens = [subject.tokens[-1]] + [config.mask_token_id] * (rows - 1)
        span = Span.block(subject.place, len(subject.tokens) - 1, tokens)
        span.outputs = range(config.first_guessing_row, rows)
        return span

    def _block_rows(self, subject: Subject) -> int:
        return self.model.config.first_guessing_row + min(self.depth, subject.room)

    def _lattice(self, batch: Batch) -> Sequence[Tensor]:
        if not self.late_selector:
            return self.program(batch)
        candidates, unary, gate = self.program(batch)
        predecessors = candidates.roll(1, dims=0)
        for span, start in zip(batch.spans, batch.starts, strict=False):
            predecessors[start] = span.tokens[0]
        ops = ReferenceOps(batch, candidates.device)
        return candidates, self.late_selector.link(ops, gate, unary, predecessors, candidates)

    def _run(self, subjects: Sequence[Subject]) -> None:
        spans = [self.span(subject) for subject in subjects]
        candidates, scores = (part.numpy(force=True).copy() for part in self._lattice(Batch(spans)))
        if self.model.head_tokens is not None:
            candidates = self.model.head_tokens[candidates]
        scores = scores.reshape(len(candidates), -1, candidates.shape[1])
        first = 0
        for subject, span in zip(subjects, spans, strict=True):
            rows = slice(first, first := first + len(span.outputs))
            self.forget(subject)
            if self.finite.passes(scores[rows]):
                self.blocks[subject] = _Block(candidates[rows], scores[rows])

    def _predecessor(self, node: Node) -> int | None:
        """Which of its depth's lines of scores follows the node, if it is on the lattice."""
        block = self.blocks.get(node.subject)
        if block is None or node.depth >= len(block.candidates):
            return None
        if not node.depth or block.scores.shape[1] == 1:
            return 0
        earlier: list[int] = block.candidates[node.depth - 1].tolist()
        return earlier.index(node.token) if node.token in earlier else None

    def _after(self, node: Node) -> Guesses | None:
        if (predecessor := self._predecessor(node)) is None:
            return None
        candidates, scores = self.blocks[node.subject]
        return Guesses(Scores(candidates[node.depth], scores[node.depth, predecessor]))
