"""Runs the draft on many blocks of the same answers at once, in a way that can be differentiated.

The engine keeps one block after each context. Here a context serves many blocks, each of which
sees the context before its own anchor, and itself.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline.backends.base import Norm
from paceline.backends.batch import PAGE_SIZE, Batch, Place, Span
from paceline.backends.reference import ReferenceOps
from paceline.models.dflash import DFlash
from paceline.training.examples import Anchored

# For each example, its rows' keys and values: [heads, rows, head_dim] each.
_Stored = list[tuple[Tensor, Tensor]]


class _KeepingOps(ReferenceOps):
    """Keeps keys and values in the graph. A layer's `cache` is only that layer's number."""

    def __init__(self, spans: Sequence[Span], sizes: list[int], device: torch.device) -> None:
        super().__init__(Batch(spans), device)
        self.sizes = sizes  # each example's rows
        self.layers: dict[int, _Stored] = {}

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        keys = self.rotated_heads(keys, norm, rotary)
        values = values.reshape(keys.shape)
        each = zip(self.by_example(keys), self.by_example(values), strict=True)
        self.layers[int(cache)] = list(each)

    def by_example(self, heads: Tensor) -> Sequence[Tensor]:
        return [part.transpose(0, 1) for part in heads.split(self.sizes)]


class BlockOps(_KeepingOps):
    def __init__(self, spans: Sequence[Span], sizes: list[int], context: _KeepingOps) -> None:
        super().__init__(spans, sizes, context.fields.device)
        self.context = context
        self.queries: dict[int, Sequence[Tensor]] = {}  # by layer and example, like the keys

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        results = []
        self.queries[int(cache)] = self.by_example(self.rotated_heads(queries, norm, rotary))
        for asking, fields, earlier, own in zip(
            self.queries[int(cache)],
            self.fields.split(self.sizes, dim=1),
            self.context.layers[int(cache)],
            self.layers[int(cache)],
            strict=True,
        ):
            keys, values = (torch.cat(pair, dim=1)[None] for pair in zip(earlier, own, strict=True))
            seen = _visibility(fields, earlier[0].shape[1], window, causal)
            heads = functional.scaled_dot_product_attention(
                asking[None], keys, values, seen, enable_gqa=True
            )
            results.append(heads[0].transpose(0, 1).flatten(1))
        return torch.cat(results)

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Without the reference's sort of the whole vocabulary, so ties fall in any order."""
        values, columns = x.topk(k)
        return values, columns if ids is None else ids.gather(1, columns)


def _visibility(fields: Tensor, context: int, window: int | None, causal: bool) -> Tensor:
    """[rows, context + rows], for the blocks of one example."""
    positions = fields[Batch.POSITION]
    anchors = positions - fields[Batch.OFFSET]
    earlier = torch.arange(context, device=fields.device)
    seen = torch.cat([earlier < anchors[:, None], anchors == anchors[:, None]], dim=1)
    distances = positions[:, None] - torch.cat([earlier, positions])
    if causal:
        seen &= distances >= 0
    if window is not None:
        seen &= distances.abs() < window
    return seen


class BlockOutput(NamedTuple):
    ops: BlockOps
    hidden: Tensor  # [masked rows, hidden]: what the head reads


def run_blocks(draft: DFlash, embedding: Tensor, drawn: Sequence[Anchored]) -> BlockOutput:
    config = draft.config
    masks = [config.mask_token_id] * (config.block_size - 1)
    contexts, blocks, taps, sizes = [], [], [], []
    for anchored in drawn:
        example, anchors, _ = anchored
        depths = anchored.row_odds(config.block_size).count_nonzero(dim=1).tolist()
        sizes.append(len(anchors) + sum(depths))
        place = Place(range((anchors[-1] + config.block_size) // PAGE_SIZE + 1))  # never looked up
        contexts.append(Span.chunk(place, 0, example.tokens[: anchors[-1]], output=False))
        for at, depth in zip(anchors, depths, strict=True):
            blocks.append(Span.block(place, at, [example.tokens[at], *masks[:depth]]))
        taps.append(example.taps[: anchors[-1]])
    layer_numbers = torch.arange(config.num_hidden_layers).unbind()
    context = _KeepingOps(contexts, [len(part) for part in taps], embedding.device)
    draft.write_context(context, [torch.cat(taps).float()], layer_numbers)
    ops = BlockOps(blocks, sizes, context)
    return BlockOutput(ops, draft(ops, embedding, layer_numbers))
