"""The processes that train together under `torchrun`. Alone, every exchange is a no-op."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, distributed, nn

from paceline.parallel.rank import Rank


class Ranks(Rank):
    """Only the leader reads and writes the run, so machines need share no disk."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls.of_torchrun(int(os.environ.get("WORLD_SIZE", "1"))) or cls()

    def numbered_device(self, device: str) -> str:
        unnumbered = device == "cuda" or (device == "auto" and torch.cuda.is_available())
        return self.own_device("cuda:0") if unnumbered and self.size > 1 else device

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
        try:
            yield
        finally:
            distributed.destroy_process_group()

    def leaders(self, value: Any) -> Any:
        """The leader's value."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def leaders_tensor(self, tensor: Tensor) -> Tensor:
        tensor = tensor.contiguous()
        if self.size > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def in_step(self, module: nn.Module) -> nn.Module:
        """Gives the module the leader's weights, and from then on the ranks' mean gradients."""
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module
