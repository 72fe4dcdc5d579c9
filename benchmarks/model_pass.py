"""A model's forward pass by itself, for the benchmarks that need no engine."""

from paceline.backends.base import Limits, Ops, Program
from paceline.backends.batch import PAGE_SIZE
from paceline.backends.selection import create_backend
from paceline.checkpoint.formats import Quantization
from paceline.checkpoint.source import Checkpoint
from paceline.models.cache import Cache, Room
from paceline.models.decoder_weights import decoder_weights


def load_pass(
    name: str, quantization: Quantization | None, tokens: int, backend_name: str = "cpu"
) -> tuple[Program, list[int], int]:
    """A program that gives logits, the pages for a context of `tokens`, and the weights' bytes."""
    backend = create_backend(backend_name, "cpu")
    weights = decoder_weights(Checkpoint.open(name))
    weights.set_format(quantization)
    model = weights.load(backend)
    config, pages = model.config, list(range(-(-tokens // PAGE_SIZE)))
    cache = Cache(backend, config, Room(len(pages), len(pages)))
    for paged in cache.paged.values():
        paged.zero_()

    def graph(ops: Ops) -> list:
        return [model.lm_head(ops, model(ops, cache.layers)[0])]

    program = backend.compile(graph, Limits(tokens, 1, tokens))
    return program, pages, weights.device_bytes(backend)
