"""The loss: cross-entropy against the target's likeliest tokens, with and without the selector."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from paceline.models.dflash import DFlash
from paceline.training.blocks import run_blocks
from paceline.training.copying import copying_loss
from paceline.training.examples import Anchored
from paceline.training.recipe import Recipe

_FREQUENCY_POWER = 0.75  # flattens the counts, so that rare tokens are sampled now and then


class Borrowed(NamedTuple):
    """The target's tables, which the draft uses and does not train: [vocabulary, hidden] each."""

    embedding: Tensor
    head: Tensor


class _Labels(NamedTuple):
    """For each masked row."""

    predecessors: Tensor  # [rows]: the token that the answer has just before
    tokens: Tensor  # [rows, K]
    logits: Tensor  # [rows, K]
    in_answer: Tensor  # [rows]; a block may reach past the answer's end
    odds: Tensor  # [blocks, masks], as `Anchored.kept`: the rows above are its nonzeros


class DraftLoss(nn.Module):
    def __init__(self, draft: DFlash, borrowed: Borrowed, recipe: Recipe, copies: bool) -> None:
        super().__init__()
        self.draft, self.borrowed, self.recipe, self.copies = draft, borrowed, recipe, copies

    def forward(
        self, drawn: Sequence[Anchored], label_counts: Tensor, random: torch.Generator
    ) -> Tensor:
        config, selector = self.draft.config, self.draft.candidate_selector
        assert selector is not None
        labels = _labels(drawn, config.block_size)
        shortlist, log_weights = self._shortlist(labels.tokens, label_counts, random)
        columns = torch.searchsorted(shortlist, labels.tokens)
        wanted = (labels.logits / self.recipe.label_temperature).softmax(dim=1)

        ops, hidden = run_blocks(self.draft, self.borrowed.embedding, drawn)
        logits = ops.linear(hidden, self.borrowed.head[shortlist].float()).float()
        logits = ops.soft_cap(logits, config.output_multiplier, config.final_logit_softcapping)
        unary = logits + log_weights
        selected = selector(ops, hidden, unary, labels.predecessors[:, None], shortlist[None])
        alone, together = (x.log_softmax(dim=1).gather(1, columns) for x in (unary, selected))

        weights = self._reach(together.detach(), wanted, labels.odds) * labels.in_answer
        losses = -(wanted * (alone + together)).sum(dim=1) / 2
        loss: Tensor = (weights * losses).sum() / weights.sum()
        if self.copies:
            loss = loss + self.recipe.copying_weight * copying_loss(ops, drawn, config)
        return loss

    def _shortlist(
        self, labels: Tensor, counts: Tensor, random: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The labels and a sample of other tokens, rising; and the log of how many each stands for.

        The whole head would cost more than the draft. Weighted so, the softmax's sum is unbiased.
        """
        odds = (counts + 1) ** _FREQUENCY_POWER
        labels = labels.cpu()
        odds[labels] = 1e-9
        odds = (odds * (self.recipe.sampled_tokens / odds.sum())).clamp(max=1)
        odds[labels] = 1
        [shortlist] = (torch.rand(len(odds), generator=random) < odds).nonzero(as_tuple=True)
        device = self.borrowed.head.device
        return shortlist.to(device), -odds[shortlist].log().to(device)

    def _reach(self, log_probabilities: Tensor, wanted: Tensor, odds: Tensor) -> Tensor:
        """A guess counts only if those before it were right, so rows weigh by the odds of that."""
        right = torch.minimum(log_probabilities.exp(), wanted).sum(dim=1)
        floor, kept = self.recipe.unreached_weight, odds > 0
        passing = torch.ones_like(odds).masked_scatter(kept, floor + (1 - floor) * right)
        return (passing.cumprod(dim=1) / passing)[kept] / odds[kept]


def _labels(drawn: Sequence[Anchored], block_size: int) -> _Labels:
    parts = []
    for anchored in drawn:
        example, anchors, _ = anchored
        tokens = torch.tensor(example.tokens, device=example.taps.device)
        offsets = torch.arange(1, block_size, device=tokens.device)
        odds = anchored.row_odds(block_size).to(tokens.device)
        positions = (tokens.new_tensor(anchors)[:, None] + offsets)[odds > 0]
        inside = positions.clamp(max=len(tokens) - 1)
        rows = inside - example.answer_start
        top = example.top_tokens[rows], example.top_logits[rows]
        parts.append((tokens[inside - 1], *top, positions == inside, odds))
    return _Labels(*(torch.cat(column) for column in zip(*parts, strict=True)))
