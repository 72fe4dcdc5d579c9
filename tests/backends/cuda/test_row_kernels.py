import pytest
import torch

from paceline.backends.base import Norm
from paceline.backends.batch import Place, Span
from support.cuda import random, rows_of, run, run_reference

BLOCKS = Span.block(Place([0]), 0, [3, 1, 4]), Span.block(Place([1, 2]), 20, [5, 2, 6, 0])


def assert_matches(graph, *spans):
    expected = list(run_reference(graph, *spans))
    torch.testing.assert_close(run(graph, *spans), expected, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize(("width", "dtype"), [(24, torch.bfloat16), (1100, torch.float16)])
def test_elementwise_operations_and_norms(width, dtype):
    table, norm = random(7, width).to(dtype), Norm(random(width), 1e-5)
    head_norm = Norm(random(width // 2), 1e-3)

    def graph(ops):
        x = ops.embed(table, 1.5)
        normed = ops.rms_norm(x, norm)
        return (
            ops.output_rows(ops.concat([normed, x[:, 3:10]])),
            ops.rms_norm(x, head_norm, residual=normed),
            ops.swiglu(x, normed),
            ops.sigmoid_gate(x, normed),
            *ops.unzip(x, width // 4),
            ops.soft_cap(x, 0.7, 2.0),
            ops.soft_cap(x, 0.7, None),
            ops.soft_cap(x, 1.0, None),
        )

    assert_matches(graph, *BLOCKS)


def test_rotary_is_exact_far_into_the_context():
    frequencies = random(12).abs()
    far = Span(Place([0]), 0, [0, 0], [7, 200_000], [1, 2], [0, 0], range(0))
    assert_matches(lambda ops: [ops.rotary(frequencies)], far)


@pytest.mark.parametrize("lags", [2, 3])
def test_convolution_stays_within_each_block(lags):
    table, base = random(7, 48), random(lags, 48, seed=1)

    def graph(ops):
        x = ops.embed(table)
        dynamic = x[:, 5 : 5 + lags * 3]
        return ops.dynamic_conv(x, base, dynamic), ops.dynamic_conv(x, base, dynamic, x)

    assert_matches(graph, *BLOCKS)


@pytest.mark.parametrize(("width", "k"), [(5, 5), (2500, 1), (2500, 12)])
def test_top_k_breaks_ties_by_column(width, k):
    table = random(5, width).mul(2).round()  # many ties, and zeros of both signs
    table[1] = -table[1].abs()
    table[2] = torch.nan
    table[3] = -torch.inf
    table[4, -1] = torch.inf
    assert_matches(lambda ops: ops.top_k(ops.embed(table), k), rows_of(range(5)))


def test_rescoring_and_the_selector():
    table, head = random(7, 40), random(40, 40, seed=1).bfloat16()
    before, after = random(40, 12, seed=2).half(), random(40, 12, seed=3).half()

    def graph(ops):
        x = ops.output_rows(ops.embed(table))
        _, shortlist = ops.top_k(x, 6)
        unary, ids = ops.top_k(ops.dot_rows(x, head, shortlist), 3, shortlist)
        sources = ops.predecessors(ids)
        return ids, sources, ops.edge_scores(unary, x[:, :12], sources, before, ids, after)

    assert_matches(graph, *BLOCKS)


def test_a_batch_may_want_no_results():
    table = random(4, 8)
    values, ids = run(
        lambda ops: ops.top_k(ops.output_rows(ops.embed(table)), 1),
        Span.chunk(Place([0]), 0, [1, 2], output=False),
    )
    assert values.shape == ids.shape == (0, 1)
