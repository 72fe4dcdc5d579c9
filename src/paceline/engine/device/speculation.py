"""Speculators that propose only shapes, and leave a round to the host where it needs one."""

from collections import defaultdict
from collections.abc import Sequence as Items
from typing import NamedTuple

from paceline.backends.batch import MAX_TREE_NODES
from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.tree import Node
from paceline.engine.device.budgets import BUDGETS, PLAIN, Budgets
from paceline.engine.device.shapes import Shapes, Sketch
from paceline.engine.device.target import DeviceTarget
from paceline.engine.planner.planner import Planner
from paceline.engine.sequence import Sequence
from paceline.engine.speculation import FixedChain, Proposal, Speculator
from paceline.engine.target import Target

_LONG_MATCH = 16  # tokens; lookup then likely sees further than a block does


def on_device(speculator: Speculator, target: Target) -> Speculator:
    """The same way of speculating in whole rounds, if the target's draft can take part in them."""
    if not isinstance(target, DeviceTarget) or target.drafter is None:
        return speculator
    if isinstance(speculator, Planner):
        return DevicePlanner(speculator, target.drafter)
    assert isinstance(speculator, FixedChain)
    if speculator.sampling == "probabilistic":  # verification needs the draft's distributions
        return speculator
    return DeviceChain(speculator.drafter, speculator.lookahead, speculator.sampling)


def _has_grammar(sequences: Items[Sequence]) -> bool:
    """Only the host can keep guesses within one."""
    return any(sequence.scout and sequence.room for sequence in sequences)


class DeviceChain(FixedChain):
    def propose(self, sequences: Items[Sequence], prompt_rows: int) -> list[Proposal]:
        if _has_grammar(sequences):
            return super().propose(sequences, prompt_rows)
        paths = [(0,) * depth for depth in range(1, self.lookahead + 1)]
        return [
            Proposal(Sketch(sequence, paths, self.sampling == "coupled")) for sequence in sequences
        ]


class _Round(NamedTuple):
    sketches: list[tuple[Sketch, Sequence, int]]  # with the length that each sequence had
    budgets: Budgets | None  # if its time tells them anything
    budget: int
    started: float


class DevicePlanner:
    """Picks a budget of rows, and gives every sequence the best shape for its share."""

    def __init__(self, host: Planner, drafter: DFlashDrafter) -> None:
        self.host, self.drafter = host, drafter
        self.lookahead, self.reserved_rows = host.lookahead, host.reserved_rows
        self.shapes = Shapes(drafter.depth)
        self.budgets: defaultdict[int, Budgets] = defaultdict(Budgets)
        self.round: _Round | None = None  # None while the host plans

    def read_prompt(self, sequence: Sequence) -> None:
        self.host.read_prompt(sequence)

    def propose(self, sequences: Items[Sequence], prompt_rows: int) -> list[Proposal]:
        self.round, started = None, self.host.clock()
        if not sequences or _has_grammar(sequences) or self._mostly_copying(sequences):
            return self.host.propose(sequences, prompt_rows)
        count, drafting = len(sequences), sum(sequence.room > 0 for sequence in sequences)
        nodes = self._nodes_by_budget(drafting, count - drafting, prompt_rows)
        tokens = {budget: self.shapes.expected_tokens(each) for budget, each in nodes.items()}
        budgets = self.budgets[(count - 1).bit_length()]
        # Prompts add time, and a reply's last trees are cut short.
        timed = not prompt_rows and any(s.room >= self.drafter.depth for s in sequences)
        budget = budgets.choose(tokens, timed)
        paths = self.shapes.best(nodes[budget])
        sketches = [(Sketch(s, paths, self.host.coupled), s, len(s.tokens)) for s in sequences]
        self.round = _Round(sketches, budgets if timed else None, budget, started)
        return [Proposal(sketch) for sketch, _, _ in sketches]

    def learn(self, step_seconds: float) -> None:
        if self.round is None:
            self.host.learn(step_seconds)
            return
        sketches, budgets, budget, started = self.round
        if budgets:  # the host's share of a round counts too
            budgets.observe(budget, self.host.clock() - started)
        for sketch, sequence, length in sketches:
            self.shapes.learn(sketch, sequence.tokens[length:])
        self.shapes.end_round()

    def forget(self, sequence: Sequence) -> None:
        self.host.forget(sequence)

    def _nodes_by_budget(self, drafting: int, others: int, prompt_rows: int) -> dict[int, int]:
        """The budgets that fit the step, and the nodes that they give each sequence that drafts."""
        nodes = {PLAIN: 1}
        if 0 < drafting * (self.drafter.depth + 1) <= self.drafter.limits.rows:
            rows = min(self.host.tree_rows, self.host.step_rows - prompt_rows)
            for budget in BUDGETS:
                each = min((min(budget, rows) - others) // drafting, MAX_TREE_NODES)
                if each > max(nodes.values()):
                    nodes[budget] = each
        return nodes

    def _mostly_copying(self, sequences: Items[Sequence]) -> bool:
        roots = [Node.root(sequence) for sequence in sequences if sequence.room]
        found = self.host.lookup.guess(roots) if self.host.lookup else []
        copying = sum(max(guesses.matches) >= _LONG_MATCH for guesses in found if guesses)
        return 2 * copying >= len(sequences)
