"""What a back end supplies: the operations that models are written in, and a way to run them.

Activations are float32 tensors of shape [rows, width], one row for each row of the step's batch,
or, after `output_rows`, for each wanted result. A model may slice columns from one, and must do
everything else through `Ops`, since a back end may record the calls once and replay them.

In every back end but the reference, a row's result is the same bit for bit whatever other rows are
in the batch, and wherever its ancestors' keys are stored.

`causal_conv` and `delta_rule` are recurrences. Their state is float32, in an order that the back
end chooses; it is contiguous within a slot, and all zeros for a new sequence. A row starts from the
state that its parent leaves, or, as the first of its span, from slot `Batch.STATE`. Only the
certain rows (see `Batch`) change that slot. One arithmetic serves every row, token by token.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from paceline.backends.batch import Batch
from paceline.checkpoint.matrix import MatrixSource

Matrix: TypeAlias = Any  # an [out, in] weight, in the form that the back end's `load_matrix` gave
Fill: TypeAlias = Callable[[Tensor, Tensor], None]


class Norm(NamedTuple):
    weight: Tensor  # [width], float32
    eps: float


class DeltaRule(NamedTuple):
    key_heads: int
    decay_logs: Tensor  # [value heads], float32: a checkpoint's A_log
    decay_biases: Tensor  # [value heads], float32: its dt_bias


L2_EPS = 1e-6  # added to the squared length of a delta rule's queries and keys


class Limits(NamedTuple):
    """The largest batch that a program is given."""

    rows: int
    sequences: int
    tokens: int  # keys stored for one sequence


class Ops(Protocol):
    """The operations, bound to one batch. A table is a [vocabulary, width] tensor of any float."""

    def embed(self, table: Tensor, scale: float = 1.0) -> Tensor:
        """The table's row for each of the batch's tokens, times `scale`."""

    def rms_norm(self, x: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
        """Normalizes each run of as many columns as `norm` has weights, then adds `residual`."""

    def linear(
        self, x: Tensor, weight: Matrix, bias: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """x @ weight.T + bias + residual."""

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor: ...

    def sigmoid_gate(self, gate: Tensor, x: Tensor) -> Tensor:
        """sigmoid(gate) * x."""

    def unzip(self, x: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """Deals the columns to two results, `width` at a time."""

    def concat(self, parts: Sequence[Tensor]) -> Tensor:
        """Side by side."""

    def output_rows(self, x: Tensor) -> Tensor:
        """Only the rows whose results are wanted."""

    def rotary(self, inverse_frequencies: Tensor) -> Tensor:
        """[rows, 2 * frequencies]: the cosines, then the sines, of each row's angles.

        That many of a head's first dimensions are rotated, and any others stay as they are.
        """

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
        A tree's node stands at the position of its depth, wherever it is stored. No page is read
        that lies wholly behind the windows of all the span's rows.
        """

    def causal_conv(self, x: Tensor, kernel: Tensor, history: Tensor) -> Tensor:
        """silu(sum over j of kernel[c, j] * x[c] of the token taps - 1 - j before the row's).

        `kernel` is [width, taps], and the state `history` [slots, taps - 1, width].
        """

    def delta_rule(self, x: Tensor, gates: Tensor, rule: DeltaRule, memory: Tensor) -> Tensor:
        """The gated delta rule: [rows, value heads * value_dim].

        `x` holds the key heads' queries, their keys, and then the values; `gates` each value
        head's a, and then each one's b. The state `memory` is [slots, value heads, key_dim,
        value_dim]. Neighbouring value heads share a key head. With q and k each divided by
        sqrt(its squared length + L2_EPS), a token does this to a head's state S:

            S *= exp(-exp(decay_log) * softplus(a + decay_bias))
            S += outer(k, sigmoid(b) * (v - k @ S))
            out = q @ S / sqrt(key_dim)
        """

    def record(self, parts: Sequence[Tensor], table: Tensor) -> None:
        """table[i] = the parts of row i side by side, for each row that is not certain.

        `table` is contiguous float32, so `embed` reads it back. Only certain rows lie beyond it.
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

    def exchange(self, x: Tensor, width: int, fill: Fill) -> Tensor:
        """[rows, width] of `x`'s type, which `fill(x, result)` computes with the other ranks.

        It is called between kernels in every run, in the graph's order, on real tensors.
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
