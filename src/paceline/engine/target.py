"""Runs the target model, and the draft's context along with it."""

import math
from collections.abc import Callable
from collections.abc import Sequence as Items
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from paceline.backends.base import Backend, Limits, Ops
from paceline.backends.batch import Batch, Span, slot_of
from paceline.drafting.tree import Tree
from paceline.engine.sequence import Sequence
from paceline.errors import CheckpointError
from paceline.models.cache import Cache
from paceline.models.decoder import Decoder


class TapReader(Protocol):
    """Whatever is fed the target's residual stream at some layers, for every row of a step."""

    @property
    def tap_layers(self) -> Items[int]: ...

    @property
    def cache(self) -> Cache: ...

    def write_context(self, ops: Ops, taps: Items[Tensor]) -> None: ...


class Step(Batch):
    """A batch of trees and then chunks, which knows whose they are."""

    def __init__(
        self, trees: Items[tuple[Sequence, Tree]], chunks: Items[tuple[Sequence, Span]]
    ) -> None:
        super().__init__([tree.span() for _, tree in trees] + [span for _, span in chunks])
        self.trees, self.chunks = trees, chunks


class Logits:
    """A step's results. A whole row leaves the device only if somebody asks for it."""

    def __init__(self, rows: Tensor, best_values: Tensor, best_tokens: Tensor) -> None:
        self.rows = rows
        self.best_values, self.best_tokens = best_values.tolist(), best_tokens.tolist()

    def best(self, index: int) -> int:
        _check_finite(self.best_values[index][0])
        return int(self.best_tokens[index][0])

    def drawn(self, index: int) -> int | None:
        """What a sampler with no state would choose, if the device has done that."""
        return None

    def row(self, index: int) -> np.ndarray:
        row = self.rows[index].numpy(force=True)
        _check_finite(row.max())  # the device's best passes over a lone NaN
        return row


def _check_finite(largest: float) -> None:
    if not math.isfinite(largest):
        raise CheckpointError(
            "The model gave logits that are not finite. Its weights are damaged: "
            "download or convert it again."
        )


def _logits_of(model: Decoder, cache: Cache, reader: TapReader | None, ops: Ops) -> Tensor:
    hidden, taps = model(ops, cache.layers, reader.tap_layers if reader else ())
    if reader:
        reader.write_context(ops, taps)
    return model.lm_head.forward(ops, hidden)


class Target:
    def __init__(
        self,
        model: Decoder,
        backend: Backend,
        cache: Cache,
        limits: Limits,
        reader: TapReader | None = None,
    ) -> None:
        self.backend, self.limits = backend, limits
        self.caches = [cache, reader.cache] if reader else [cache]
        self._compile(partial(_logits_of, model, cache, reader), reader)

    def _compile(self, logits_graph: Callable[[Ops], Tensor], reader: TapReader | None) -> None:
        def graph(ops: Ops) -> Items[Tensor]:
            logits = logits_graph(ops)
            return logits, *ops.top_k(logits, 1)

        self.program = self.backend.compile(graph, self.limits)

    def run(self, batch: Step) -> Logits:
        return Logits(*self.program(batch))

    def keep(self, paths: Items[tuple[Sequence, Items[int]]]) -> None:
        """Closes the gaps that rejected branches leave: each path's rows go to their positions."""
        moves = [
            (sequence.place, sequence.computed + row, sequence.computed + depth)
            for sequence, path in paths
            for depth, row in enumerate(path)
            if row != depth
        ]
        if not moves:
            return
        for cache in self.caches:
            for sliding, paged in cache.paged.items():
                sources = [slot_of(place.table(sliding), index) for place, index, _ in moves]
                targets = [slot_of(place.table(sliding), index) for place, _, index in moves]
                self.backend.move_slots(paged, sources, targets)
