"""The modules whose results span the ranks. All others just have a smaller config."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from paceline.backends.base import Ops
from paceline.models.config import DecoderConfig
from paceline.models.decoder import Head
from paceline.models.head import CandidateHead
from paceline.models.layers import Linear
from paceline.parallel.exchange import Exchange


class SummedLinear(Linear):
    """Holds some columns of a matrix. Rank 0 alone adds the bias and the residual."""

    def __init__(self, like: Linear, exchange: Exchange) -> None:
        outputs, inputs = like.weight.shape
        super().__init__(inputs, outputs, like.bias is not None)
        self.exchange = exchange

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        addends = (self.bias, residual) if self.exchange.rank.leads else ()
        return self.exchange.sum(ops, ops.linear(x, self.weight, *addends))


class SplitHead(Head):
    """Holds the rows of some tokens, and gives the logits of all."""

    def __init__(self, config: DecoderConfig, runs: Sequence[range], exchange: Exchange) -> None:
        own = runs[exchange.rank.number]
        super().__init__(config.model_copy(update={"vocab_size": len(own)}))
        self.runs, self.exchange = runs, exchange

    def forward(self, ops: Ops, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.exchange.concat(ops, super().forward(ops, x), list(map(len, self.runs)))


@dataclass(frozen=True)
class SplitCandidateHead(CandidateHead):
    """Each rank offers its best tokens. Of equal ones the lowest wins, as with one rank."""

    runs: Sequence[range] = field(kw_only=True)
    exchange: Exchange = field(kw_only=True)

    def best(self, ops: Ops, hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
        logits, columns = super().best(ops, hidden, k)
        widths = [min(k, len(run)) for run in self.runs]
        first_token = self.runs[self.exchange.rank.number].start
        logits = self.exchange.concat(ops, logits, widths)
        tokens = self.exchange.concat(ops, columns, widths, add=first_token)
        return ops.top_k(logits, min(k, sum(widths)), tokens)
