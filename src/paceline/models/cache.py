"""What a model remembers of its sequences, in one tensor for each kind of layer."""

from typing import NamedTuple

from torch import Tensor

from paceline.backends.base import Backend
from paceline.backends.batch import PAGE_SIZE
from paceline.models.config import LayerConfig


class Room(NamedTuple):
    """How much a cache holds."""

    pages: int
    window_pages: int  # of sliding layers
    states: int = 0  # of recurrent layers
    rows: int = 0  # of a step, whose inputs to recurrent layers are kept for rollback


class Cache:
    def __init__(self, backend: Backend, config: LayerConfig, room: Room) -> None:
        self.room = room
        self.paged: dict[bool, Tensor] = {}  # by whether the layers slide
        layers: dict[int, Tensor] = {}
        for sliding, indexes in _paged_layers(config).items():
            pages = room.window_pages if sliding else room.pages
            shape = len(indexes), config.num_key_value_heads, config.head_dim
            self.paged[sliding] = backend.new_cache(pages, *shape)
            layers.update(zip(indexes, self.paged[sliding].unbind(1), strict=True))
        self.layers = [layers[index] for index in range(config.num_hidden_layers)]

    @staticmethod
    def size(backend: Backend, config: LayerConfig, room: Room) -> int:
        """In bytes."""
        values = PAGE_SIZE * config.num_key_value_heads * 2 * config.head_dim
        pages = sum(
            len(indexes) * (room.window_pages if sliding else room.pages)
            for sliding, indexes in _paged_layers(config).items()
        )
        return pages * values * backend.cache_dtype.itemsize


def _paged_layers(config: LayerConfig) -> dict[bool, list[int]]:
    kinds: dict[bool, list[int]] = {}
    for index, window in enumerate(config.windows):
        kinds.setdefault(window is not None, []).append(index)
    return kinds
