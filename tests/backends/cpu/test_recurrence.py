import pytest
import torch
from torch.testing import assert_close

from paceline.backends.base import DeltaRule
from paceline.backends.batch import Place, Span
from support.cpu import REFERENCE, cpu_backend
from support.ops import LIMITS, assert_identical, noise, results

TOKENS, SLOTS = 40, 3
TREE = range(30, 39), [-1, 0, 0, 1, 2, 2, 4, 0, 6]


class Layer:
    """Both recurrences. Token i stands for row i of `inputs` and `gates`."""

    def __init__(self, backend, key_heads=1, heads=2, key_dim=8, value_dim=24, taps=3):
        widths = [2 * key_heads * key_dim + heads * value_dim, 2 * heads]
        table = noise(TOKENS, sum(widths))
        self.inputs, self.gates = table.split_with_sizes(widths, dim=1)
        kernel = noise(widths[0], taps, seed=1)
        rule = DeltaRule(key_heads, torch.linspace(-4, 1, heads), noise(heads, seed=2))
        history = torch.zeros(SLOTS, taps - 1, widths[0])
        memory = torch.zeros(SLOTS, heads, key_dim, value_dim)
        self.record = torch.zeros(len(TREE[0]), sum(widths))

        def graph(ops):
            inputs, gates = ops.embed(table).split_with_sizes(widths, dim=1)
            ops.record([inputs, gates], self.record)
            mixed = ops.causal_conv(inputs, kernel, history)
            return [ops.concat([mixed, ops.delta_rule(mixed, gates, rule, memory)])]

        self.program = backend.compile(graph, LIMITS)

    def run(self, *spans):
        return results(self.program, *spans)[0]


def place(slot):
    return Place(range(8), state=slot)


def chunk(slot, start, stop):
    return Span.chunk(place(slot), start, range(start, stop), output=False)


def check(layer, truth):
    for spans in (
        [chunk(2, 0, 1), chunk(0, 0, 25)],
        [Span.tree(place(0), 25, *TREE), chunk(2, 1, 4), chunk(1, 0, 2)],
        [chunk(0, 26, 30)],
    ):
        assert_close(layer.run(*spans), truth.run(*spans), rtol=1e-4, atol=1e-5)
    assert_identical(layer.record, truth.record)


@pytest.mark.parametrize("geometry", [(1, 2, 8, 24, 3), (2, 6, 128, 128, 4)], ids=str)
def test_chunks_and_trees_match_the_reference(backend, geometry):
    check(Layer(backend, *geometry), Layer(REFERENCE, *geometry))


def test_extreme_gates_and_keys_of_no_length_match_the_reference():
    layers = Layer(cpu_backend()), Layer(REFERENCE)
    for layer in layers:
        layer.gates *= torch.logspace(-2, 4, TOKENS)[:, None]
        layer.inputs[:4] = 0
        layer.inputs[10:15] *= 1e-3
    check(*layers)


@pytest.mark.parametrize("part", ["inputs", "gates"])
def test_nan_in_a_node_reaches_its_descendants_and_nothing_else(part):
    clean, layer = Layer(cpu_backend()), Layer(cpu_backend())
    getattr(layer, part)[TREE[0][2]] = torch.nan
    spans = Span.tree(place(0), 0, *TREE), chunk(1, 0, 2)
    out, touched = layer.run(*spans), [2, 4, 5, 6, 8]
    assert out[touched, -1].isnan().all()
    others = [row for row in range(len(out)) if row not in touched]
    assert_identical(out[others], clean.run(*spans)[others])
    assert_identical(layer.run(chunk(0, 1, 3)), clean.run(chunk(0, 1, 3)))
