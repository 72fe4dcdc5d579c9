"""Runs single operations on a back end, and compares results."""

import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from paceline.backends.base import Limits
from paceline.backends.batch import Batch, Place, Span
from paceline.checkpoint.matrix import MatrixSource
from paceline.checkpoint.source import Checkpoint

LIMITS = Limits(rows=192, sequences=16, tokens=640)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def every_row(span):
    """The span with a result for each of its rows."""
    return replace(span, outputs=range(len(span.tokens)))


def rows_span(tokens):
    """A span for graphs that have no cache."""
    return every_row(Span.chunk(Place(range(len(tokens) // 8 + 1)), 0, list(tokens), output=False))


def results(program, *spans):
    """Copies, which outlast the program's next run."""
    return [result.clone() for result in program(Batch(spans))]


def apply(backend, operation, *inputs, spans=None):
    """`operation(ops, *activations)` as a list. Token i stands for row i of every input.

    The activations are column slices of one tensor, as those of a stacked projection are.
    """
    table = torch.cat(inputs, dim=1)

    def graph(ops):
        widths = [x.shape[1] for x in inputs]
        out = operation(ops, *ops.embed(table).split_with_sizes(widths, dim=1))
        return [out] if isinstance(out, torch.Tensor) else out

    return results(backend.compile(graph, LIMITS), *spans or [rows_span(range(len(table)))])


def matrix_source(parent, *weights, quantization=None):
    """Saves a checkpoint in a new folder, and returns the stack of its matrices."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    tensors = {f"part{index}": weight.contiguous() for index, weight in enumerate(weights)}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    return MatrixSource(Checkpoint.open(folder), tuple(tensors), quantization)


def poisoned_cache(backend, pages, layers, heads, head_dim):
    """A cache in which whatever has not been written is NaN."""
    return backend.new_cache(pages, layers, heads, head_dim).fill_(torch.nan)


def assert_identical(actual, expected):
    """Bit for bit, and with no NaN."""
    assert not expected.isnan().any()
    torch.testing.assert_close(actual.view(torch.int32), expected.view(torch.int32), rtol=0, atol=0)
