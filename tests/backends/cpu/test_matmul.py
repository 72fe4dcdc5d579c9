import tempfile

import pytest
import torch
from torch.testing import assert_close

from paceline.backends.cpu import packing
from paceline.checkpoint.formats import BLOCK
from support.cpu import FORMATS, REFERENCE
from support.ops import LIMITS, apply, assert_identical, matrix_source, noise, results, rows_span
from support.quantized import quantized_source

# Of a product, as a share of the lengths of its two factors, by how the inputs are encoded.
TOLERANCES = {"float32": 5e-6, "int16": 2e-4, "int8": 5e-3}
WIDTH = 5 * BLOCK  # more than one of FP8's blocks
STORED = ["nvfp4", "fp8_channel", "fp8_block"]  # formats that only a checkpoint can bring
made_while_loading = pytest.mark.parametrize("weight_format", FORMATS)


@pytest.fixture(params=[*FORMATS, *STORED])
def weight_format(request):
    return request.param


@pytest.fixture
def load(backend, weight_format, tmp_path):
    """Gives stacked weights as a packed matrix, and as the floats that it stands for."""

    def load(*weights):
        if weight_format in STORED:
            folder = tempfile.mkdtemp(dir=tmp_path)
            source, plain = quantized_source(folder, list(weights), weight_format)
        else:
            dtype, quantization = FORMATS[weight_format]
            parts = [weight.to(dtype) for weight in weights]
            source = matrix_source(tmp_path, *parts, quantization=quantization)
            plain = REFERENCE.load_matrix(source)
        packed = backend.load_matrix(source)
        assert packed.data.nbytes + packed.factors.nbytes == backend.matrix_bytes(source)
        return packed, plain

    return load


def multiply(backend, x, packed):
    return apply(backend, lambda ops, x: ops.linear(x, packed), x)[0]


def check_product(backend, x, packed, plain, slack=1):
    product, x, plain = multiply(backend, x, packed), x.double(), plain.double()
    allowed = TOLERANCES[packed.layout.inputs] * x.norm(dim=1)[:, None] * plain.norm(dim=1)
    excess = (product - x @ plain.T).abs() - slack * allowed
    assert excess.max() <= 0


def test_products_match_the_reference_at_awkward_shapes(backend, weight_format, load):
    panel = backend.isa.panel
    whole, halves = [BLOCK, WIDTH, 17 * BLOCK], [16, 12 * BLOCK, 17 * BLOCK + 16]
    widths = {"q8_0": whole, "q4_0": whole, "nvfp4": halves}.get(weight_format)
    widths = widths or [1, 24, 33, 12 * BLOCK, 17 * BLOCK]
    for seed, width in enumerate(widths):
        for outputs in (1, panel - 1, 3 * panel + 1):
            weight = noise(outputs, width, seed=seed)
            check_product(backend, noise(3, width, seed=9), *load(weight))


def test_a_row_is_the_same_at_every_row_count_and_place(backend, load):
    most = 3 * backend.isa.tile_rows + 2
    x = noise(most, WIDTH) * torch.logspace(-3, 3, most)[:, None]
    packed, plain = load(noise(backend.isa.panel + 3, WIDTH, seed=1))
    check_product(backend, x, packed, plain)
    program = backend.compile(lambda ops: [ops.linear(ops.embed(x), packed)], LIMITS)
    alone = torch.cat([results(program, rows_span([row]))[0] for row in range(most)])
    generator = torch.Generator().manual_seed(0)
    for count in [*range(1, most + 1), LIMITS.rows]:
        rows = torch.randint(most, (count,), generator=generator)
        assert_identical(results(program, rows_span(rows.tolist()))[0], alone[rows])


def test_bias_and_residual_are_added(backend, load):
    outputs, rows = backend.isa.panel + 5, backend.isa.tile_rows + 2
    packed, _ = load(noise(outputs, WIDTH) / 10)
    x, bias, residual = noise(rows, WIDTH), noise(outputs, seed=1), noise(rows, outputs, seed=2)

    def sums(ops, x, residual):
        terms = (bias, None), (None, residual), (bias, residual)
        return [ops.linear(x, packed, *each) for each in terms]

    product = multiply(backend, x, packed)
    expected = [product + bias, product + residual, product + bias + residual]
    assert_close(apply(backend, sums, x, residual), expected)


def test_stacked_matrices_are_packed_a_piece_at_a_time(backend, load, monkeypatch):
    monkeypatch.setattr(packing, "_WEIGHTS_AT_A_TIME", 1)
    heights = backend.isa.panel + 3, 2, 2 * backend.isa.panel
    parts = [noise(height, WIDTH, seed=height) for height in heights]
    check_product(backend, noise(2, WIDTH), *load(*parts))


def extreme_patterns():
    """Blocks that give the largest codes and sums when they meet themselves or their negation."""
    index = torch.arange(WIDTH)
    runs = [(index % BLOCK < length).float() for length in (1, 2, 3, 4, 8, 16, BLOCK)]
    alternating = [1.0 - 2 * (index // period % 2) for period in (1, 2, 4)]
    lopsided = torch.where(index % BLOCK == 0, -1.0, 0.99)  # q4_0's top code, 31 times a block
    patterns = torch.stack([*runs, *alternating, lopsided])
    return torch.cat([patterns, -patterns])


def test_the_largest_codes_neither_overflow_nor_saturate(backend, load):
    patterns = extreme_patterns()
    # Scales of 16-bit weights are powers of two, so the largest codes lie just below one.
    sizes = [0.5 - 2**-12, 0.5, 0.998, 0.9995, *torch.linspace(0.51, 0.99, 24), 0.703, 0.7065]
    weights = load(torch.cat([patterns * size for size in sizes]))
    check_product(backend, patterns, *weights, slack=4)  # equal inputs all round the same way


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_inputs_of_any_size_keep_their_precision(backend, load, size):
    check_product(backend, noise(2, WIDTH) * size, *load(noise(9, WIDTH, seed=1)))


@made_while_loading
def test_weights_and_scales_at_the_ends_of_fp16_are_right(backend, load):
    sizes = torch.tensor([2e-7, 1e-5, 1e-3, 1, 1e4])[:, None]
    check_product(backend, noise(2, WIDTH), *load(noise(5, WIDTH, seed=1) * sizes))


def test_an_outlier_leaves_other_blocks_their_precision(backend, load):
    x, weight = noise(4, WIDTH), noise(20, WIDTH, seed=1)
    x[:, 5], weight[:, :BLOCK] = 1000, 0
    packed, plain = load(weight)
    truth = x @ plain.T
    assert (multiply(backend, x, packed) - truth).norm() < 0.02 * truth.norm()


def test_zeros_give_zeros(backend, load):
    x, weight = noise(3, WIDTH), noise(4, WIDTH, seed=1)
    x[0], x[1, :BLOCK], weight[2], weight[3, BLOCK:] = 0, 0, 0, 0
    check_product(backend, x, *load(weight))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_an_input_that_is_not_finite_spoils_its_own_row_only(backend, load, bad):
    x, (packed, _) = noise(3, WIDTH), load(noise(7, WIDTH, seed=1))
    clean = multiply(backend, x, packed)
    x[1, 40] = bad
    product = multiply(backend, x, packed)
    assert not product[1].isfinite().any()
    assert_identical(product[::2], clean[::2])


@made_while_loading
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_spoils_its_own_output_only(backend, load, bad):
    weight = noise(3, WIDTH)
    weight[1, 40] = bad
    product = multiply(backend, noise(2, WIDTH, seed=1), load(weight)[0])
    assert product.isfinite().tolist() == [[True, False, True]] * 2
