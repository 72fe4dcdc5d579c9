"""A trainable draft's weights: their first values, and their way to and from a checkpoint."""

import torch
from torch import Tensor

from paceline.checkpoint.source import Checkpoint
from paceline.models.dflash import DFlash
from paceline.models.weights import checkpoint_layout
from paceline.training.bases import Bases, whitened

_OUTPUT_GAIN = 0.3  # of the embedding's size: small, so as not to drown what is copied
_LOGIT_SPREAD = 1.1  # for a random output; far more along the head's few strong directions


@torch.no_grad()
def initialize(draft: DFlash, bases: Bases, embedding: Tensor, head: Tensor, seed: int) -> None:
    """Convolutions start as the identity and the selector as nothing, so they can be added to a
    first-generation draft without changing its guesses.
    """
    random = torch.Generator(embedding.device).manual_seed(seed)
    embedding_size, head_size = (_typical_size(table) for table in (embedding, head))
    for name, parameter in draft.named_parameters():
        owner = name.removesuffix(".weight").rpartition(".")[2]
        spread = parameter.shape[-1] ** -0.5
        if owner in ("bias", "kernel_projection", "hidden_projection"):
            parameter.zero_()
        elif owner == "base_kernel":  # [side, lag, channel]
            parameter.zero_()[:, 0] = 1
        elif owner == "norm":
            parameter.fill_(_LOGIT_SPREAD * spread / head_size)
        elif owner.endswith("norm"):
            parameter.fill_(1)
        elif owner.endswith("codebook"):
            features = bases.token_features
            mixing = features.new_empty(features.shape[1], parameter.shape[1])
            parameter.copy_(
                features @ mixing.normal_(0, 0.5 / len(mixing) ** 0.5, generator=random)
            )
        else:
            gain = _OUTPUT_GAIN * embedding_size if owner in ("o_proj", "down_proj") else 1
            parameter.normal_(0, gain * spread, generator=random)
    draft.fc.weight.copy_(whitened(draft.fc.weight, bases.whitening))


@torch.no_grad()
def read_weights(draft: DFlash, checkpoint: Checkpoint) -> None:
    """From a checkpoint that was checked. A first-generation one fills only what it has."""
    for name, view in _by_checkpoint_name(draft).items():
        if name in checkpoint.tensors:
            view.copy_(checkpoint.tensor(name))


def exported_weights(draft: DFlash) -> dict[str, Tensor]:
    views = _by_checkpoint_name(draft)
    return {name: view.to("cpu", torch.bfloat16) for name, view in views.items()}


def _by_checkpoint_name(draft: DFlash) -> dict[str, Tensor]:
    views: dict[str, Tensor] = {}
    for name, parts in checkpoint_layout(draft).items():
        heights = [shape[0] for shape in parts.values()]
        views.update(zip(parts, draft.get_parameter(name).detach().split(heights), strict=True))
    return views


def _typical_size(table: Tensor) -> float:
    return float(table[:: max(1, len(table) // 1024)].float().std(dim=0).mean())
