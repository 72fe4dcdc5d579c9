"""Verification is the ordinary sampler, walking down the tree for as long as it was guessed."""

import numpy as np

from paceline.engine.sequence import Sequence
from paceline.engine.speculation import Proposal
from paceline.engine.target import Logits
from paceline.sampling.sampler import log_probabilities


def walk(
    sequence: Sequence, proposal: Proposal, logits: Logits, first: int, now: float
) -> list[int]:
    """Appends tokens to the sequence. Returns the rows of the tree that it reached, root first.

    The tree's row 0 is row `first` of `logits`.
    """

    def row_logits(row: int) -> np.ndarray:
        return logits.row(first + row)

    def best() -> int:
        return logits.best(first + path[-1])

    sampler, alternatives = sequence.sampler, sequence.sampler.params.logprobs
    path = [0]
    try:
        judged = proposal.judge(row_logits) if proposal.judge else None
        while not sequence.finished:
            row = path[-1]
            token = judged[len(path) - 1] if judged else sampler.shortcut(best)
            if token is None and sampler.is_stateless:
                token = logits.drawn(first + row)
            if token is None:
                token = sampler.choose(row_logits(row))
            if alternatives is not None:
                sequence.logprobs.append(log_probabilities(row_logits(row), token, alternatives))
            child = proposal.tree.children.get((row, token))
            if child is None or (judged and len(judged) == len(path)):
                sequence.append(token, now)
                break
            sequence.append(token, now, proposal.tree.nodes[child].source)
            path.append(child)
    except Exception as error:  # noqa: BLE001 (its reader raises it, and the others go on)
        sequence.error = error
    return path
