"""Decides when a pass of the draft is worth its time, and tests a paused draft now and then."""

from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items

from paceline.drafting.base import Drafter, Guesses
from paceline.drafting.tree import Node
from paceline.engine.planner.candidates import Candidate, Market
from paceline.engine.planner.costs import CostModel
from paceline.engine.sequence import Sequence

_HOPEFUL_REACHES = (0.7, 0.45, 0.3, 0.2, 0.14, 0.1, 0.08, 0.06)  # of a good draft's best nodes
# Mean reaches understate a pass's worth, since rows are bought only in the rounds that merit them.
# And a paused draft is seen only at its worst, so a pause that is too ready would last.
_OPTIMISM = 1.35
_FIRST_PASSES = 3  # are made just to be timed: the very first may be far slower than the rest
_PROBE_SHARE = 0.008  # of the time, spent on a draft that does not seem to pay
_CATCH_UP_ROUNDS = 48  # over which catching up must repay itself, if the reply has room
_USEFUL_DRAFT = 0.3  # the odds of its best guess, above which it reads a prompt early
_READ_FOR_EACH_TOKEN = 16  # rows; a small model reads about so many in the time that it saves
# How fast running means move: a sequence's, all sequences', and a paused sequence's towards those.
_OWN_STEP, _USUAL_STEP, _IDLE_STEP = 0.12, 0.03, 0.03


