"""The planner. It grows every sequence's tree a level at a time, and keeps the nodes that pay.

Time is priced in tokens, at the rate that the engine has lately achieved. A node is worth its
`reach`, the odds that it and all its ancestors are right, and costs a row of the target's step.
A draft's pass is made only when the nodes that it can be expected to add outweigh its own time.
"""

import time
from collections.abc import Callable
from collections.abc import Sequence as Items
from operator import attrgetter
from typing import NamedTuple

from paceline.backends.batch import MAX_TREE_NODES
from paceline.drafting.base import Drafter, Guesses
from paceline.drafting.tree import Node, Tree
from paceline.engine.planner.candidates import Candidate, Market, Record
from paceline.engine.planner.costs import CostModel
from paceline.engine.planner.odds import Features, Odds, draft_features, lookup_features
from paceline.engine.planner.pacing import DraftPacer
from paceline.engine.planner.trials import Trials
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Proposal

_RATE_STEP = 0.08  # how fast the achieved rate is followed, by round
# Planning takes time too. Beyond what its guesses save, it may have this share of the whole, and
# bank as much as this many plain steps take.
_PLANNING_SHARE, _MOST_ALLOWANCE = 0.005, 2
_FIRST_ALLOWANCE = 0.01  # seconds
_LONGEST_REST = 16  # plain steps
_REACH = attrgetter("reach")


class _Round(NamedTuple):
    roots: list[Candidate]
    rows: int
    context: float  # tokens in a sequence, on average
    plain_seconds: float


