"""Runs a graph on the `cuda` back end and on the reference."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from paceline import LLM
from paceline.backends.base import Limits
from paceline.backends.batch import Batch, Place, Span
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.runners import Stopwatch
from paceline.backends.reference import ReferenceBackend
from paceline.engine.planner.planner import Planner

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
LIMITS = Limits(rows=2048, sequences=8, tokens=4096)

VOLTA = Card("Volta", (7, 0), 80, 96 << 10)
TURING = Card("Turing", (7, 5), 68, 64 << 10)
AMPERE = Card("Ampere", (8, 0), 108, 163 << 10)
ADA = Card("Ada", (8, 9), 128, 99 << 10)
HOPPER = Card("Hopper", (9, 0), 132, 227 << 10)

# The interpreter runs programs one by one, and idle ones take time too.
NATIVE = Card.of(DEVICE) if ON_GPU else replace(AMPERE, processors=1)
OLD = TURING if ON_GPU else replace(TURING, processors=1)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


class EvenClock(Stopwatch):
    """All rounds take as long, so what a planner chooses does not vary."""

    readings = 0

    def __call__(self):
        self.readings += 1
        return self.readings * 1e-4


def load_on(card, *arguments, **options):
    """An `LLM` that takes the given card's paths."""
    backend = CudaBackend(DEVICE, card)
    backend.available_memory = lambda: 4 << 30
    backend.clock = EvenClock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline.loading.loader.create_backend", lambda *_: backend)
        patch.setattr("paceline.loading.assembly.Planner", Planner)
        return LLM(*arguments, **{"max_model_len": 1024} | options)


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def rows_of(tokens):
    """One span of these tokens, each with an output. It has no use for a cache."""
    span = Span.chunk(Place(range(len(tokens))), 0, list(tokens), output=False)
    return replace(span, outputs=range(len(tokens)))


def run(graph, *spans, card=NATIVE):
    return CudaBackend(DEVICE, card).compile(graph, LIMITS)(Batch(spans))


def run_reference(graph, *spans):
    return ReferenceBackend(DEVICE).compile(graph, LIMITS)(Batch(spans))


def relative_error(result, truth):
    """Of the worst row. NaN stays NaN, and so fails any comparison."""
    assert result.shape == truth.shape
    result, truth = result.double(), truth.double()
    return ((result - truth).norm(dim=1) / truth.norm(dim=1)).max().item()


def properties_of(card):
    """What PyTorch would say of it."""
    return SimpleNamespace(
        name=card.name,
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.processors,
        shared_memory_per_block_optin=card.shared_memory,
    )
