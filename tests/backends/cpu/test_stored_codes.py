"""Every code that a checkpoint can store means, in the tiles, exactly what its format says."""

from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from paceline.checkpoint.formats import E2M1, Blocks, Fp8Blocks, Nvfp4Blocks
from paceline.checkpoint.matrix import MatrixSource
from support.ops import apply, matrix_source, noise
from support.quantized import E4M3, quantized_source

WIDTH = 160
BYTES = torch.arange(256, dtype=torch.uint8)
FINITE = BYTES[BYTES % 128 != 127]


@pytest.fixture
def multiply(backend, tmp_path, monkeypatch):
    """Multiplies by a matrix of a kind, with these very codes and scales."""
    monkeypatch.setattr(backend.disk_cache, "writable", False)

    def multiply(x, kind, blocks):
        weight = noise(*blocks.codes.shape)
        if kind == "q8_0":
            source = matrix_source(tmp_path, weight, quantization=kind)
        else:
            source, _ = quantized_source(tmp_path, weight, kind)
        with mock.patch.object(MatrixSource, "blocks", return_value=blocks):
            packed = backend.load_matrix(source)
        return apply(backend, lambda ops, x: ops.linear(x, packed), x)[0]

    return multiply


def everywhere(values, columns):
    """[values, columns], in which each column has every value, beside changing neighbours."""
    generator = torch.Generator().manual_seed(0)
    return values[torch.rand(len(values), columns, generator=generator).argsort(dim=0)]


@pytest.mark.parametrize(("kind", "count"), [("fp8_channel", 1), ("fp8_block", 2)])
def test_every_fp8_code_is_exact_in_every_place(multiply, kind, count):
    codes, scales = everywhere(FINITE, WIDTH).view(E4M3), noise(len(FINITE), count)
    expected = codes.float() * scales[:, torch.arange(WIDTH) // 128 % count]
    assert torch.equal(multiply(torch.eye(WIDTH), kind, Fp8Blocks(codes, scales)), expected.T)


def test_every_nvfp4_code_and_scale_is_right_in_every_place(multiply):
    """Inputs of one size are all rounded alike, so that a factor common to all cancels."""
    scales = everywhere(FINITE, WIDTH // 16).view(E4M3)
    codes, row_scales = everywhere(FINITE % 16, WIDTH), noise(len(FINITE))
    expected = torch.tensor(E2M1)[codes.long()] * scales.float().repeat_interleave(16, dim=1)
    expected = (expected * row_scales[:, None]).T
    product = multiply(torch.eye(WIDTH), "nvfp4", Nvfp4Blocks(codes, scales, row_scales))
    rounding = (product / expected).nanmedian()
    assert abs(rounding - 1) < 0.004
    assert_close(product, expected * rounding, rtol=5e-7, atol=0)


def test_q8_0_may_hold_the_code_that_quantizing_never_makes(multiply):
    codes = torch.tensor([-128, 127], dtype=torch.int8)[:, None].repeat(1, WIDTH)
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, WIDTH)
    product = multiply(x, "q8_0", Blocks(codes, torch.ones(2, WIDTH // 32).half()))
    assert_close(product, x @ codes.float().T, rtol=0.02, atol=0)
    assert_close(product[:, 0] * 127, product[:, 1] * -128)


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
@pytest.mark.parametrize("kind", ["nvfp4", "fp8_channel", "fp8_block"])
def test_a_nan_code_spoils_its_own_output_only(multiply, kind, nan):
    e4m3 = torch.full((3, WIDTH // 16 if kind == "nvfp4" else WIDTH), 0xFE, dtype=torch.uint8)
    e4m3[1, -1] = nan
    if kind == "nvfp4":
        codes = torch.ones(3, WIDTH, dtype=torch.uint8)
        blocks = Nvfp4Blocks(codes, e4m3.view(E4M3), torch.ones(3))
    else:
        blocks = Fp8Blocks(e4m3.view(E4M3), torch.ones(3, 2 if kind == "fp8_block" else 1))
    assert multiply(noise(2, WIDTH), kind, blocks).isnan().tolist() == [[False, True, False]] * 2
