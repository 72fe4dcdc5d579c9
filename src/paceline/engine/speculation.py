"""What the step loop asks of a way of speculating, and the simplest: a chain of fixed length."""

from collections.abc import Callable
from collections.abc import Sequence as Items
from typing import Literal, NamedTuple, Protocol

import numpy as np

from paceline.drafting.base import Drafter, Guesses
from paceline.drafting.tree import Node, Tree
from paceline.engine.sequence import Sequence
from paceline.outputs import Source
from paceline.sampling import rejection
from paceline.sampling.filters import Scores
from paceline.sampling.rejection import Draw, RejectionMethod

DraftSampling = Literal["coupled", "greedy", "probabilistic"]


class Proposal(NamedTuple):
    tree: Tree
    # Under rejection sampling: given the logits by row, the round's tokens.
    judge: Callable[[Callable[[int], np.ndarray]], list[int]] | None = None


class Speculator(Protocol):
    lookahead: int  # cache slots that a round may write beyond a sequence's tokens
    reserved_rows: int  # rows of a step that each decoding sequence must be left

    def read_prompt(self, sequence: Sequence) -> None:
        """The engine's only sequence is about to get its first token."""

    def propose(self, sequences: Items[Sequence], prompt_rows: int) -> list[Proposal]:
        """A tree for each sequence, in a step that also holds `prompt_rows` other rows."""

    def learn(self, step_seconds: float) -> None:
        """The proposals were verified, in that time, and their sequences have the new tokens."""

    def forget(self, sequence: Sequence) -> None: ...


class FixedChain:
    """The published algorithm: `width` guesses a round. With no drafter, plain decoding."""

    def __init__(
        self,
        drafter: Drafter | None = None,
        width: int = 0,
        sampling: DraftSampling = "coupled",
        rejection_method: RejectionMethod = "standard",
    ) -> None:
        self.drafter, self.lookahead, self.reserved_rows = drafter, width, 1 + width
        self.sampling, self.rejection_method = sampling, rejection_method

    def read_prompt(self, sequence: Sequence) -> None:
        if self.drafter:
            self.drafter.read_prompt(sequence)

    def propose(self, sequences: Items[Sequence], prompt_rows: int) -> list[Proposal]:
        trees = {sequence: Tree(Node.root(sequence)) for sequence in sequences}
        draws: dict[Sequence, list[Draw]] = {sequence: [] for sequence in sequences}
        growing = list(sequences)
        for depth in range(self.lookahead):
            assert self.drafter is not None
            growing = [s for s in growing if len(trees[s].nodes) > depth and s.room > depth]
            if not growing:
                break
            ends = [trees[sequence].nodes[-1] for sequence in growing]
            for sequence, end, guesses in zip(growing, ends, self.drafter.guess(ends), strict=True):
                if found := _within_grammar(sequence, end, guesses):
                    scores, source = found
                    draws[sequence].append(self._pick(sequence, scores, depth))
                    trees[sequence].add(Node(sequence, draws[sequence][-1].token, end, source))
        return [self._proposal(s, trees[s], draws[s]) for s in sequences]

    def learn(self, step_seconds: float) -> None:
        pass

    def forget(self, sequence: Sequence) -> None:
        if self.drafter:
            self.drafter.forget(sequence)

    def _rejects(self, sequence: Sequence) -> bool:
        samples = sequence.sampler.temperature > 0
        return self.sampling == "probabilistic" and samples and sequence.speculate

    def _pick(self, sequence: Sequence, scores: Scores, depth: int) -> Draw:
        if self._rejects(sequence):
            return rejection.draw(sequence.sampler, scores, depth)
        if self.sampling == "coupled":
            scores = sequence.sampler.anticipate(scores, depth)
        return Draw(int(scores.tokens[scores.values.argmax()]), scores)

    def _proposal(self, sequence: Sequence, tree: Tree, draws: list[Draw]) -> Proposal:
        if not self._rejects(sequence):
            return Proposal(tree)
        method, sampler = self.rejection_method, sequence.sampler
        return Proposal(tree, lambda logits: rejection.verify(method, sampler, draws, logits))


def _within_grammar(
    sequence: Sequence, node: Node, guesses: Guesses | None
) -> tuple[Scores, Source] | None:
    """What to guess from after the node, and whose idea that is."""
    scout = sequence.scout
    if scout and (token := scout.forced(node)) is not None:
        return Scores(np.array([token]), np.zeros(1, np.float32)), "grammar"
    if guesses is None:
        return None
    scores = guesses.scores
    if scout:
        scores = scores.take(scout.permitted(node, scores))
    return (scores, "lookup" if guesses.matches else "draft") if len(scores.tokens) else None
