"""What a back end supplies: the operations that models are written in, and a way to run them.

Activations are float32 tensors of shape [rows, width], one row for each row of the step's batch,
or, after `output_rows`, for each wanted result. A model may slice columns from one, and must do
everything else through `Ops`, since a back end may record the calls once and replay them.

In every back end but the reference, a row's result is the same bit for bit whatever other rows are
in the batch, and wherever its ancestors' keys are stored.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from paceline.backends.batch import Batch
from paceline.checkpoint.matrix import MatrixSource

Matrix: TypeAlias = Any  # an [out, in] weight, in the form that the back end's `load_matrix` gave


class Norm(NamedTuple):
    weight: Tensor  # [width], float32
    eps: float


class Limits(NamedTuple):
    """The largest batch that a program is given."""

    rows: int
    sequences: int
    tokens: int  # keys stored for one sequence


class Ops(Protocol):
    """The operations, bound to one batch. A table is a [vocabulary, width] tensor of any float."""

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        """The table's row for each of the batch's tokens, times `scale`."""

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """x @ weight.T + bias + residual."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows whose results are wanted."""

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        """[rows, head_dim]: the cosines, then the sines, of each row's angles."""

    def write_cache(
        self,
        keys: Tensor,
        values: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        sliding: bool = False,
    ) -> None:
        """Normalizes and rotates each head of `keys`; stores both at the rows' slots.

        A `sliding` layer, which attends with a window, has pages of its own: see `Place`.

        `cache` is one layer of what `Backend.new_cache` gave: `whole[:, layer]`.
        """

    def attend(
        self,
        queries: Tensor,
        norm: Norm | None,
        rotary: Tensor,
        cache: Tensor,
        window: int | None = None,
        causal: bool = False,
    ) -> Tensor:
        """Normalizes and rotates each head of `queries`, and attends to the keys that a row sees.

        `window` hides keys that many positions away or more, and `causal` those that come later.
        Both are for blocks and chunks, where a key's index is its position, not for trees.
        """

    def dynamic_conv(
        self, x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        """residual[i, c] + sum over j of (base[j, c] + dynamic[i, j, group of c]) * x[i - j, c].

        `base` is [lags, width] and `dynamic` [rows, lags * groups]. No lag leaves the row's span.
        """

    def top_k(self, x: Tensor, k: int, ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each row's k largest values, falling, and their int64 columns (or those columns' ids).

        Of equal values, the first column comes first. A row of NaN gives NaN and valid columns.
        """

    def dot_rows(self, x: Tensor, table: Tensor, ids: Tensor) -> Tensor:
        """out[i, j] = x[i] . table[ids[i, j]]."""

    def soft_cap(self, x: Tensor, multiplier: float, cap: float | None) -> Tensor:
        """cap * tanh(multiplier * x / cap), or multiplier * x with no cap."""

    def predecessors(self, candidates: Tensor) -> Tensor:
        """For a block's output rows: the row before's candidates; for the first, the anchor."""

    def edge_scores(
        self,
        unary: Tensor,
        gate: Tensor,
        predecessors: Tensor,
        predecessor_table: Tensor,
        candidates: Tensor,
        candidate_table: Tensor,
    ) -> Tensor:
        """[rows, P * K]: for predecessor p and candidate k of row i, `unary[i, k]` plus the sum of
        predecessor_table[predecessors[i, p]] * gate[i] * candidate_table[candidates[i, k]].
        """


Graph: TypeAlias = Callable[[Ops], Sequence[Tensor]]

# Runs a graph on a batch. The results stay valid until the program's next run.
Program: TypeAlias = Callable[[Batch], Sequence[Tensor]]


class Backend(Protocol):
    name: str
    device: torch.device
    step_rows: int  # how many rows a step should hold at most
    cache_dtype: torch.dtype

    def available_memory(self) -> int:
        """Bytes free on the device."""

    def matrix_bytes(self, source: MatrixSource) -> int:
        """What `load_matrix` will take."""

    def load_matrix(self, source: MatrixSource) -> Matrix: ...

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        """[pages, layers, heads, 2, PAGE_SIZE, head_dim]; the last two may be used in any order."""

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copies keys and values in every layer. No slot is a source after it was a target."""

    def compile(self, graph: Graph, limits: Limits) -> Program: ...
