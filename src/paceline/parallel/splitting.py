"""Narrows a model that is not yet loaded to one rank's part: a smaller config, and cut weights.

A sublayer's first matrices keep the rows of the rank's heads or units, and its last keeps those
columns, so the ranks exchange one partial sum for each sublayer.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch

from paceline.checkpoint.matrix import MatrixSource
from paceline.errors import OptionError
from paceline.models.config import LayerConfig
from paceline.models.decoder import Decoder
from paceline.models.dflash import DFlash
from paceline.models.weights import HEAD, Weights
from paceline.parallel.exchange import Exchange
from paceline.parallel.modules import SplitHead, SummedLinear
from paceline.parallel.rank import Rank
from paceline.parallel.shares import Heads, deal_heads, deal_width

AnyWeights: TypeAlias = Weights[Decoder] | Weights[DFlash]
Dealt = TypeVar("Dealt")

_ATTENTION, _MLP, _DELTA_NET = "self_attn.o_proj", "mlp.down_proj", "linear_attn.out_proj"


class _Part(NamedTuple):
    """A rank's run among `whole` rows or columns."""

    own: range
    whole: int

    def times(self, width: int) -> "_Part":
        return _Part(range(self.own.start * width, self.own.stop * width), self.whole * width)


class Share:
    """One rank's part of every layer. An OptionError says that not every rank can have one."""

    def __init__(self, weights: AnyWeights, rank: Rank) -> None:
        self._weights, self._rank = weights, rank
        self._whole: LayerConfig = weights.model.config
        self._settings: dict[str, Any] = {}  # where its config differs
        self._rows: dict[str, list[_Part]] = {}  # by module or parameter, the parts that it stacks
        self._columns: dict[str, range] = {}
        self._share_attention()
        self._share_mlp()
        self._share_delta_net()

    def apply(self, exchange: Exchange) -> None:
        model = self._weights.model
        model.config = config = model.config.model_copy(update=self._settings)
        layers = model.model.layers if isinstance(model, Decoder) else model.layers
        with torch.device("meta"):
            for index, layer in enumerate(layers):
                layers[index] = type(layer)(config, index)
            for path, module in list(model.named_modules()):
                if _within_layer(path) in self._columns:
                    model.set_submodule(path, SummedLinear(module, exchange))
        for name, parameter in model.named_parameters():
            self._cut(name, tuple(parameter.shape))

    def _cut(self, name: str, shape: tuple[int, ...]) -> None:
        matrices, owner = self._weights.matrices, _within_layer(name.rpartition(".")[0])
        parts = self._rows.get(owner) or self._rows.get(_within_layer(name))
        rows = _stacked(parts) if parts else None
        if name in matrices:
            matrices[name] = matrices[name].cut(rows, self._columns.get(owner))
            assert matrices[name].shape == shape, name
        elif rows:
            self._weights.kept_rows[name] = [row for run in rows for row in run]

    def _share_attention(self) -> None:
        config = self._whole
        counts = config.num_key_value_heads, config.num_attention_heads
        heads = self._heads(*counts, config.head_dim, _ATTENTION, "attention heads")
        keys = _Part(heads.keys, counts[0]).times(config.head_dim)
        queries = _Part(heads.users, counts[1]).times(config.head_dim)
        gated = getattr(config, "family", None) == "qwen3_5"  # a gate follows each head's query
        self._settings |= {
            "num_key_value_heads": len(heads.keys),
            "num_attention_heads": len(heads.users),
        }
        self._rows |= {
            "self_attn.qkv_proj": [queries.times(1 + gated), keys, keys],
            "self_attn.q_proj": [queries],
            "self_attn.kv_proj": [keys, keys],
            "self_attn.gate_proj": [queries],
        }
        self._columns[_ATTENTION] = queries.own

    def _share_mlp(self) -> None:
        width, block = self._whole.intermediate_size, self._block(_MLP)
        own = self._own(deal_width(width, self._rank.size, block), f"{width} MLP units", block)
        self._settings["intermediate_size"] = len(own)
        self._rows["mlp.gate_up_proj"] = [_Part(own, width)] * 2
        self._columns[_MLP] = own

    def _share_delta_net(self) -> None:
        if not (net := self._whole.delta_net):
            return
        counts = net.linear_num_key_heads, net.linear_num_value_heads
        heads = self._heads(*counts, net.linear_value_head_dim, _DELTA_NET, "delta net heads")
        keys = _Part(heads.keys, counts[0]).times(net.linear_key_head_dim)
        one_a_head = _Part(heads.users, counts[1])
        values = one_a_head.times(net.linear_value_head_dim)
        self._settings["delta_net"] = net.model_copy(
            update={
                "linear_num_key_heads": len(heads.keys),
                "linear_num_value_heads": len(heads.users),
            }
        )
        self._rows |= {
            "linear_attn.in_proj": [keys, keys, values, values],  # queries, keys, values, gates
            "linear_attn.conv1d": [keys, keys, values],
            "linear_attn.gates_proj": [one_a_head, one_a_head],
            "linear_attn.A_log": [one_a_head],
            "linear_attn.dt_bias": [one_a_head],
        }
        self._columns[_DELTA_NET] = values.own

    def _heads(self, keys: int, users: int, width: int, last_matrix: str, what: str) -> Heads:
        block = self._block(last_matrix)
        dealt = deal_heads(keys, users, width, self._rank.size, block)
        return self._own(dealt, f"{users} {what} of width {width}", block)

    def _block(self, module: str) -> int:
        """Where that module's columns may be split in every layer, whatever its format."""
        sources = self._weights.matrices.items()
        return math.lcm(*(s.block or 1 for name, s in sources if name.endswith(f"{module}.weight")))

    def _own(self, dealt: list[Dealt] | None, what: str, block: int) -> Dealt:
        if dealt is None:
            raise _too_many_ranks(self._weights.checkpoint.name, what, self._rank.size, block)
        return dealt[self._rank.number]


def split_target(weights: Weights[Decoder], exchange: Exchange) -> None:
    Share(weights, exchange.rank).apply(exchange)
    weights.matrices[HEAD], runs = split_head(weights.matrices[HEAD], exchange.rank)
    with torch.device("meta"):
        weights.model.lm_head = SplitHead(weights.model.config, runs, exchange)


def split_head(head: MatrixSource, rank: Rank) -> tuple[MatrixSource, list[range]]:
    """This rank's rows of it, and every rank's tokens."""
    if not (runs := deal_width(head.shape[0], rank.size)):
        raise _too_many_ranks(head.checkpoint.name, f"{head.shape[0]} tokens", rank.size)
    return head.cut([runs[rank.number]]), runs


def _within_layer(path: str) -> str:
    """Such as "mlp.down_proj"."""
    return ".".join(path.split(".")[-2:])


def _stacked(parts: list[_Part]) -> list[range]:
    starts = accumulate((part.whole for part in parts), initial=0)
    return [
        range(start + part.own.start, start + part.own.stop)
        for part, start in zip(parts, starts, strict=False)
    ]


def _too_many_ranks(name: str, what: str, ranks: int, block: int = 1) -> OptionError:
    blocks = f", in quantized blocks of {block}" if block > 1 else ""
    return OptionError(
        f"{name} has {what}{blocks}, which {ranks} ranks cannot share. Lower tensor_parallel_size."
    )
