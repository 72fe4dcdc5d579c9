"""The planner of whole rounds, on a simulated device."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from paceline.backends.base import Limits
from paceline.drafting.lookup import LookupDrafter
from paceline.engine.device.shapes import Shapes, Sketch
from paceline.engine.device.speculation import DevicePlanner
from paceline.engine.planner.planner import Planner
from paceline.engine.sequence import Sequence
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import Sampler
from support.clock import FakeClock

DEPTH = 7


def sequence(prompt=(0,), speculate=True):
    sampler = Sampler(SamplingParams(temperature=0), prompt, ())
    return Sequence(prompt, sampler, None, 10**6, speculate=speculate)


class Device:
    """The true token has each rank with the given odds. A plain step of up to 15 rows takes 1."""

    def __init__(self, odds, row_cost=0.02, sequences=1, lookup=None, tree_rows=None):
        self.odds, self.row_cost, self.random = odds, row_cost, random.Random(0)
        self.clock, self.sequences = FakeClock(), [sequence() for _ in range(sequences)]
        host = Planner(None, lookup, 2048, clock=self.clock, tree_rows=tree_rows)
        draft = SimpleNamespace(depth=DEPTH, limits=Limits(2048, 64, 0))
        self.planner = DevicePlanner(host, draft)

    def run(self, rounds):
        """Returns each sequence's tokens for a unit of time, and how often each size was taken."""
        started, tokens, sizes = self.clock.now, 0, Counter()
        for _ in range(rounds):
            sketches = [proposal.tree for proposal in self.planner.propose(self.sequences, 0)]
            sizes[rows := sum(len(sketch.nodes) for sketch in sketches)] += 1
            self.clock.now += 1 + 0.2 * (rows > len(sketches)) + self.row_cost * max(rows - 15, 0)
            tokens += sum(map(self._walk, self.sequences, sketches))
            self.planner.learn(0.0)
        return tokens / len(self.sequences) / (self.clock.now - started), sizes

    def _walk(self, sequence, sketch):
        sketch.fill(sketch.ranks[1:])
        row, length = 0, len(sequence.tokens)
        while row is not None:
            weights = [*self.odds, 1 - sum(self.odds)]
            sequence.tokens += self.random.choices([*range(len(self.odds)), 99], weights)
            row = sketch.children.get((row, sequence.tokens[-1]))
        return len(sequence.tokens) - length


@pytest.mark.parametrize(("row_cost", "rows"), [(0.02, 15), (0, 63)])
def test_it_takes_as_many_rows_as_pay(row_cost, rows):
    speed, sizes = Device([0.7, 0.15], row_cost).run(300)
    assert sizes[rows] > 280
    assert speed > 3  # a chain of seven would give 2.6


def test_it_pauses_a_useless_draft_and_resumes_a_useful_one():
    device = Device([0.0])
    assert device.run(1500)[0] > 0.97
    device.odds = [0.8]
    device.run(100)
    assert device.run(100)[0] > 3


def test_a_full_batch_of_dear_rows_is_plain():
    _, sizes = Device([0.5], row_cost=0.2, sequences=16).run(60)
    assert sizes[16] > 55


def test_trees_keep_to_the_rows_that_are_recorded_and_to_those_who_speculate():
    device = Device([0.7, 0.15], row_cost=0, sequences=2, tree_rows=40)
    device.sequences.append(sequence(speculate=False))
    assert max(device.run(30)[1]) == 39
    assert len(device.planner.propose(device.sequences, 0)[2].tree.nodes) == 1


def test_the_shape_follows_the_ranks_that_are_right():
    def shape(odds):
        device = Device(odds)
        device.run(200)
        return device.planner.shapes.best(1 + DEPTH)

    assert shape([0.97]) == [(0,) * depth for depth in range(1, 1 + DEPTH)]
    assert {(0,), (1,), (2,)} < set(shape([0.3, 0.3, 0.3]))


@pytest.mark.parametrize("nodes", [1, 2, 15, 63])
def test_a_shape_is_a_tree_within_the_block_and_the_reply(nodes):
    subject = sequence()
    sketch = Sketch(subject, Shapes(DEPTH).best(nodes), coupled=True)
    assert len(sketch.nodes) == nodes
    assert max(node.depth for node in sketch.nodes) <= DEPTH
    subject.max_length = len(subject.tokens) + 2
    assert max(node.depth for node in Sketch(subject, [(0,), (0, 0)], True).nodes) == 1


def test_a_long_repeat_goes_to_the_hosts_planner():
    planner = Device([0.5], lookup=LookupDrafter()).planner
    for repeated, on_device in (5, True), (30, False):
        [proposal] = planner.propose([sequence([*range(40), *range(repeated)])], 0)
        assert isinstance(proposal.tree, Sketch) == on_device
