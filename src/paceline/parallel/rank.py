"""Where one process stands among those that share a model."""

import os
from dataclasses import dataclass
from typing import Self

from paceline.errors import OptionError


@dataclass(frozen=True)
class Rank:
    number: int = 0
    size: int = 1
    local_number: int = 0  # among those on its machine
    local_size: int = 1

    @classmethod
    def of_torchrun(cls, tensor_parallel_size: int) -> Self | None:
        """None unless torchrun started this process to hold a part of the model."""
        if tensor_parallel_size < 2 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return None
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"
        rank = cls(*(int(os.environ[name]) for name in names))
        if rank.size == 1:  # which may start workers of its own
            return None
        if rank.size != tensor_parallel_size:
            raise OptionError(
                f"tensor_parallel_size is {tensor_parallel_size}, but torchrun started "
                f"{rank.size} processes. Make them the same."
            )
        return rank

    @property
    def leads(self) -> bool:
        return self.number == 0

    @property
    def spans_machines(self) -> bool:
        return self.local_size < self.size

    @property
    def others(self) -> list[int]:
        return [number for number in range(self.size) if number != self.number]

    def share_of(self, machines_total: int) -> int:
        return max(1, machines_total // self.local_size)

    def own_device(self, first: str) -> str:
        """A machine's ranks take one GPU each, counting from rank 0's device `first`."""
        kind, _, index = first.partition(":")
        return f"{kind}:{int(index) + self.local_number}" if index else kind


ALONE = Rank()
