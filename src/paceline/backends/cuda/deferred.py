"""Results that are computed only once their reader is known.

That lets a norm write straight in the type that a matmul wants, and a matmul apply SwiGLU. The
model holds a placeholder: a tensor with a shape and no memory, which it may slice like any other.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Writer = Callable[[Tensor], None]  # fills a tensor of any float type


@dataclass
class Recipe:
    """How to compute one result, and the types in which that has been done."""

    shape: tuple[int, int]
    write: Writer | None  # until it is known in float32: a writer keeps its inputs' memory
    write_gated: Writer | None  # fills in SwiGLU of the two halves instead
    results: dict[torch.dtype, Tensor] = field(default_factory=dict)


class Deferred:
    """The placeholders of one run of a graph."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # Slices share their storage, and a result's memory is freed with the last of them.
        self.recipes: WeakKeyDictionary[torch.UntypedStorage, Recipe] = WeakKeyDictionary()

    def promise(
        self, rows: int, width: int, write: Writer, write_gated: Writer | None = None
    ) -> Tensor:
        placeholder = torch.empty((rows, width), dtype=torch.float32, device="meta")
        self.recipes[placeholder.untyped_storage()] = Recipe((rows, width), write, write_gated)
        return placeholder

    def is_pending(self, x: Tensor) -> bool:
        return x.is_meta and self.recipes[x.untyped_storage()].write is not None

    def compute(self, x: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """What a placeholder stands for. A real tensor is returned as it is.

        Only one that `is_pending` can be had in another type than float32.
        """
        if not x.is_meta:
            return x
        recipe = self.recipes[x.untyped_storage()]
        if dtype not in recipe.results:
            recipe.results[dtype] = torch.empty(recipe.shape, dtype=dtype, device=self.device)
            self._writer(x)(recipe.results[dtype])
            if dtype == torch.float32:
                recipe.write = recipe.write_gated = None
        return recipe.results[dtype].as_strided(x.shape, x.stride(), x.storage_offset())

    def write(self, x: Tensor, out: Tensor) -> None:
        """Computes a whole placeholder into a tensor of the caller's."""
        assert x.shape == self.recipes[x.untyped_storage()].shape
        self._writer(x)(out)

    def gated_writer(self, gate: Tensor, up: Tensor) -> Writer | None:
        """If these are the two halves of one result that can gate itself, how it does."""
        if not gate.is_meta or gate.untyped_storage() is not up.untyped_storage():
            return None
        recipe, half = self.recipes[gate.untyped_storage()], gate.shape[1]
        starts = gate.storage_offset(), up.storage_offset()
        return recipe.write_gated if starts == (0, half) and recipe.shape[1] == 2 * half else None

    def _writer(self, x: Tensor) -> Writer:
        write = self.recipes[x.untyped_storage()].write
        assert write is not None
        return write
