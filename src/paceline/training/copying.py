"""Teaches a draft to copy from its context, which a short run would never find out by itself.

The first layer fetches for the anchor what the target knew at the place before it. In each later
layer, two heads do one job. A row asks for the place that follows text like its own, and hands the
token that stands there to the next row, with the question that that row is to ask in the next
layer. So each layer copies one token more.

`wire_copying` sets first weights that do this already, `wired_weights` names them so that they can
learn more slowly, and `copying_loss` keeps the heads at their job while all around them changes.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from paceline.backends.batch import Batch
from paceline.models.dflash import DFlash, DraftAttention, DraftLayer
from paceline.models.dflash_config import DFlashConfig
from paceline.training.blocks import BlockOps
from paceline.training.circuit import Circuit, Widths, fit_circuit, sample_places
from paceline.training.examples import Anchored, Example

HEADS = 2  # key heads. They look at the same place, and bring twice the values that one could
KEY_DEPTH = 0.55  # of the target: about where its own heads note each place's previous token

_SHARPNESS = 2.0  # the gain of the norms on queries and keys
# What a row without a question asks instead, or the norm would make a question of its noise.
_IDLE = 0.1
_NEARBY = (1.7, 1.4, 1, 1, 1, 1, 1, 1, 1)  # on the fastest pairs, they single out one distance


@torch.no_grad()
def wire_copying(
    draft: DFlash, examples: Iterable[Example], whitening: Tensor, embedding: Tensor, seed: int
) -> None:
    config, random = draft.config, torch.Generator().manual_seed(seed)
    depths = torch.tensor(config.target_layer_ids) / (config.num_target_layers or 1)
    sample = sample_places(examples, whitening, int((depths - KEY_DEPTH).abs().argmin()), random)
    mask, widths = embedding[config.mask_token_id].float(), _widths(config)
    circuit = fit_circuit(sample, whitening, embedding, mask, widths, random)
    draft.fc.weight[-widths.features :] = circuit.features

    first, *later = layers = _layers(draft)
    _wire_fetching(_Heads(first.self_attn, config), circuit, mask, draft.rotary.inverse_frequencies)
    for layer in later:
        _wire_matching(_Heads(layer.self_attn, config), circuit, mask)
    # By the constant value. A tied head would otherwise guess the mask itself.
    _Heads(layers[-1].self_attn, config).outputs[:, -1, -1] = -mask
    for layer in layers:
        assert layer.attention_conv is not None
        assert layer.mlp_conv is not None
        half = config.hidden_size // 2
        # [side, lag, channel]. Half of the attention's output goes to the next row instead.
        layer.attention_conv.base_kernel[1, :2, :half] = mask.new_tensor([[0.0], [1.0]])
        layer.mlp_conv.base_kernel[0, 1, :half] = 1  # the first mask sees its anchor


def wired_weights(draft: DFlash) -> Iterator[Tensor]:
    """Views of the fitted weights that find a place. Those that write its token learn freely."""
    widths = _widths(draft.config)
    yield draft.fc.weight.detach()[-widths.features :]
    for layer in _layers(draft):
        heads = _Heads(layer.self_attn, draft.config)
        yield from (heads.queries, heads.keys, heads.values, heads.outputs[:, 0, : widths.key])


def copying_loss(ops: BlockOps, drawn: Sequence[Anchored], config: DFlashConfig) -> Tensor:
    """How far the copying heads are from the places where the block's text went on before."""
    losses = []
    for index, fields in enumerate(ops.fields.split(ops.sizes, dim=1)):
        example, anchors, _ = drawn[index]
        tokens = fields.new_tensor(example.tokens + [-1] * config.block_size)
        positions, offsets = fields[Batch.POSITION], fields[Batch.OFFSET]
        places = torch.arange(anchors[-1], device=fields.device)
        seen = places < (positions - offsets)[:, None]
        sources = seen.clone()
        for back in range(config.block_size + 1):  # from the row's next token to its anchor
            same = tokens[places - back] == tokens[positions + 1 - back, None]
            sources &= same | (back > offsets + 1)[:, None]
        for layer, queries in ops.queries.items():
            rows = sources.any(dim=1) & (offsets < layer)  # later rows do not know their token yet
            keys, _ = ops.context.layers[layer][index]
            logits = queries[index][_query_heads(config)][:, rows] @ keys[:HEADS].mT
            logits = logits.float() * config.head_dim**-0.5
            total, right = (
                logits.masked_fill(~kept[rows], -torch.inf).logsumexp(dim=2)
                for kept in (seen, sources)
            )
            losses.append((total - right).flatten())
    joined = torch.cat(losses)
    return joined.sum() / max(1, len(joined))


