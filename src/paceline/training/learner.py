"""The draft under training, and one step of it."""

from collections.abc import Sequence
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor

from paceline.checkpoint.source import Checkpoint
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.training.acceptance import acceptance_length
from paceline.training.bases import Bases, tap_whitening, token_features
from paceline.training.copying import wire_copying, wired_weights
from paceline.training.depths import shortened
from paceline.training.draft_weights import initialize, read_weights
from paceline.training.errors import TrainingError
from paceline.training.examples import Anchored, Example
from paceline.training.loss import Borrowed, DraftLoss
from paceline.training.optimizer import DraftOptimizer
from paceline.training.ranks import Ranks
from paceline.training.recipe import Recipe
from paceline.training.shape import has_copying_heads


class Learner:
    def __init__(
        self,
        config: DFlashConfig,
        weights: Checkpoint | None,
        borrowed: Borrowed,
        examples: Sequence[Example],
        recipe: Recipe,
        dtype: torch.dtype,
        ranks: Ranks,
        seed: int,
    ) -> None:
        self.borrowed, self.dtype, self.device = borrowed, dtype, borrowed.head.device
        bases = Bases(
            ranks.leaders_tensor(tap_whitening(examples, config.hidden_size)),
            ranks.leaders_tensor(token_features(borrowed.embedding)),
        )
        with self.device:
            self.draft = DFlash(config).to(self.device)
        initialize(self.draft, bases, *borrowed, seed)
        if weights:
            read_weights(self.draft, weights)
        else:
            wire_copying(self.draft, examples, bases.whitening, borrowed.embedding, seed)
        copies = has_copying_heads(config)
        self.loss = ranks.in_step(DraftLoss(self.draft, borrowed, recipe, copies))
        self.wired = list(wired_weights(self.draft)) if copies else []
        self.wired_rate_share = recipe.wired_rate_share
        self.optimizer = DraftOptimizer(self.draft, bases, recipe, dtype)
        # What is measured and saved. While the rate is high, it is well ahead of any one step.
        self.average = deepcopy(self.draft).requires_grad_(False)

    def step(
        self, drawn: Sequence[Anchored], label_counts: Tensor, seed: int, rate_share: float
    ) -> float:
        """Returns the loss."""
        config, random = self.draft.config, np.random.default_rng(seed)
        if all(config.causal):
            drawn = [shortened(each, config.block_size - 1, random) for each in drawn]
        with self._autocast():
            loss = self.loss(drawn, label_counts, torch.Generator().manual_seed(seed))
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self.draft.parameters(), 1.0).isfinite():
            raise TrainingError(
                "The draft's gradients are not finite, so training stopped, and nothing more was "
                "saved. Check any --init draft with `paceline check`, or try --precision f32."
            )
        before = [weight.clone() for weight in self.wired]
        self.optimizer.step(rate_share)
        for weight, old in zip(self.wired, before, strict=True):
            weight.lerp_(old, 1 - self.wired_rate_share)
        return float(loss.detach())

    @torch.no_grad()
    def update_average(self, over_steps: float) -> None:
        for mean, latest in zip(self.average.parameters(), self.draft.parameters(), strict=True):
            mean.lerp_(latest, 1 / max(1, over_steps))

    def acceptance_length(self, examples: Sequence[Example]) -> float:
        with self._autocast():
            return acceptance_length(self.average, self.borrowed, examples)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)
