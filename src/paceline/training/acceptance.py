"""The acceptance length that the engine would reach on greedy answers, as a whole-block chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.models.dflash import DFlash, Lattice
from paceline.models.head import CandidateHead
from paceline.training.blocks import run_blocks
from paceline.training.examples import Anchored, Example
from paceline.training.loss import Borrowed


@torch.no_grad()
def acceptance_length(draft: DFlash, borrowed: Borrowed, examples: Sequence[Example]) -> float:
    head = borrowed.head.float()
    tokens = rounds = 0
    for example in examples:
        anchored = Anchored(example, list(example.anchors))
        lattice = score_blocks(draft, Borrowed(borrowed.embedding, head), anchored)
        chains = _greedy_chains(lattice, draft.config.block_size - 1).tolist()
        anchor = example.answer_start
        while anchor in example.anchors:
            chain = chains[anchor - example.answer_start]
            anchor += 1
            for guess in chain:
                if anchor not in example.anchors or guess != example.tokens[anchor]:
                    break
                anchor += 1
            rounds += 1
        tokens += len(example.anchors)
    return tokens / rounds


def score_blocks(draft: DFlash, borrowed: Borrowed, anchored: Anchored) -> Lattice:
    """What the engine's drafter would get from the draft at each anchor."""
    ops, hidden = run_blocks(draft, borrowed.embedding, [anchored])
    return draft.lattice(ops, hidden, CandidateHead(borrowed.head.float()))


def _greedy_chains(lattice: Lattice, depth: int) -> Tensor:
    """[blocks, depth]: each token is the best after the one chosen before it."""
    width = lattice.candidates.shape[1]
    candidates = lattice.candidates.view(-1, depth, width)
    best_after = lattice.scores.view(-1, depth, width, width).argmax(dim=3)
    choices = [torch.zeros_like(best_after[:, 0, :1])]
    for row in range(depth):
        choices.append(best_after[:, row].gather(1, choices[-1]))
    return candidates.gather(2, torch.stack(choices[1:], dim=1))[:, :, 0]
