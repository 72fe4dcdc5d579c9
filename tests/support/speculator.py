"""Verifies trees and keeps their accepted paths, with no engine around the model."""

import functools

import torch
from torch.testing import assert_close

from paceline.backends.batch import Batch, Span, slot_of
from support.models import TargetRunner
from support.ops import assert_identical


class Speculator(TargetRunner):
    """Does what the engine does after verification."""

    def __init__(self, folder, backend, quantization=None):
        super().__init__(folder, backend, quantization, tokens=1 << 14)
        graph = functools.partial(self.model.replay, cache=self.cache.layers)
        self.replay = backend.compile(graph, self.limits)
        is_exact = backend.name != "reference"
        self.assert_same = assert_identical if is_exact else assert_nearly_same

    def keep(self, *accepted):
        """Each is a tree's span, its first row in the last step, and a path from its root."""
        chunks = []
        for span, first, path in accepted:
            for sliding, paged in self.cache.paged.items():
                table = span.place.table(sliding)
                sources = [slot_of(table, span.stored + node) for node in path]
                targets = [slot_of(table, span.stored + depth) for depth in range(len(path))]
                self.backend.move_slots(paged, sources, targets)
            if rows := [first + node for node in path[1:]]:
                chunks.append(Span.chunk(span.place, span.stored + 1, rows, output=False))
        if chunks:
            self.replay(Batch(chunks))

    def state(self, place):
        states = self.cache.states
        return torch.zeros(1) if states is None else states[place.state].clone()

    def fresh(self, tokens, chunk=64):
        """The logits and the state of a sequence that never speculated."""
        place = self.new_place(len(tokens))
        logits = self.feed(place, tokens, chunk=chunk)
        self.free += place.pages
        return logits, self.state(place)


def assert_nearly_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=1e-3)


def random_parents(rng, nodes):
    reach = rng.choice([2, 5, nodes])  # deep trees and bushy ones
    return [-1, *(rng.randrange(max(0, node - reach), node) for node in range(1, nodes))]


def path_to(node, parents):
    return [*path_to(parents[node], parents), node] if node >= 0 else []
