"""Drafts with a smaller model of the same vocabulary: one pass for each level of the tree.

Its cache shares the target's page numbers, but fills only when it is asked, so after a pause it
first catches up.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

import numpy as np
from torch import Tensor

from paceline.backends.base import Backend, Limits, Ops
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE, Batch, Span
from paceline.drafting.base import FiniteCheck, Guesses
from paceline.drafting.tree import Node, Subject, Tree
from paceline.models.cache import Cache
from paceline.models.decoder import Decoder
from paceline.models.head import CandidateHead
from paceline.sampling.filters import Scores

_CANDIDATES = 12


@dataclass
class _Progress:
    """How far the small model has got with one sequence."""

    cached: int  # committed tokens in its cache
    tree: Tree | None = None  # this round's nodes, which follow them there
    marked: int = 0  # how many of the sequence's pages are noted as filled


class SmallModelDrafter:
    """With a `head` it scores a few candidates; without, every token, through its own head."""

    def __init__(
        self,
        name: str,
        model: Decoder,
        head: CandidateHead | None,
        backend: Backend,
        cache: Cache,
        limits: Limits,
        target_vocabulary: int,
    ) -> None:
        self.limits = limits
        self.finite = FiniteCheck(name)
        # Models of one family may pad the same vocabulary to different sizes.
        self.vocabulary = np.arange(min(model.config.vocab_size, target_vocabulary))
        self.progress: dict[Subject, _Progress] = {}
        self.page_keys: dict[int, bytes] = {}  # of the pages that this model has filled

        def graph(ops: Ops) -> Sequence[Tensor]:
            hidden, _ = model(ops, cache.layers)
            return head.top(ops, hidden, _CANDIDATES) if head else [model.lm_head(ops, hidden)]

        self.program = backend.compile(graph, limits)

    def rows_needed(self, node: Node) -> int | None:
        if node.parent is None:
            return max(1, len(node.subject.tokens) - self._progress(node.subject).cached)
        tree = self._progress(node.subject).tree
        return 1 if tree and node.parent in tree.rows and len(tree.nodes) < MAX_TREE_NODES else None

    def guess(self, nodes: Sequence[Node]) -> list[Guesses | None]:
        asked: dict[Subject, list[Node]] = {}
        for node in nodes:
            asked.setdefault(node.subject, []).append(node)
        answers: dict[Node, Guesses | None] = {}
        spans: list[Span] = []
        waiting: list[Node] = []
        for subject, own in asked.items():
            span = self._from_root(own[0]) if own[0].parent is None else self._deeper(subject, own)
            if sum(len(other.tokens) for other in (*spans, span)) > self.limits.rows:
                answers.update(zip(waiting, self._run(spans), strict=True))
                spans, waiting = [], []
            spans.append(span)
            waiting += own[: len(span.outputs)]
        answers.update(zip(waiting, self._run(spans), strict=True))
        for subject in asked:
            self._mark_filled(subject, len(subject.tokens))
        return [answers.get(node) for node in nodes]

    def read_prompt(self, subject: Subject) -> None:
        self._catch_up(subject, len(subject.tokens) - 1)

    def forget(self, subject: Subject) -> None:
        self.progress.pop(subject, None)

    def _from_root(self, root: Node) -> Span:
        subject, progress = root.subject, self._progress(root.subject)
        self._keep_right_guesses(subject)
        self._catch_up(subject, len(subject.tokens) - PAGE_SIZE)
        progress.tree = Tree(root)
        start = min(progress.cached, len(subject.tokens) - 1)
        return Span.chunk(subject.place, start, subject.tokens[start:], output=True)

    def _keep_right_guesses(self, subject: Subject) -> None:
        """The last tree's nodes that came true need no second pass, if they lie in place."""
        progress = self._progress(subject)
        tree, progress.tree = progress.tree, None
        if tree:
            for row, token in enumerate(subject.tokens[progress.cached : -1]):
                if tree.children.get((row, token)) != row + 1:
                    break
                progress.cached += 1

    def _deeper(self, subject: Subject, nodes: Sequence[Node]) -> Span:
        tree = self._progress(subject).tree
        assert tree is not None
        known = len(tree.nodes)
        for node in nodes[: MAX_TREE_NODES - known]:
            tree.add(node)
        return tree.span(skip=known)

    def _catch_up(self, subject: Subject, stop: int) -> None:
        for start in range(self._progress(subject).cached, stop, self.limits.rows):
            end = min(start + self.limits.rows, stop)
            self._run([Span.chunk(subject.place, start, subject.tokens[start:end], output=False)])
            self._mark_filled(subject, end)

    def _progress(self, subject: Subject) -> _Progress:
        if subject not in self.progress:  # pages from the prefix cache may hold its keys already
            pages = zip(subject.place.pages, subject.page_keys, strict=False)
            filled = takewhile(lambda page: self.page_keys.get(page[0]) == page[1], pages)
            self.progress[subject] = _Progress(PAGE_SIZE * len(list(filled)))
        return self.progress[subject]

    def _mark_filled(self, subject: Subject, count: int) -> None:
        full = min(count // PAGE_SIZE, len(subject.page_keys))
        progress = self._progress(subject)
        for index in range(progress.marked, full):
            self.page_keys[subject.place.pages[index]] = subject.page_keys[index]
        progress.marked, progress.cached = full, count

    def _run(self, spans: Sequence[Span]) -> list[Guesses | None]:
        last = len(self.vocabulary) - 1
        for span in spans:
            end = span.stored + len(span.tokens)
            for page in span.place.pages[span.stored // PAGE_SIZE : -(-end // PAGE_SIZE)]:
                self.page_keys.pop(page, None)
        spans = [
            replace(span, tokens=[min(token, last) for token in span.tokens]) for span in spans
        ]
        values, *tokens = (part.numpy(force=True) for part in self.program(Batch(spans)))
        if tokens:
            rows = [
                Scores(*row).take(row[0] <= last) for row in zip(tokens[0], values, strict=True)
            ]
        else:
            rows = [Scores(self.vocabulary, row[: last + 1].copy()) for row in values]
        usable = (len(row.tokens) and self.finite.passes(row.values) for row in rows)
        return [Guesses(row) if ok else None for row, ok in zip(rows, usable, strict=True)]
