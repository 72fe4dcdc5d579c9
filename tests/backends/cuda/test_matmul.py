import pytest
import torch

from paceline.backends.cuda.matrices import pack
from paceline.checkpoint.formats import dequantize, quantize
from support.cuda import (
    ADA,
    NATIVE,
    OLD,
    needs_gpu,
    random,
    relative_error,
    rows_of,
    run,
    run_reference,
)


def case(name, dtype, quantization, card, tolerance, *marks):
    return pytest.param((dtype, quantization, card, tolerance), id=name, marks=marks)


FORMATS = [
    case("fp32", torch.float32, None, NATIVE, 1e-5),
    case("fp16", torch.float16, None, NATIVE, 2e-3),
    case("bf16-old", torch.bfloat16, None, OLD, 2e-3),
    case("q8_0-old", torch.float32, "q8_0", OLD, 2e-3),
    case("q4_0-old", torch.float32, "q4_0", OLD, 2e-3),
    case("bf16", torch.bfloat16, None, NATIVE, 2e-2),
    case("q8_0", torch.float32, "q8_0", NATIVE, 2e-2),
    case("q4_0", torch.float32, "q4_0", NATIVE, 2e-2),
    case("bf16-ada", torch.bfloat16, None, ADA, 2e-2, needs_gpu),
    case("q4_0-ada", torch.float32, "q4_0", ADA, 2e-2, needs_gpu),
]


def packed_and_plain(outputs, inputs, weight_format):
    dtype, quantization, card, _ = weight_format
    weight = (random(outputs, inputs, seed=1) / inputs**0.5).to(dtype)
    plain = dequantize(quantize(weight, quantization)) if quantization else weight.float()
    return pack(weight, quantization, card), plain


@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(70, 160), (36, 1024)])
def test_products_match_the_reference(weight_format, outputs, inputs):
    *_, card, tolerance = weight_format
    table, bias = random(3, inputs + outputs), random(outputs)

    def graph(weight):
        def products(ops):
            x, residual = ops.embed(table).split_with_sizes([inputs, outputs], dim=1)
            gated = ops.swiglu(*ops.linear(x, weight, bias).chunk(2, dim=1))
            return ops.linear(x, weight, bias, residual), gated

        return products

    packed, plain = packed_and_plain(outputs, inputs, weight_format)
    found = run(graph(packed), rows_of(range(3)), card=card)
    for result, truth in zip(found, run_reference(graph(plain), rows_of(range(3))), strict=True):
        assert relative_error(result, truth) < tolerance


@needs_gpu
@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize(("outputs", "inputs"), [(4096, 4096), (24576, 1024), (200, 1120)])
def test_a_row_gets_the_same_bits_from_every_tile(weight_format, outputs, inputs):
    *_, card, tolerance = weight_format
    table = random(2048, inputs)
    packed, plain = packed_and_plain(outputs, inputs, weight_format)

    def graph(ops):
        product = ops.linear(ops.embed(table), packed)
        return product, ops.swiglu(*product.chunk(2, dim=1))

    whole = run(graph, rows_of(range(2048)), card=card)
    assert relative_error(whole[0], table @ plain.T) < tolerance
    for count in (1, 9, 30, 50, 100, 200, 500):
        part = run(graph, rows_of(range(5, 5 + count)), card=card)
        for result, truth in zip(part, whole, strict=True):
            assert torch.equal(result, truth[5 : 5 + count]), count


@pytest.mark.parametrize("quantization", [None, "q4_0"])
@pytest.mark.parametrize("count", [17, 257])
def test_the_tiles_for_many_rows_cover_the_result(quantization, count):
    table = random(count, 96)
    packed, plain = packed_and_plain(70, 96, (torch.bfloat16, quantization, NATIVE, None))
    (found,) = run(lambda ops: [ops.linear(ops.embed(table), packed)], rows_of(range(count)))
    assert relative_error(found, table @ plain.T) < 2e-2


def test_splits_add_up_the_same_in_one_program_as_in_many(monkeypatch):
    table, weight = random(2, 1024), pack(random(32, 1024), "q8_0", OLD)

    def product():
        return run(lambda ops: [ops.linear(ops.embed(table), weight)], rows_of([0, 1]), card=OLD)[0]

    shared = product()
    monkeypatch.setattr("paceline.backends.cuda.kernels.matmul.MAX_SHARED_TILES", 0)
    assert torch.equal(product(), shared)


def test_halves_stay_readable_after_a_fused_swiglu():
    table, weight = random(2, 32), random(16, 32)

    def graph(matrix):
        def both_orders(ops):
            gate, up = ops.linear(ops.embed(table), matrix).chunk(2, dim=1)
            return ops.swiglu(gate, up), ops.swiglu(up, gate), up

        return both_orders

    found = run(graph(pack(weight, None, NATIVE)), rows_of([0, 1]))
    torch.testing.assert_close(found, list(run_reference(graph(weight), rows_of([0, 1]))))


@pytest.mark.parametrize("quantization", [None, "q8_0"])
def test_scaling_keeps_the_range_that_naive_fp16_loses(quantization):
    # Rows far above FP16's largest number, near it, and far below its smallest.
    table = random(3, 64) * random(3, 1).new_tensor([[1e7], [1e4], [1e-12]])
    weight = random(32, 64, seed=1).bfloat16()

    def product(preserve_range):
        matrix = pack(weight, quantization, OLD, preserve_range)
        return run(lambda ops: [ops.linear(ops.embed(table), matrix)], rows_of(range(3)), card=OLD)

    assert relative_error(product(True)[0], table @ weight.float().T) < 1e-2
    naive = product(False)[0]
    assert not naive[0].isfinite().any()
    assert naive[1].isinf().any()
    assert not naive[2].any()


def test_weights_outside_fp16s_range_survive():
    table = random(2, 64)
    weight = (random(4, 64, seed=1) * table.new_tensor([[1e9], [1], [1e-15], [0]])).bfloat16()
    matrix = pack(weight, None, OLD)
    (found,) = run(lambda ops: [ops.linear(ops.embed(table), matrix)], rows_of([0, 1]), card=OLD)
    truth = table @ weight.float().T
    assert relative_error(found[:, :3].T, truth[:, :3].T) < 1e-2
    assert not found[:, 3].any()
