"""Runs a step as one whole round, and reads what the device guessed and chose."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.backends.base import Backend, Limits, Ops
from paceline.backends.batch import Batch
from paceline.backends.rounds import (
    UNDECIDED,
    Guessing,
    LatticeDraft,
    Outcome,
    RoundBackend,
    Rule,
)
from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.tree import Tree
from paceline.engine.device.shapes import Sketch
from paceline.engine.target import Logits, Step, TapReader, Target
from paceline.models.cache import Cache
from paceline.models.decoder import Decoder
from paceline.sampling.noise import Purpose
from paceline.sampling.sampler import Sampler


def target_for(
    model: Decoder, backend: Backend, cache: Cache, limits: Limits, reader: TapReader | None
) -> Target:
    if isinstance(backend, RoundBackend):
        return DeviceTarget(model, backend, cache, limits, reader)
    return Target(model, backend, cache, limits, reader)


class SampledLogits(Logits):
    def __init__(self, outcome: Outcome) -> None:
        self.rows, self.chosen = outcome.logits, outcome.chosen

    def best(self, index: int) -> int:
        """Asked only of a greedy request's rows."""
        token = self.drawn(index)
        return int(self.row(index).argmax()) if token is None else token

    def drawn(self, index: int) -> int | None:
        return None if self.chosen[index] == UNDECIDED else self.chosen[index]


class DeviceTarget(Target):
    """Every step samples on the device, so a token does not depend on who made the guesses."""

    def _compile(self, logits_graph: Callable[[Ops], Tensor], reader: TapReader | None) -> None:
        backend = self.backend
        assert isinstance(backend, RoundBackend)
        self.drafter = draft = None
        if isinstance(reader, DFlashDrafter) and not reader.late_selector:
            tokens = reader.model.head_tokens
            table = None if tokens is None else torch.tensor(tokens, device=backend.device)
            self.drafter, draft = reader, LatticeDraft(reader.graph, table)
        self.round = backend.compile_round(logits_graph, draft, self.limits)

    def run(self, batch: Step) -> Logits:
        rules = [
            rule
            for sequence, tree in batch.trees
            for rule in rules_of(sequence.sampler, [node.depth for node in tree.nodes])
        ]
        for sequence, span in batch.chunks:
            rules += rules_of(sequence.sampler, [0] * len(span.outputs))
        trees = [tree for _, tree in batch.trees]
        outcome = self.round(batch, rules, self._guessing(trees))
        for tree, start in zip(trees, batch.starts, strict=False):
            if isinstance(tree, Sketch):
                self._fill(tree, outcome.guessed[start + 1 : start + len(tree.nodes)])
        return SampledLogits(outcome)

    def _guessing(self, trees: list[Tree]) -> Guessing | None:
        """A step's trees are all sketches, or none is."""
        blocks, lattice_rows, ranks, first = [], [], [], 0
        for tree in trees:
            if not isinstance(tree, Sketch):
                return None
            lattice_rows += [-1] + [first] * (len(tree.nodes) - 1)
            ranks += tree.ranks
            coupled = tree.coupled
            if len(tree.nodes) > 1:
                assert self.drafter is not None
                blocks.append(self.drafter.span(tree.nodes[0].subject))
                first += len(blocks[-1].outputs)
        return Guessing(Batch(blocks), lattice_rows, ranks, coupled) if blocks else None

    def _fill(self, sketch: Sketch, tokens: list[int]) -> None:
        if UNDECIDED in tokens:
            assert self.drafter is not None
            self.drafter.finite.report()
            tokens = []
        sketch.fill(tokens)


def rules_of(sampler: Sampler, depths: list[int]) -> list[Rule]:
    if not sampler.temperature or not depths:
        return [Rule()] * len(depths)
    params = sampler.params
    settings = sampler.temperature, params.min_p or 0.0, params.top_k or 0, params.top_p or 1.0
    noises = (sampler.noise(Purpose.CHOICE, ahead) for ahead in range(max(depths) + 1))
    by_depth = [Rule(*settings, noise.keys.tolist()) for noise in noises]
    return [by_depth[depth] for depth in depths]
