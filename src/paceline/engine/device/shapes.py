"""The shapes of trees whose tokens the device fills in, and which shapes have paid."""

import heapq
from collections import defaultdict
from collections.abc import Iterable
from collections.abc import Sequence as Items
from itertools import accumulate
from typing import TypeAlias

from paceline.backends.batch import MAX_TREE_NODES
from paceline.drafting.tree import Node, Subject, Tree

# A node: the rank of each guess on the way to it, among those after its parent. 0 is the best.
Path: TypeAlias = tuple[int, ...]

_PRIOR_ODDS = (0.7, 0.35, 0.25, 0.2)  # by rank, once the better ranks have been wrong
_PRIOR_TRIALS = 2.0
# What is left of the counts after a trial, and after a round. Odds that are no longer tried so
# drift back to the prior, until they are.
_TRIAL_MEMORY, _ROUND_MEMORY = 0.99, 0.998
_REGROWTH = 8  # rounds


class Sketch(Tree):
    """A tree whose guesses are known by their ranks until `fill`."""

    def __init__(self, subject: Subject, paths: Iterable[Path], coupled: bool) -> None:
        """`paths` come after their parents. Those that are too deep to be of use are left out."""
        super().__init__(Node.root(subject))
        nodes: dict[Path, Node] = {(): self.nodes[0]}
        room, self.ranks = subject.room, [0]
        self.coupled = coupled  # whether the ranks count the sampler's noise
        for path in paths:
            if len(path) <= room:
                nodes[path] = Node(subject, path[-1], nodes[path[:-1]])
                self.add(nodes[path])
                self.ranks.append(path[-1])

    def fill(self, tokens: Items[int]) -> None:
        """Takes a token for each row after the root. With none, no guess can be accepted."""
        self.children = {}
        for row, token in enumerate(tokens, 1):
            self.nodes[row].token = token
            self.children.setdefault((self.parents[row], token), row)


class Shapes:
    """How often a guess of each depth and rank has been right, and the best trees by that."""

    def __init__(self, depth: int) -> None:
        self.depth, self.rounds = depth, 0
        self.counts: defaultdict[tuple[int, int], list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._grow()

    def best(self, nodes: int) -> list[Path]:
        """Depth first: the likeliest chain then needs no keys moved, and no state run again."""
        return sorted(self.likeliest[: nodes - 1])

    def expected_tokens(self, nodes: int) -> float:
        return self.yields[min(nodes, len(self.yields)) - 1]

    def learn(self, sketch: Sketch, tokens: Items[int]) -> None:
        """`tokens` are those that did follow the root."""
        reached = 0
        for depth, token in enumerate(tokens):
            for row in [row for row, parent in enumerate(sketch.parents) if parent == reached]:
                right = sketch.children.get((reached, token)) == row
                counts = self.counts[depth, sketch.ranks[row]]
                counts[:] = counts[0] * _TRIAL_MEMORY + right, counts[1] * _TRIAL_MEMORY + 1
                if right:
                    reached = row
                    break
            else:
                return

    def end_round(self) -> None:
        self.rounds += 1
        if self.rounds % _REGROWTH == 0:
            for counts in self.counts.values():
                counts[:] = [count * _ROUND_MEMORY**_REGROWTH for count in counts]
            self._grow()

    def _grow(self) -> None:
        """Lists the nodes by their odds, each after its parent and its better siblings."""
        self.likeliest: list[Path] = []
        reaches = [1.0]
        frontier: list[tuple[float, Path, float]] = []

        def offer(path: Path, tried: float) -> None:
            """`tried`: the odds that its parent is right, and its better siblings wrong."""
            depth, rank = len(path) - 1, path[-1]
            if depth < self.depth and rank < len(_PRIOR_ODDS):
                right, trials = self.counts[depth, rank]
                odds = (right + _PRIOR_TRIALS * _PRIOR_ODDS[rank]) / (trials + _PRIOR_TRIALS)
                heapq.heappush(frontier, (-tried * odds, path, tried))

        offer((0,), 1.0)
        while frontier and len(reaches) < MAX_TREE_NODES:
            negated, path, tried = heapq.heappop(frontier)
            self.likeliest.append(path)
            reaches.append(-negated)
            offer((*path, 0), -negated)
            offer((*path[:-1], path[-1] + 1), tried + negated)
        self.yields = list(accumulate(reaches))
