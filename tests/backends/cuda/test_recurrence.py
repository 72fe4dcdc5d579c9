import pytest
import torch
from torch.testing import assert_close

from paceline.backends.base import DeltaRule
from paceline.backends.batch import Batch, Place, Span
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.reference import ReferenceBackend
from support.cuda import DEVICE, LIMITS, NATIVE, ON_GPU, needs_gpu, random

TREE = range(10, 17), [-1, 0, 0, 1, 2, 4, 4]


class Layer:
    """Both recurrences. Token i stands for row i of `table`."""

    def __init__(self, backend, key_heads=1, heads=1, key_dim=8, value_dim=8, taps=4):
        widths = [2 * key_heads * key_dim + heads * value_dim, 2 * heads]
        self.table, kernel = random(80, sum(widths)), random(widths[0], taps, seed=1)
        self.table[1, widths[0] :] = 200  # past the range of exp
        rule = DeltaRule(key_heads, random(heads, seed=2) - 2, random(heads, seed=3))
        # Slots lie apart, as those of one layer among many do.
        history = kernel.new_zeros(3, 2, taps - 1, widths[0])[:, 1]
        memory = kernel.new_zeros(3, 2, heads, key_dim, value_dim)[:, 1]
        self.record = kernel.new_zeros(len(TREE[0]), sum(widths))

        def recur(ops, table):
            inputs, gates = ops.embed(table).split_with_sizes(widths, dim=1)
            mixed = ops.causal_conv(inputs, kernel, history)
            return inputs, gates, mixed, ops.delta_rule(mixed, gates, rule, memory)

        def graph(ops):
            inputs, gates, *results = recur(ops, self.table)
            ops.record([inputs, gates], self.record)
            return results

        self.program = backend.compile(graph, LIMITS)
        self.replay = backend.compile(lambda ops: recur(ops, self.record)[:0], LIMITS)

    def __call__(self, *spans):
        return torch.cat(self.program(Batch(spans)), dim=1)


def chunk(slot, tokens):
    return Span.chunk(Place(range(8), state=slot), 0, tokens, output=False)


def tree(slot):
    return Span.tree(Place(range(8), state=slot), 0, *TREE)


@pytest.mark.parametrize(
    "geometry",
    [(2, 4, 6, 3, 3), (1, 1, 8, 20, 4), pytest.param((16, 48, 128, 128, 4), marks=needs_gpu)],
    ids=str,
)
def test_chunks_and_trees_match_the_reference(geometry):
    ours, truth = (
        Layer(backend, *geometry)
        for backend in (CudaBackend(DEVICE, NATIVE), ReferenceBackend(DEVICE))
    )
    for spans in ([chunk(2, [0, 1]), chunk(0, [2])], [tree(2), chunk(0, [3])], [chunk(2, [4])]):
        assert_close(ours(*spans), truth(*spans), rtol=1e-4, atol=1e-5)
    assert torch.equal(ours.record, truth.record)


def test_a_path_gets_the_same_bits_in_a_tree_as_in_a_chunk_and_after_its_replay():
    layer, path = Layer(CudaBackend(DEVICE, NATIVE)), [0, 2, 4, 6]
    layer.table[[TREE[0][1], TREE[0][5]]] = torch.nan  # must reach no other branch
    context = range(17, 80 if ON_GPU else 19)  # a GPU's chunk has more rows than a mask has bits
    in_chunk = layer(chunk(0, [*context, *(TREE[0][node] for node in path), 5]))[len(context) :]
    layer(chunk(1, context))
    assert torch.equal(layer(tree(1))[path], in_chunk[:-1])
    layer.replay(Batch([chunk(1, path[1:])]))
    assert torch.equal(layer(chunk(1, [5])), in_chunk[-1:])