class Planner:
    lookahead = MAX_TREE_NODES
    reserved_rows = 1

    def __init__(
        self,
        draft: Drafter | None,
        lookup: Drafter | None,
        step_rows: int,
        coupled: bool = True,
        clock: Callable[[], float] = time.perf_counter,
        tree_rows: int | None = None,
    ) -> None:
        """`tree_rows` bounds the rows of a step's trees together, roots included."""
        self.tree_rows = step_rows if tree_rows is None else tree_rows
        self.lookup, self.step_rows, self.coupled, self.clock = lookup, step_rows, coupled, clock
        self.pacer = DraftPacer(draft, step_rows, clock) if draft else None
        self.drafters = [drafter for drafter in (draft, lookup) if drafter]
        self.costs, self.trials = CostModel(step_rows), Trials()
        self.odds = Odds()
        self.records: dict[Sequence, Record] = {}
        # Running means: tokens for each sequence in a round, and its time in plain steps.
        self.recent_tokens = self.recent_time = 1.0
        self.round: _Round | None = None
        self.started = 0.0  # when the round did
        self.allowance = _FIRST_ALLOWANCE  # while it is negative, rounds are plain and unplanned

    def read_prompt(self, sequence: Sequence) -> None:
        if self.lookup:
            self.lookup.read_prompt(sequence)
        if self.pacer:
            self.pacer.read_prompt(sequence)

    def propose(self, sequences: Items[Sequence], prompt_rows: int) -> list[Proposal]:
        self.round, self.started = None, self.clock()
        # Beside a prompt a step is bound by arithmetic, so a guess would cost all that it saves.
        if prompt_rows or not any(map(self._is_worth_planning, sequences)):
            return [Proposal(Tree(Node.root(sequence))) for sequence in sequences]
        roots = [self._root(sequence) for sequence in sequences]
        context = sum(root.record.length for root in roots) / len(roots)
        market = self._market(len(roots), context)
        chosen, gain = self._grow(roots, market, context)
        trees = {root.subject: Tree(root) for root in roots}
        for node in chosen:
            tree = trees[node.subject]
            if node.parent in tree.rows and len(tree.nodes) < MAX_TREE_NODES:
                tree.add(node)
        rows = sum(len(tree.nodes) for tree in trees.values())
        self.round = _Round(roots, rows, context, market.plain)
        saved = gain / market.rate - (self.clock() - self.started)
        most = max(_MOST_ALLOWANCE * market.plain, _FIRST_ALLOWANCE)
        self.allowance = min(self.allowance + saved, most)
        return [Proposal(tree) for tree in trees.values()]

    def learn(self, step_seconds: float) -> None:
        now = self.clock()
        elapsed = now - self.started
        self.allowance += _PLANNING_SHARE * elapsed
        if self.pacer:
            self.pacer.earn(elapsed)
        if self.round is None:
            return
        roots, rows, context, plain_seconds = self.round
        tokens = sum(self._score_guesses(root) for root in roots)
        if self.costs.timings:
            self.recent_tokens += _RATE_STEP * (tokens / len(roots) - self.recent_tokens)
            self.recent_time += _RATE_STEP * (elapsed / plain_seconds - self.recent_time)
        self.costs.observe(rows, len(roots), context, step_seconds)
        self.trials.note(rows, len(roots), step_seconds)
        # The pacer answers for a round that drafted. And one hiccup must not cause a long rest.
        rest = 0 if any(root.drafted for root in roots) else _LONGEST_REST * plain_seconds
        self.allowance = max(self.allowance - (self.clock() - now), -_PLANNING_SHARE * rest)

    def forget(self, sequence: Sequence) -> None:
        self.records.pop(sequence, None)
        for drafter in self.drafters:
            drafter.forget(sequence)

    def _is_worth_planning(self, sequence: Sequence) -> bool:
        grammar = sequence.sampler.grammar
        return sequence.speculate and (self.allowance >= 0 or bool(grammar and grammar.forced))

    def _root(self, sequence: Sequence) -> Candidate:
        if sequence not in self.records:
            self.records[sequence] = Record(self.pacer.usual_reaches if self.pacer else ())
        record = self.records[sequence]
        record.length = len(sequence.tokens)
        return Candidate(sequence, record, sequence.tokens[-1])

    def _market(self, sequences: int, context: float) -> Market:
        def seconds(guesses: int) -> float:
            return self.costs.seconds(sequences + guesses, sequences, context)

        plain, most = seconds(0), 0
        if not self.trials.needs_plain_step(sequences, plain):
            most = min(self.step_rows, self.tree_rows, self.trials.most_rows) - sequences
        speed_up = max(1.0, self.recent_tokens / self.recent_time)
        return Market(seconds, most, speed_up * sequences / plain)

    def _grow(
        self, roots: list[Candidate], market: Market, context: float
    ) -> tuple[list[Candidate], float]:
        """The nodes to verify, each after its parent, and their profit."""
        if market.most <= 0 or (len(roots) > 1 and market.is_too_dear(len(roots))):
            return [], 0.0
        nodes: list[Candidate] = []
        chosen: list[Candidate] = []
        frontier, profit = roots, 0.0
        while frontier := [n for n in frontier if n.can_branch]:
            found = self.lookup.guess(frontier) if self.lookup else [None] * len(frontier)
            features = {}
            for node, guesses in zip(frontier, found, strict=True):
                features[node] = self._add_lookup(node, guesses)
            if self.pacer:
                for node, guesses in self.pacer.ask(frontier, chosen, market, context):
                    if not node.is_forced:
                        self._add_draft(node, guesses, features[node])
            nodes += [child for node in frontier for child in node.children or ()]
            nodes.sort(key=_REACH, reverse=True)
            count, profit = market.best(list(map(_REACH, nodes)))
            frontier = chosen = nodes[:count]
        rows = len(roots) + len(chosen)
        if len(chosen) < market.most and self.trials.is_untried(rows + 1):
            chosen = nodes[: len(chosen) + 1]  # the next row may be cheaper than is thought
        if self.pacer:
            self.pacer.end_round(roots, nodes)
        return chosen, profit

    def _add_lookup(self, node: Candidate, guesses: Guesses | None) -> dict[int, Features]:
        if scout := node.sequence.scout:
            if (token := scout.forced(node)) is not None:
                node.force(token)
                return {}
            guesses = guesses and guesses.only(scout.permitted(node, guesses.scores))
        features = lookup_features(guesses, node.depth)
        node.branch(features, self.odds.lookup_alone, node.record.lookup_bias)
        return features

    def _add_draft(self, node: Candidate, guesses: Guesses, lookup: dict[int, Features]) -> None:
        scores = guesses.scores
        if scout := node.sequence.scout:
            scores = scores.take(scout.permitted(node, scores))
            if not len(scores.tokens):
                return
        if self.coupled:
            scores = node.sequence.sampler.anticipate(scores, node.depth)
        node.branch(draft_features(scores, lookup), self.odds.with_draft, node.record.draft_bias)

    def _score_guesses(self, root: Candidate) -> int:
        """Learns from every guess whose parent came true, verified or not. Counts new tokens."""
        tokens = root.sequence.tokens[root.record.length :]
        node: Candidate | None = root
        for token in tokens:
            if node is None:
                break
            node = node.settle(token)
        return len(tokens)