def _query_heads(config: DFlashConfig) -> slice:
    """The first of each copying key head's group."""
    group = config.num_attention_heads // config.num_key_value_heads
    return slice(0, HEADS * group, group)


def _widths(config: DFlashConfig) -> Widths:
    return Widths(key=2 * (3 * config.head_dim // 16), values=HEADS * config.head_dim)


def _layers(draft: DFlash) -> list[DraftLayer]:
    return [layer for layer in draft.layers if isinstance(layer, DraftLayer)]


class _Heads:
    """Views of one layer's copying heads."""

    def __init__(self, attention: DraftAttention, config: DFlashConfig) -> None:
        heads, by_head = _query_heads(config), (-1, config.head_dim)
        self.norms = [norm.weight for norm in (attention.q_norm, attention.k_norm) if norm]
        # [heads, head_dim, hidden] each, but the outputs are [hidden, heads, head_dim].
        self.queries = attention.q_proj.weight.detach().unflatten(0, by_head)[heads]
        self.keys, self.values = attention.kv_proj.weight.detach().unflatten(0, (2, *by_head))[
            :, :HEADS
        ]
        self.outputs = attention.o_proj.weight.detach().unflatten(1, by_head)[:, heads]

    def clear(self, sharpened: Tensor) -> None:
        for weight in (self.queries, self.keys, self.outputs):
            weight.zero_()
        for norm in self.norms:
            norm[sharpened] = _SHARPNESS


def _wire_fetching(heads: _Heads, circuit: Circuit, mask: Tensor, frequencies: Tensor) -> None:
    """The anchor looks one place back, by the rotation of a constant key."""
    pairs, (half, width) = len(frequencies), circuit.hint.shape
    weights = mask.new_tensor(_NEARBY[: pairs // 2])
    fast = torch.arange(len(weights), device=mask.device)
    heads.clear(torch.cat([fast, fast + pairs]))
    heads.keys[:, fast, -1] = weights
    heads.queries[:, fast] = (weights * frequencies[fast].cos()).outer(circuit.not_mask)
    heads.queries[:, fast + pairs] = -(weights * frequencies[fast].sin()).outer(circuit.not_mask)
    heads.queries[:, -1] = 0.3 * _IDLE * mask / mask.norm()
    heads.keys[:, -2] = 3 * _IDLE * mask / mask.norm()  # so the block's own keys match nothing
    channels = torch.eye(len(mask), device=mask.device)[-len(circuit.features) :]
    heads.values[0, :width] = channels[:width]
    heads.outputs[-half:, 0, :width] = circuit.hint


def _wire_matching(heads: _Heads, circuit: Circuit, mask: Tensor) -> None:
    head_dim, width = heads.keys.shape[1], circuit.question.shape[1]
    # The pairs that rotate most slowly: across the whole window, they stand still.
    still = torch.arange(head_dim).view(2, -1)[:, -width // 2 :].flatten()
    heads.clear(still)
    channels = torch.eye(len(mask), device=mask.device)[width - len(circuit.features) :]
    heads.queries[:, still] = circuit.question.T
    heads.queries[:, 0] = _IDLE * mask / mask.norm()
    heads.keys[:, still] = channels[:width]
    heads.values[:] = channels[width:].unflatten(0, (HEADS, head_dim))
    heads.outputs[: len(circuit.handed)] = circuit.handed.unflatten(1, (HEADS, head_dim))
