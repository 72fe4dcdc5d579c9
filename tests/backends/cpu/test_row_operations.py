from functools import partial

import pytest
import torch
from torch.testing import assert_close

from paceline.backends.base import Norm
from paceline.backends.batch import Place, Span
from support.cpu import REFERENCE
from support.ops import apply, noise, rows_span

WIDTHS = [1, 7, 64, 147]
TABLE_TYPES = [torch.float32, torch.bfloat16, torch.float16]
# Blocks of 2, 6 and 3 rows, whose tokens are 0 to 10.
BLOCKS = [Span.block(Place([0]), 4, range(*ends)) for ends in ((0, 2), (2, 8), (8, 11))]


def check(backend, operation, *inputs, spans=None, rtol=1e-5, atol=1e-5):
    actual, expected = (apply(b, operation, *inputs, spans=spans) for b in (backend, REFERENCE))
    assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def hard_rows(width):
    """Ordinary, tiny, large and zero rows; one with an outlier, and one with a NaN."""
    x = noise(6, width, seed=width) * torch.tensor([1, 1e-4, 300, 0, 1, 1])[:, None]
    x[4, -1], x[5, width // 2] = -1e6, torch.nan
    return x


@pytest.mark.parametrize("dtype", TABLE_TYPES, ids=str)
@pytest.mark.parametrize("width", [7, 147])
def test_embedding_scales_the_tokens_rows(backend, dtype, width):
    table = noise(5, width).to(dtype)
    spans = [rows_span([4, 0, 4]), rows_span([2])]
    check(backend, lambda ops, _: ops.embed(table, 2.5), noise(5, 1), spans=spans, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_finite_16_bit_float_widens_exactly(backend, dtype):
    table = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(64, 1024)
    [wide] = apply(backend, lambda ops, _: ops.embed(table), noise(64, 1))
    finite = table.isfinite()
    assert torch.equal(wide[finite], table[finite].float())
    assert torch.equal(wide.isfinite(), finite)


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm(backend, width):
    norm = Norm(noise(width, seed=1), 1e-5)
    check(backend, lambda ops, x: ops.rms_norm(x, norm), hard_rows(width), atol=0)


def test_rms_norm_by_head_with_a_residual(backend):
    norm, inputs = Norm(noise(49, seed=1), 1e-5), (hard_rows(147), noise(6, 147))
    check(backend, lambda ops, x, residual: ops.rms_norm(x, norm, residual), *inputs)


def test_sigmoid_gate(backend):
    gate = torch.cat([hard_rows(147), torch.linspace(-100, 100, 147)[None]])
    check(backend, lambda ops, *x: ops.sigmoid_gate(*x), gate, noise(7, 147), rtol=2e-6, atol=1e-25)


def test_unzip_deals_runs_of_columns(backend):
    first, second = apply(backend, lambda ops, x: ops.unzip(x, 3), torch.arange(12.0)[None])
    assert (first.tolist(), second.tolist()) == ([[0, 1, 2, 6, 7, 8]], [[3, 4, 5, 9, 10, 11]])


@pytest.mark.parametrize("width", WIDTHS)
def test_swiglu(backend, width):
    gate = torch.cat([hard_rows(width), torch.linspace(-100, 100, 4 * width).view(4, width)])
    # At -87, one rounding of the exponent is worth 5e-6 of the result.
    check(backend, lambda ops, *x: ops.swiglu(*x), gate, noise(10, width), rtol=6e-6, atol=1e-25)


@pytest.mark.parametrize("cap", [None, 0.5, 20.0])
@pytest.mark.parametrize("width", [7, 147])
def test_soft_cap_multiplies_and_then_caps(backend, width, cap):
    check(backend, lambda ops, x: ops.soft_cap(x, 0.2, cap), hard_rows(width))


def test_concat_and_output_rows_copy_exactly(backend):
    def graph(ops, *parts):
        return ops.concat(parts[::-1]), ops.output_rows(parts[1])

    parts = [noise(11, width) for width in (1, 147, 7)]
    check(backend, graph, *parts, spans=BLOCKS, rtol=0, atol=0)


def test_rotary_angles_stay_right_at_far_positions(backend):
    frequencies = 1e4 ** -torch.linspace(0, 1, 12)
    # Only the positions are read, so every span names the same first slot.
    spans = [
        Span(Place([0]), 0, [0], [position], [1], [0], range(1))
        for position in (0, 1, 2049, 262143)
    ]
    check(backend, lambda ops, _: ops.rotary(frequencies), noise(1, 1), spans=spans, atol=1e-6)


@pytest.mark.parametrize(("lags", "groups", "size"), [(1, 1, 7), (2, 4, 16), (4, 3, 49), (3, 7, 1)])
def test_dynamic_convolution_stays_inside_each_block(backend, lags, groups, size):
    width = groups * size
    base, x = noise(lags, width), noise(11, width, seed=1)
    x[1] = torch.nan  # the last row of the first block

    def graph(ops, x, dynamic, residual):
        return [ops.dynamic_conv(x, base, dynamic, each) for each in (None, residual)]

    inputs = x, noise(11, lags * groups, seed=2), noise(11, width, seed=3)
    check(backend, graph, *inputs, spans=BLOCKS)
    assert apply(backend, graph, *inputs, spans=BLOCKS)[0][2:].isfinite().all()


@pytest.mark.parametrize(
    ("width", "k"), [(1, 1), (7, 7), (64, 16), (147, 1), (147, 70), (1024, 32)]
)
def test_top_k_orders_ties_by_column(backend, width, k):
    rising = torch.arange(width).float()
    special = [rising, -rising, rising * 0, rising % 64, rising - torch.inf]
    x = torch.cat([noise(3, width), noise(3, width, seed=1).round(), torch.stack(special)])

    def graph(ops, x, other):
        _, ids = ops.top_k(other, width)
        return *ops.top_k(x, k), *ops.top_k(x, k, ids)

    check(backend, graph, x, noise(len(x), width, seed=2), rtol=0, atol=0)


def test_top_k_of_nan_gives_nan_and_valid_columns(backend):
    values, columns = apply(backend, lambda ops, x: ops.top_k(x, 16), noise(2, 147) * torch.nan)
    assert values.isnan().all()
    assert set(columns.flatten().tolist()) <= set(range(147))


@pytest.mark.parametrize("dtype", TABLE_TYPES, ids=str)
@pytest.mark.parametrize(("width", "count"), [(7, 1), (147, 5)])
def test_dot_rows(backend, dtype, width, count):
    table = (noise(64, width) / width**0.5).to(dtype)

    def graph(ops, x, scores):
        return ops.dot_rows(x, table, ops.top_k(scores, count)[1])

    check(backend, graph, noise(3, width, seed=1), noise(3, 64, seed=2))


def lattice(ops, scores, gate, k, tables):
    unary, candidates = ops.top_k(ops.output_rows(scores), k)
    before = ops.predecessors(candidates)
    gate = ops.output_rows(gate)
    return before, ops.edge_scores(unary, gate, before, tables[0], candidates, tables[1])


@pytest.mark.parametrize(
    ("k", "rank", "dtypes"),
    [(1, 7, TABLE_TYPES[:2]), (5, 147, TABLE_TYPES[1:]), (16, 64, TABLE_TYPES[::-2])],
)
def test_edges_join_each_row_to_the_one_before_or_to_its_anchor(backend, k, rank, dtypes):
    tables = [(noise(64, rank, seed=seed) / 3).to(dtype) for seed, dtype in enumerate(dtypes)]
    graph = partial(lattice, k=k, tables=tables)
    check(backend, graph, noise(11, 64, seed=2), noise(11, rank, seed=3), spans=BLOCKS)
