"""Repeats on the other ranks all that rank 0's engine does on its device.

Every rank builds the same engine, and so lists the same routines in the same order. Only rank 0's
engine runs. Each call of a routine there sends its number and its arguments to the others.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from paceline.backends.base import Backend, Graph, Limits, Matrix, Program
from paceline.backends.batch import Batch, Place, Span
from paceline.checkpoint.matrix import MatrixSource

Result = TypeVar("Result")
# Given a routine's number and arguments, has the others run it while the body runs it here.
Announce: TypeAlias = Callable[[int, Sequence[object]], AbstractContextManager[object]]

_SPAN_FIELDS = [field.name for field in fields(Span)]


class MirroredBackend:
    """The back end of one engine."""

    def __init__(self, backend: Backend, announce: Announce = lambda *_: nullcontext()) -> None:
        self._backend, self._announce = backend, announce
        self.name, self.device = backend.name, backend.device
        self.step_rows, self.cache_dtype = backend.step_rows, backend.cache_dtype
        self.routines: list[Callable[..., object]] = []
        self._movers: list[tuple[Tensor, Callable[..., None]]] = []  # for each cache

    def mirrored(self, routine: Callable[..., Result]) -> Callable[..., Result]:
        """For device work whose arguments JSON can carry."""
        announce = self._enlist(routine)

        def call(*arguments: object) -> Result:
            with announce(arguments):
                return routine(*arguments)

        return call

    def available_memory(self) -> int:
        return self._backend.available_memory()

    def matrix_bytes(self, source: MatrixSource) -> int:
        return self._backend.matrix_bytes(source)

    def load_matrix(self, source: MatrixSource) -> Matrix:
        return self._backend.load_matrix(source)

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        cache = self._backend.new_cache(pages, layers, heads, head_dim)
        self._movers.append((cache, self.mirrored(partial(self._backend.move_slots, cache))))
        return cache

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        [move] = (move for known, move in self._movers if known is cache)
        move(sources, targets)

    def compile(self, graph: Graph, limits: Limits) -> Program:
        program = self._backend.compile(graph, limits)
        announce = self._enlist(lambda *spans: program(Batch(list(map(_span, spans)))))

        def run(batch: Batch) -> Sequence[Tensor]:
            with announce([[getattr(span, name) for name in _SPAN_FIELDS] for span in batch.spans]):
                results = program(batch)
                if results:  # a GPU gives garbage if a rank dies, and `announce` ends with a check
                    torch.get_device_module(self.device).synchronize(self.device)
                return results

        return run

    def _enlist(self, routine: Callable[..., object]) -> Callable[..., AbstractContextManager[Any]]:
        self.routines.append(routine)
        return partial(self._announce, len(self.routines) - 1)


def _span(values: list[Any]) -> Span:
    place, *others = values
    return Span(Place(*place), *others)
