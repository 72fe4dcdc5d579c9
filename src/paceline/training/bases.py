"""The coordinates in which two kinds of weight learn. They shape updates, and are never saved."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.training.examples import Example

_WHITENING_ROWS = 8192
_DAMPING = 0.1  # of the median variance: directions far below it are mostly noise
_TOKEN_FEATURES = 256
_TOKEN_SAMPLE = 32768


class Bases(NamedTuple):
    # [taps, hidden, hidden], symmetric. A few channels of a residual stream dwarf all the others,
    # and would be all that `fc` learned from.
    whitening: Tensor
    # [vocabulary, features]. Through these, what a codebook learns of a token reaches its kin.
    token_features: Tensor


def tap_whitening(examples: Iterable[Example], hidden_size: int) -> Tensor:
    # Answers only: the first token of a text has activations unlike any other's.
    rows = torch.cat([example.taps[example.answer_start :] for example in examples])
    taps = rows[:_WHITENING_ROWS].unflatten(1, (-1, hidden_size))
    return torch.stack([inverse_root(tap) for tap in taps.unbind(1)])


def inverse_root(rows: Tensor) -> Tensor:
    """The symmetric matrix that gives these rows a second moment of about the identity."""
    rows = rows.double()
    variances, directions = torch.linalg.eigh(rows.T @ rows / len(rows))
    # The second term serves when there are fewer rows than channels.
    floor = _DAMPING * variances.median() + 1e-3 * variances.mean()
    root: Tensor = (directions * (variances.clamp(min=0) + floor).rsqrt()) @ directions.T
    return root.float()


def token_features(embedding: Tensor) -> Tensor:
    """The embedding's leading principal components, each with a variance of one."""
    sample = embedding[:: max(1, len(embedding) // _TOKEN_SAMPLE)].float()
    variances, directions = torch.linalg.eigh(sample.T.cov())
    variances, directions = variances[-_TOKEN_FEATURES:], directions[:, -_TOKEN_FEATURES:]
    projection: Tensor = directions * variances.clamp(min=1e-6 * variances[-1]).rsqrt()
    mean = sample.mean(dim=0)
    return torch.cat([(rows - mean) @ projection for rows in embedding.split(_TOKEN_SAMPLE)])


def whitened(matrix: Tensor, whitening: Tensor) -> Tensor:
    """[out, taps * hidden], with each tap's columns multiplied by its whitening."""
    by_tap: Tensor = matrix.unflatten(1, (len(whitening), -1)).transpose(0, 1)
    return (by_tap @ whitening).transpose(0, 1).flatten(1)
