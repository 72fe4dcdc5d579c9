from dataclasses import replace

import pytest
import torch

from paceline.backends.cuda import matrices
from paceline.backends.cuda.backend import CudaBackend
from paceline.backends.cuda.matrices import pack
from paceline.backends.cuda.probe import random_weight
from paceline.checkpoint.formats import Fp8Blocks, Nvfp4Blocks, dequantize
from support.cuda import (
    ADA,
    DEVICE,
    NATIVE,
    OLD,
    needs_gpu,
    random,
    relative_error,
    rows_of,
    run,
    run_reference,
)
from support.quantized import quantized_source


def case(kind, card, tolerance, *marks):
    return pytest.param((kind, card, tolerance), id=f"{kind}-{card.name}", marks=marks)


BF16_KINDS = ["BF16", "q8_0", "q4_0", "NVFP4", "FP8", "block FP8"]
FORMATS = [
    case("FP32", NATIVE, 1e-5),
    case("FP16", NATIVE, 2e-3),
    *(case(kind, OLD, 2e-3) for kind in BF16_KINDS),
    *(case(kind, NATIVE, 2e-2) for kind in BF16_KINDS),
    *(case(kind, ADA, 2e-2, needs_gpu) for kind in ("BF16", "q4_0", "FP8")),
]


def packed_and_plain(outputs, inputs, weight_format):
    kind, card, _ = weight_format
    weight, packing = random_weight(kind, random(outputs, inputs, seed=1) / inputs**0.5)
    return pack(weight, packing, card), dequantize(weight) if packing else weight.float()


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


@pytest.mark.parametrize(
    ("kind", "count"), [("BF16", 17), ("q4_0", 17), ("BF16", 257), ("NVFP4", 129)]
)
def test_the_tiles_for_many_rows_agree_with_that_for_one(kind, count):
    table = random(count, 160)
    packed, plain = packed_and_plain(70, 160, (kind, NATIVE, None))
    found, alone = (
        run(lambda ops: [ops.linear(ops.embed(table), packed)], rows_of(rows))[0]
        for rows in (range(count), [count - 1])
    )
    assert relative_error(found, table @ plain.T) < 2e-2
    assert torch.equal(alone, found[-1:])


@pytest.mark.parametrize("card", [NATIVE, OLD], ids=["native", "old"])
def test_every_small_float_unpacks_exactly(card):
    e4m3 = torch.arange(256, device=DEVICE).byte().view(torch.float8_e4m3fn).float().nan_to_num()
    e4m3, ones = e4m3.to(torch.float8_e4m3fn), torch.ones(256, device=DEVICE)
    codes = torch.arange(16, device=DEVICE).byte().repeat(256, 1)
    stored = {
        "fp8": Fp8Blocks(e4m3.view(16, 16), ones[:16, None]),
        "nvfp4": Nvfp4Blocks(codes, e4m3[:, None], ones),
    }
    packed = [pack(blocks, name, card) for name, blocks in stored.items()]
    table = torch.eye(16, device=DEVICE)

    def graph(ops):
        x = ops.embed(table)
        return [ops.linear(x, matrix) for matrix in packed]

    found = run(graph, rows_of(range(16)), card=card)
    for result, blocks in zip(found, stored.values(), strict=True):
        assert torch.equal(result.T, dequantize(blocks))


@pytest.mark.parametrize(
    ("kind", "quantization"),
    [
        ("nvfp4", None),
        ("fp8_tensor", None),
        ("fp8_block", None),
        ("fp8_block", "q4_0"),
        (None, "q8_0"),
    ],
)
def test_stored_matrices_load_a_few_rows_at_a_time(tmp_path, monkeypatch, kind, quantization):
    monkeypatch.setattr(matrices, "_WEIGHTS_AT_A_TIME", 7 * 256)
    weights = [random(12, 256, seed=1).cpu(), random(8, 256, seed=2).cpu() * 30]
    source = replace(quantized_source(tmp_path, weights, kind)[0], quantization=quantization)
    backend, table = CudaBackend(DEVICE, OLD), random(2, 256)
    matrix = backend.load_matrix(source)
    (found,) = run(lambda ops: [ops.linear(ops.embed(table), matrix)], rows_of([0, 1]), card=OLD)
    assert relative_error(found, table @ dequantize(source.blocks()).to(DEVICE).T) < 2e-3
    held = sum(tensor.nbytes for tensor in matrix.tensors.values() if tensor.ndim == 2)
    assert backend.matrix_bytes(source) == held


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
