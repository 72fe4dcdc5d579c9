"""Cuts blocks short where their later rows would seldom be reached, and are not worth computing.

Only for a causal draft: in any other, a row could tell from its block's length how easy it is.
"""

import numpy as np
import torch
from torch import Tensor

from paceline.training.examples import Anchored, Example

# The odds of going on past a token are the sum of these, as far as they apply.
_ALWAYS, _IF_CERTAIN, _IF_REPEATED = 0.3, 0.35, 0.3


def shortened(anchored: Anchored, depth: int, random: np.random.Generator) -> Anchored:
    """Whether a row is kept depends only on the tokens before its own."""
    example, anchors, _ = anchored
    going_on = torch.cat([_going_on(example)[:-1], torch.zeros(depth)])
    passed = torch.tensor(anchors)[:, None] + torch.arange(1, depth) - example.answer_start
    odds = torch.cat([torch.ones(len(anchors), 1), going_on[passed].cumprod(dim=1)], dim=1)
    kept = torch.from_numpy(random.random((len(anchors), 1))) < odds
    return Anchored(example, anchors, odds * kept)


def _going_on(example: Example) -> Tensor:
    """For each token of the answer: higher, the likelier a draft is to guess it."""
    first_seen: dict[tuple[int, int], int] = {}
    pairs = enumerate(zip([-1, *example.tokens], example.tokens, strict=False))
    repeats = [first_seen.setdefault(pair, index) < index for index, pair in pairs]
    answer = torch.tensor(example.tokens[example.answer_start :])
    chosen = example.top_tokens.cpu() == answer[:, None]
    certainty = (example.top_logits.cpu().softmax(dim=1) * chosen).sum(dim=1)
    repeated = torch.tensor(repeats[example.answer_start :])
    return _ALWAYS + _IF_CERTAIN * certainty + _IF_REPEATED * repeated
