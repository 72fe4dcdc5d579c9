"""Fits the linear maps with which a new draft copies from its context. See `copying.py`."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.training.bases import inverse_root, whitened
from paceline.training.examples import Example

_FITTED_ROWS = 30_000
_STRONG_DIRECTIONS = 8  # of the embedding; they hold a token's frequency rather than its identity
_TOKEN_GAIN, _QUESTION_GAIN = 12.0, 3.0  # of what a row hands on, against an embedding


class Widths(NamedTuple):
    key: int
    values: int  # a question, a token's code, and a constant

    @property
    def features(self) -> int:
        """A hint, a key and the values: the last channels of the draft's context."""
        return 2 * self.key + self.values


class Circuit(NamedTuple):
    """A place's key tells of the text before it. A question is a guess at the next place's key."""

    features: Tensor  # [features, taps * hidden]: rows of `fc`
    question: Tensor  # [hidden, key]: from a row's residual
    hint: Tensor  # [hidden / 2, key]: adds to the anchor's question what its embedding cannot say
    handed: Tensor  # [hidden / 2, values]: into the next row's residual
    not_mask: Tensor  # [hidden]: a direction that tokens have, and the mask has not


class Sample(NamedTuple):
    """Places in texts. All taps are whitened."""

    tokens: Tensor  # [rows]
    taps_before: Tensor  # [rows, taps * hidden]
    taps: Tensor
    tap_after: Tensor  # [rows, hidden]: only the one that keys are made from
    key_tap: int  # which one that is


def sample_places(
    examples: Iterable[Example], whitening: Tensor, key_tap: int, random: torch.Generator
) -> Sample:
    examples = list(examples)
    taps = torch.cat([example.taps[1:] for example in examples])
    tokens = torch.tensor([token for example in examples for token in example.tokens[1:-1]])
    rarity = tokens.bincount()[tokens] ** -0.5  # rare tokens are the ones that must be copied
    odds = rarity[:-1] * rarity[1:]
    draws = odds / torch.empty_like(odds).exponential_(generator=random)
    rows = draws.topk(min(_FITTED_ROWS, len(draws))).indices
    before, own = (whitened(taps[at].float(), whitening) for at in (rows - 1, rows))
    after = taps.unflatten(1, (len(whitening), -1))[rows + 1, key_tap].float()
    return Sample(tokens[rows], before, own, after @ whitening[key_tap], key_tap)


def fit_circuit(
    sample: Sample,
    whitening: Tensor,
    embedding: Tensor,
    mask: Tensor,
    widths: Widths,
    random: torch.Generator,
) -> Circuit:
    hidden, half = len(mask), len(mask) // 2
    tokens = embedding[sample.tokens].float()
    # Neither the mask nor what all tokens share may ask for anything.
    silent = torch.stack([tokens.mean(dim=0), mask], dim=1)
    to_white = _without(inverse_root(_without(tokens.T, silent).T), silent)
    white = tokens @ to_white

    key = _previous_token_directions(sample.tap_after, white, widths.key)
    keys = sample.tap_after @ key
    first_guess = _regression(torch.cat([white, sample.taps_before], dim=1), keys)
    question = _without(to_white @ first_guess[:hidden], silent)

    # A random projection tells tokens apart far better than as many principal components do.
    strong = torch.linalg.eigh(tokens[:, :half].T.cov()).eigenvectors[:, -_STRONG_DIRECTIONS:]
    code = torch.randn(half, widths.values - widths.key - 1, generator=random).to(mask.device)
    code = _without(code, torch.cat([silent[:half], question[:half], strong], dim=1))
    code /= code.norm(dim=0)
    codes = tokens[:, :half] @ code
    wanted = torch.cat([keys, codes / codes.std(), torch.ones_like(codes[:, :1])], dim=1)

    key_of_taps = key.new_zeros(len(whitening), *key.shape)
    key_of_taps[sample.key_tap] = key
    features = [first_guess[hidden:], key_of_taps.flatten(0, 1), _regression(sample.taps, wanted)]
    handed = [
        _QUESTION_GAIN * torch.linalg.pinv(question[:half]).T,
        _TOKEN_GAIN * codes.std() * code,
        code.new_zeros(half, 1),
    ]
    unmasked = _without(tokens.T, mask[:, None]).T / tokens.std()
    not_mask = _regression(unmasked, wanted[:, -1:])[:, 0]
    return Circuit(
        features=whitened(torch.cat(features, dim=1).T.contiguous(), whitening),
        question=question / question.norm(dim=0).mean(),
        hint=torch.linalg.pinv(question[half:]).T,
        handed=torch.cat(handed, dim=1),
        not_mask=not_mask / not_mask.norm(),
    )


def _previous_token_directions(tap: Tensor, previous: Tensor, count: int) -> Tensor:
    """[hidden, count], by canonical correlation; each gives a variance of one."""
    guess = _regression(tap, previous, ridge=0.2)
    explained = (tap @ guess).T @ previous
    directions: Tensor = guess @ torch.linalg.eigh(explained).eigenvectors[:, -count:]
    return directions / (tap @ directions).std(dim=0)


def _regression(inputs: Tensor, outputs: Tensor, ridge: float = 0.05) -> Tensor:
    moments = inputs.T @ inputs / len(inputs)
    moments.diagonal().add_(ridge)
    weights: Tensor = torch.linalg.solve(moments, inputs.T @ outputs / len(inputs))
    return weights


def _without(columns: Tensor, directions: Tensor) -> Tensor:
    basis: Tensor = torch.linalg.qr(directions).Q
    return columns - basis @ (basis.T @ columns)
