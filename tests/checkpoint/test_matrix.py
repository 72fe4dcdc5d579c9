import itertools
import random
from dataclasses import replace

import pytest
import torch

from paceline.checkpoint.formats import dequantize, quantize
from paceline.errors import OptionError
from support.quantized import KINDS, quantized_source

QUANTIZED = [kind for kind in KINDS if kind]
WIDTH = 416  # three FP8 blocks and a short one


def weights(*heights):
    """Rows and columns of differing sizes, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(height, WIDTH, generator=generator)
        * torch.logspace(-1, 0, height)[:, None]
        * torch.logspace(-1, index, WIDTH)
        for index, height in enumerate(heights)
    ]


def assert_same(actual, expected):
    """Taking a global scale's reciprocal twice may move its last bit."""
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=0)


@pytest.mark.parametrize("kind", QUANTIZED)
def test_a_stack_keeps_each_tensors_own_scales(tmp_path, kind):
    source, values = quantized_source(tmp_path, weights(200, 40, 130), kind)
    assert (source.format, source.shape) == (kind.partition("_")[0], (370, WIDTH))
    assert source.block == (16 if "nvfp4" in kind else 128 if "block" in kind else None)
    blocks = source.blocks()
    assert blocks.scales.shape == (370, -(-WIDTH // (source.block or WIDTH)))
    assert_same(dequantize(blocks), values)
    assert torch.equal(source.read(190, 999), dequantize(blocks)[190:].bfloat16())


@pytest.mark.parametrize("kind", [None, "nvfp4", "fp8_tensor", "fp8_channel", "fp8_block"])
def test_any_cut_is_that_part_of_the_matrix(tmp_path, kind):
    source, values = quantized_source(tmp_path, weights(200, 40, 130), kind)
    chance = random.Random(0)
    for _ in range(10):
        part, expected = source, values
        for _ in range(2):  # a cut can be cut again
            height, width = expected.shape
            rows = [range(*sorted(chance.sample(range(height + 1), 2))) for _ in range(3)]
            columns = range(*sorted(chance.sample([*range(0, width, 128), width], 2)))
            part = part.cut(rows, columns)
            expected = expected[list(itertools.chain(*rows))][:, columns]
        start = chance.randrange(len(expected))
        assert part.shape == expected.shape
        assert part.identity != source.identity
        actual = dequantize(part.blocks(start)) if kind else part.read(start)
        assert_same(actual, expected[start:])


@pytest.mark.parametrize(("kind", "columns"), [("nvfp4", range(8, 32)), ("fp8_block", range(64))])
def test_a_cut_through_a_block_is_refused(tmp_path, kind, columns):
    source, _ = quantized_source(tmp_path, weights(8), kind)
    with pytest.raises(OptionError, match=r"part0\.weight has .* blocks of .* cannot be split"):
        source.cut(columns=columns)


def test_fp8_by_tensor_and_by_block_stack_exactly(tmp_path):
    source, values = quantized_source(tmp_path, weights(8, 130), ["fp8_tensor", "fp8_block"])
    assert (source.format, source.block) == ("fp8", 128)
    assert source.blocks(0, 4).scales.shape == (4, 4)
    assert torch.equal(dequantize(source.blocks()), values)


@pytest.mark.parametrize("kinds", [["nvfp4", "fp8_tensor"], ["fp8_block", None]])
def test_a_stack_of_different_formats_is_widened_to_16_bits(tmp_path, kinds):
    source, values = quantized_source(tmp_path, [w.bfloat16() for w in weights(8, 8)], kinds)
    assert (source.format, source.block) == (None, None)
    assert torch.equal(source.read(), values.bfloat16())


@pytest.mark.parametrize("kind", [None, "fp8_channel"])
def test_a_compact_copy_is_rounded_from_the_exact_values(tmp_path, kind):
    source, values = quantized_source(tmp_path, weights(40), kind)
    compact = replace(source, quantization="q4_0").cut([range(10)])
    assert (compact.format, compact.block) == ("q4_0", 32)
    assert compact.identity != source.cut([range(10)]).identity
    assert all(map(torch.equal, compact.blocks(), quantize(values[:10], "q4_0")))
