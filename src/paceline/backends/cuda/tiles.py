"""How matmuls and attention are cut into programs.

`split_count` and `attention_tile` change the order of a sum, so they may not depend on the rows.
"""

from typing import NamedTuple

import torch

from paceline.backends.cuda.card import Card
from paceline.backends.cuda.matrices import DeviceMatrix
from paceline.checkpoint.formats import BLOCK

SPLIT_UNIT = 256  # inputs; a split holds whole runs of codes


class Tile(NamedTuple):
    """One program's share of a product, and how it is pipelined."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    weight_first: bool = True
    prefetch: int = 0  # bytes of each weight row to ask for while the kernel before still runs


class AttentionTile(NamedTuple):
    heads: int  # at most, of those that share their keys
    keys: int
    stages: int


def attention_tile(head_dim: int, card: Card) -> AttentionTile:
    if not card.has_matrix_units:
        return AttentionTile(1, 16, 3)
    return AttentionTile(4, 64, 3) if head_dim <= 128 else AttentionTile(2, 32, 3)


def split_count(matrix: DeviceMatrix) -> int:
    """Into how many equal parts the inputs are cut, whose sums are then added in order."""
    outputs, inputs = matrix.shape
    if not matrix.code_bits or outputs > 8192:
        return 1
    return next((count for count in (4, 2) if inputs % (count * SPLIT_UNIT) == 0), 1)


def choose_tile(matrix: DeviceMatrix, rows: int, card: Card) -> Tile:
    if matrix.operand_dtype == torch.float32 or not card.has_matrix_units:
        # With no matrix instruction every row of a tile costs, and a usual round has 8.
        return Tile(8, 64, 128 if matrix.code_bits else 32, 4, 2)
    rows = 1 << (rows - 1).bit_length()
    tile = _packed_tile(rows) if matrix.code_bits else _dense_tile(rows, matrix.shape[0])
    # A card with less shared memory than the H100 gets a shallower pipeline.
    weight_bytes = matrix.code_bits / 8 + 2 / BLOCK if matrix.code_bits else 2
    stage_bytes = tile.inputs * (2 * tile.rows + weight_bytes * tile.outputs)
    return tile._replace(stages=min(tile.stages, int(card.shared_memory // stage_bytes)))


def _dense_tile(rows: int, outputs: int) -> Tile:
    if rows > 256:
        return Tile(128, 256, 64, 8, 3, weight_first=False)
    if rows > 16:
        return Tile(min(rows, 128), 64, 128, 4, 4)
    if outputs > 8192:
        return Tile(16, 64, 128, 4, 3, prefetch=512)
    return Tile(16, 32, 256, 4, 5, weight_first=False, prefetch=2048)


def _packed_tile(rows: int) -> Tile:
    return Tile(128, 128, 128, 8, 3) if rows > 128 else Tile(rows, 64, 128, 4, 4)