class DraftPacer:
    def __init__(self, draft: Drafter, step_rows: int, clock: Callable[[], float]) -> None:
        self.draft, self.clock = draft, clock
        self.costs = CostModel(step_rows)
        self.usual_reaches = list(_HOPEFUL_REACHES)
        self.usual_rows = self.usual_passes = 1.0  # of a root's pass; in a round
        self.passes = 0  # in this round
        self.drafted_rounds = 0
        self.savings = 0.0  # seconds that probes may spend
        self.probe: tuple[Candidate, float] | None = None  # this round's, if it may be refunded

    def read_prompt(self, sequence: Sequence) -> None:
        """Only if the reply may be long enough to repay it. If not, `ask` weighs catching up."""
        rows = self.draft.rows_needed(Node.root(sequence)) or 0
        if self.usual_reaches[0] > _USEFUL_DRAFT and rows <= _READ_FOR_EACH_TOKEN * sequence.room:
            self.draft.read_prompt(sequence)

    def ask(
        self, frontier: Items[Candidate], chosen: Items[Candidate], market: Market, context: float
    ) -> Iterator[tuple[Candidate, Guesses]]:
        """The draft's answers for the nodes that merit them. `chosen` are the best nodes so far."""
        needs = {
            node: rows
            for node in frontier
            if _draft_can_help(node)
            if (rows := self.draft.rows_needed(node)) is not None
        }
        costly = {node: rows for node, rows in needs.items() if rows}
        paid = self._worth_asking(costly, [n.reach for n in chosen], market, context)
        asked = [node for node in needs if node not in costly] + paid
        if not asked:
            return
        started = self.clock()
        answers = self.draft.guess(asked)
        if paid:
            self.passes += 1
            rows = sum(costly[node] for node in paid)
            self.costs.observe(rows, len(paid), context, self.clock() - started)
            if paid[0].parent is None:
                own_rows = min(rows / len(paid), 2 * self.usual_rows)  # catching up aside
                self.usual_rows += _OWN_STEP * (own_rows - self.usual_rows)
        for node, guesses in zip(asked, answers, strict=True):
            node.drafted = True
            if guesses:
                yield node, guesses

    def end_round(self, roots: Items[Candidate], nodes: Items[Candidate]) -> None:
        """`nodes` are all that were grown, likeliest first."""
        reaches: dict[Sequence, list[float]] = {root.sequence: [] for root in roots}
        for node in nodes:
            if node.source == "draft":
                reaches[node.sequence].append(node.reach)
        for root in roots:
            record = root.record
            if root.is_forced:  # says nothing of the draft
                continue
            if root.drafted:
                found = reaches[root.sequence] + [0.0] * len(_HOPEFUL_REACHES)
                _move(record.reaches, found, 0.5 if record.idle_rounds else _OWN_STEP)
                self.drafted_rounds += 1
                _move(self.usual_reaches, found, max(_USUAL_STEP, 1 / (3 + self.drafted_rounds)))
                record.idle_rounds = 0
            else:
                _move(record.reaches, self.usual_reaches, _IDLE_STEP)
                record.draft_bias.age()
                record.idle_rounds += 1
        if self.passes:
            self.usual_passes += _OWN_STEP * (self.passes - self.usual_passes)
        self.passes = 0

    def earn(self, seconds: float) -> None:
        """After a round. A probe that guessed right is refunded, and so is soon repeated."""
        self.savings += _PROBE_SHARE * seconds
        if self.probe:
            (root, price), self.probe = self.probe, None
            own = [child for child in root.children or () if child.source == "draft"]
            if own and own[0].token in root.sequence.tokens[root.record.length :][:1]:
                self.savings += price

    def _worth_asking(
        self, needs: dict[Candidate, int], reaches: list[float], market: Market, context: float
    ) -> list[Candidate]:
        if not needs or self.costs.timings < _FIRST_PASSES:
            return list(needs)[:1]
        if next(iter(needs)).parent is not None:  # one more level: each node's best child
            nodes, gain = _gain({n: n.record.reaches[:1] for n in needs}, reaches, market)
            seconds = self.costs.seconds(len(nodes), len(nodes), context)
            return nodes if gain > market.rate * seconds else []

        hopes: dict[Candidate, Items[float]] = {
            root: [min(_OPTIMISM * reach, 0.95) for reach in root.record.reaches] for root in needs
        }
        nodes, gain = _gain(hopes, reaches, market)
        seconds, catch_up = self._round_seconds({root: needs[root] for root in nodes}, context)
        rounds = min(_CATCH_UP_ROUNDS, max([root.sequence.room for root in needs]))
        if gain > market.rate * (seconds + catch_up / rounds):
            self.savings = min(self.savings, 2 * seconds)
        else:
            nodes = []
        return nodes + self._probe({n: needs[n] for n in needs if n not in nodes}, market, context)

    def _probe(
        self, paused: dict[Candidate, int], market: Market, context: float
    ) -> list[Candidate]:
        if not paused:
            return []
        root = max(paused, key=lambda root: root.record.idle_rounds)
        seconds, catch_up = self._round_seconds({root: paused[root]}, context)
        if self.savings < seconds + catch_up:
            return []
        self.savings = min(self.savings - seconds - catch_up, seconds)
        # A probe times the draft afresh too, so it is made even if no draft seems able to pay.
        if _gain({root: _HOPEFUL_REACHES}, [], market)[1] > market.rate * seconds:
            self.probe = root, seconds
        return [root]

    def _round_seconds(self, needs: dict[Candidate, int], context: float) -> tuple[float, float]:
        """A usual round's drafting for these roots, and what they need beyond it to catch up."""
        count = len(needs)
        first = self.costs.seconds(round(self.usual_rows * count), count, context)
        later = self.costs.seconds(count, count, context) * (self.usual_passes - 1)
        return first + later, max(
            0.0, self.costs.seconds(sum(needs.values()), count, context) - first
        )


def _draft_can_help(node: Candidate) -> bool:
    """A round that opens with forced tokens has its guesses already."""
    return node.parent.drafted if isinstance(node.parent, Candidate) else not node.is_forced


def _gain(
    hopes: dict[Candidate, Items[float]], reaches: list[float], market: Market
) -> tuple[list[Candidate], float]:
    """The nodes whose hoped-for descendants would be verified, and the profit that they add.

    A node's children so far are lookup's. The draft can add only where those are wrong.
    """
    without, hoped, best = list(reaches), list(reaches), {}
    for node, own in hopes.items():
        covered = sum(child.reach for child in node.children or ()) / node.reach
        chain = [node.reach * covered ** (level + 1) for level in range(len(own))]
        better = [a + node.reach * (1 - covered) * b for a, b in zip(chain, own, strict=True)]
        without += chain
        hoped += better
        best[node] = better[0]
    hoped.sort(reverse=True)
    count, profit = market.best(hoped)
    nodes = [node for node, reach in best.items() if count and reach >= hoped[count - 1]]
    return nodes, profit - market.best(sorted(without, reverse=True))[1]


def _move(means: list[float], values: Items[float], step: float) -> None:
    means[:] = [mean + step * (value - mean) for mean, value in zip(means, values, strict=False)]
