"""Muon for the matrices, and Adam for the rest."""

import torch
from torch import Tensor

from paceline.models.dflash import DFlash
from paceline.models.layers import Linear, Table
from paceline.training.bases import Bases, whitened
from paceline.training.recipe import Recipe

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.98)
# An odd polynomial that, applied a few times, takes all but the least singular values near to one.
_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.775, 2.0315), 3


class DraftOptimizer:
    """PyTorch's own Muon always computes in BF16, which is slow on a CPU without that type."""

    def __init__(self, draft: DFlash, bases: Bases, recipe: Recipe, dtype: torch.dtype) -> None:
        self.draft, self.bases, self.recipe, self.dtype = draft, bases, recipe, dtype
        self.rates = {
            module.weight: recipe.kernel_rate if "kernel" in name else recipe.matrix_rate
            for name, module in draft.named_modules()
            if isinstance(module, Linear)
        }
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in self.rates}
        # For each codebook, this step's change as a linear function of the tokens' features.
        self.shared_changes = {
            table: table.new_zeros(bases.token_features.shape[1], table.shape[1])
            for table in draft.parameters()
            if isinstance(table, Table)
        }
        others = [
            parameter
            for parameter in draft.parameters()
            if parameter not in self.momenta and parameter not in self.shared_changes
        ]
        groups = [
            {"params": others, "peak": recipe.vector_rate},
            {"params": list(self.shared_changes), "peak": recipe.codebook_rate},
            {"params": list(self.shared_changes.values()), "peak": recipe.shared_codebook_rate},
        ]
        self.adam = torch.optim.Adam(groups, betas=_ADAM_BETAS, fused=True)

    @torch.no_grad()
    def step(self, rate_share: float) -> None:
        """Applies the gradients, at that share of the recipe's rates, and clears them."""
        for matrix, momentum in self.momenta.items():
            self._move_matrix(matrix, momentum, rate_share * self.rates[matrix])
        features = self.bases.token_features
        for table, change in self.shared_changes.items():
            assert table.grad is not None
            change.zero_().grad = features.T @ table.grad
        for group in self.adam.param_groups:
            group["lr"] = rate_share * group["peak"]
        self.adam.step()
        for table, change in self.shared_changes.items():
            table.addmm_(features, change)
        self.draft.zero_grad()

    def _move_matrix(self, matrix: Tensor, momentum: Tensor, rate: float) -> None:
        assert matrix.grad is not None
        direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 1 - _MOMENTUM), _MOMENTUM)
        if matrix is self.draft.fc.weight:  # the step that it would take if the taps were white
            whitening = self.bases.whitening
            direction = whitened(self._orthogonal(whitened(direction, whitening)), whitening)
        else:
            direction = self._orthogonal(direction)
        outputs, inputs = matrix.shape
        matrix.mul_(1 - rate * self.recipe.weight_decay)
        matrix.sub_(direction, alpha=rate * max(1, outputs / inputs) ** 0.5)

    def _orthogonal(self, matrix: Tensor) -> Tensor:
        if matrix.shape[0] > matrix.shape[1]:
            return self._orthogonal(matrix.T).T
        linear, cubic, quintic = _NEWTON_SCHULZ
        x: Tensor = (matrix / matrix.norm().clamp(min=1e-12)).to(self.dtype)
        for step in range(_NEWTON_SCHULZ_STEPS):
            gram = x @ x.T
            if not step:  # a closer bound on the largest singular value saves an iteration
                bound = gram.norm().clamp(min=1e-12)
                x, gram = x / bound.sqrt(), gram / bound
            x = x.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
        return x.float()
