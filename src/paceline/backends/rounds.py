"""What a back end may supply besides: a whole round on the device, with one copy back.

The host fixes the shape of each tree. The device runs the draft, gives each node the guess of its
rank, runs the target, and chooses the token that would follow each output row.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from torch import Tensor

from paceline.backends.base import Backend, Graph, Limits, Ops
from paceline.backends.batch import Batch

# In place of a token. Of a choice: the row's logits are not finite, or its filters reach further
# than the device looks. That depends on the row alone. Of a guess: its scores are not finite.
UNDECIDED = -1


class Rule(NamedTuple):
    """How the token after one row is chosen, as `Sampler` would. The default is greedy."""

    temperature: float = 0.0
    min_p: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    keys: Sequence[int] = (0, 0)  # of that position's `Noise`


class LatticeDraft(NamedTuple):
    """A draft that scores a whole block in one pass."""

    graph: Graph  # gives a `Lattice`
    head_tokens: Tensor | None  # the token of each candidate, where that is not itself


class Guessing(NamedTuple):
    """The draft's part in a round. The lists cover the batch's first rows, all of them outputs."""

    blocks: Batch
    lattice_rows: Sequence[int]  # where its tree's block starts in the lattice; -1 for a root
    ranks: Sequence[int]  # which of the guesses after its parent it takes; 0 is the best
    coupled: bool  # whether guesses are ranked under their parent's rule, noise included


class Outcome(NamedTuple):
    """For each output row."""

    logits: Tensor  # on the device, until the next round
    chosen: list[int]  # the token after it
    guessed: list[int]  # its own token, where the device has guessed that


# Takes a rule for each output row.
RoundProgram: TypeAlias = Callable[[Batch, Sequence[Rule], Guessing | None], Outcome]


@runtime_checkable
class RoundBackend(Backend, Protocol):
    def clock(self) -> float:
        """Seconds. It stands still while kernels are compiled and graphs are captured."""

    def compile_round(
        self, logits: Callable[[Ops], Tensor], draft: LatticeDraft | None, limits: Limits
    ) -> RoundProgram: ...
