"""Runs a reply's grammar ahead, over guesses: what it forces there, and what it rules out.

It has a matcher of its own, so whatever befalls it, the reply stays the same.
"""

import numpy as np

from paceline.drafting.tree import Node
from paceline.sampling.filters import Scores
from paceline.sampling.grammar import Grammar, allowed_mask

_ONE_BY_ONE = 64  # tokens; checking more costs more than a mask of the whole vocabulary


class Scout:
    def __init__(self, grammar: Grammar) -> None:
        self._grammar, self._matcher = grammar, grammar.matcher.deep_copy()
        self._settled = len(grammar.tokens)  # the matcher has read these, and then `_ahead`
        self._ahead: tuple[int, ...] = ()
        self._runs: dict[Node, list[int]] = {}  # of this round

    def forced(self, node: Node) -> int | None:
        """The token that must follow the node, if there is one."""
        if node.parent is None:
            self._runs.clear()
            run = self._grammar.forced
        elif not (run := self._runs.get(node.parent, [])[1:]) and self._go_to(node):
            run = self._matcher.compute_ff_tokens()
        self._runs[node] = run
        return run[0] if run else None

    def permitted(self, node: Node, scores: Scores) -> np.ndarray:
        """Which of the scores' tokens may follow the node."""
        if not self._go_to(node):
            return np.zeros(len(scores.tokens), bool)
        if len(scores.tokens) > _ONE_BY_ONE:
            return np.asarray(allowed_mask(self._matcher, self._grammar.vocab_size)[scores.tokens])
        check = self._matcher.validate_tokens
        return np.array([check([token]) for token in scores.tokens.tolist()], bool)

    def _go_to(self, node: Node) -> bool:
        """False if nothing can follow the node, or the matcher has failed."""
        path = node.path()
        wanted = (*self._grammar.tokens[self._settled :], *path)
        if wanted != self._ahead:
            pairs = enumerate(zip(wanted, self._ahead, strict=False))
            shared = next((i for i, (a, b) in pairs if a != b), min(len(wanted), len(self._ahead)))
            if shared < len(self._ahead):
                self._matcher.rollback(len(self._ahead) - shared)
            if shared < len(wanted):
                self._matcher.consume_tokens(list(wanted[shared:]))
        self._settled, self._ahead = len(self._grammar.tokens), path
        return not self._matcher.is_stopped()
