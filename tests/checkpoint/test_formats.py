import gguf
import numpy as np
import pytest
import torch

from paceline.checkpoint.formats import BLOCK, bytes_per_weight, dequantize, quantize
from paceline.errors import OptionError

GGML_TYPES = {"q8_0": gguf.GGMLQuantizationType.Q8_0, "q4_0": gguf.GGMLQuantizationType.Q4_0}
DEVICES = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]

each_format = pytest.mark.parametrize("quantization", GGML_TYPES)


def ggml_bytes(blocks, quantization):
    """Lay blocks out as GGML stores them: the scale, then the codes."""
    codes = blocks.codes.cpu().reshape(-1, BLOCK)
    if quantization == "q4_0":
        low, high = (codes + 8).to(torch.uint8).chunk(2, dim=1)
        codes = low | high << 4
    scales = blocks.scales.cpu().reshape(-1, 1)
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], dim=1).numpy().ravel()


def assert_matches_ggml(weight, quantization):
    expected = gguf.quantize(weight.float().cpu().numpy(), GGML_TYPES[quantization])
    blocks = quantize(weight, quantization)
    np.testing.assert_array_equal(ggml_bytes(blocks, quantization), expected.ravel())
    restored = gguf.dequantize(expected, GGML_TYPES[quantization])
    np.testing.assert_array_equal(dequantize(blocks).cpu().numpy(), restored)
    assert bytes_per_weight(weight.dtype, quantization) * weight.numel() == expected.size


@each_format
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_blocks_equal_ggmls_bit_for_bit(quantization, dtype, device):
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.logspace(-7, 3, 1001).unsqueeze(1)  # more rows than one chunk holds
    weight = torch.randn(1001, 576, generator=generator) * magnitudes
    assert_matches_ggml(weight.to(device, dtype), quantization)


@each_format
@pytest.mark.parametrize("device", DEVICES)
def test_zeros_halves_and_tied_extremes_go_as_in_ggml(quantization, device):
    starts = [
        [0.0],
        [127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.5 - 2**-25, 2**-25 - 0.5, 126.5],
        [8, -8, 0.5, -0.5, 7.5, -7.5],
        [-8, 8, 0.5, -0.5, 7.5, -7.5],
    ]
    weight = torch.tensor([row + [0.0] * (BLOCK - len(row)) for row in starts], device=device)
    assert_matches_ggml(weight, quantization)


@each_format
def test_the_weight_is_left_unchanged(quantization):
    weight = torch.linspace(-1, 1, 128).reshape(2, 64)
    original = weight.clone()
    quantize(weight, quantization)
    assert torch.equal(weight, original)


def test_a_width_that_does_not_fill_its_blocks_is_refused():
    with pytest.raises(OptionError, match=r"multiple of 32.*48"):
        quantize(torch.zeros(4, 48), "q8_0")


def test_unquantized_weights_keep_their_size():
    assert bytes_per_weight(torch.bfloat16, None) == 2
    assert bytes_per_weight(torch.float32, None) == 4
