"""What a model remembers of its sequences, in one tensor for each kind of layer."""

import math
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from paceline.backends.base import Backend
from paceline.backends.batch import PAGE_SIZE
from paceline.models.config import LayerConfig


class Room(NamedTuple):
    """How much a cache holds."""

    pages: int
    window_pages: int  # of sliding layers
    states: int = 0  # of recurrent layers
    rows: int = 0  # the first of a step, where trees lie: their inputs are recorded for rollback


class Recurrent(NamedTuple):
    """The cache of one recurrent layer."""

    history: Tensor  # [states, taps - 1, channels]
    memory: Tensor  # [states, value heads, key_dim, value_dim]
    record: Tensor  # [rows, channels + 2 * value heads]


LayerCache: TypeAlias = Any  # a Tensor of pages, or a Recurrent


class Cache:
    def __init__(self, backend: Backend, config: LayerConfig, room: Room) -> None:
        self.room = room
        self.paged: dict[bool, Tensor] = {}  # by whether the layers slide
        layers: dict[int, LayerCache] = {}
        for sliding, indexes in _paged_layers(config).items():
            pages = room.window_pages if sliding else room.pages
            shape = len(indexes), config.num_key_value_heads, config.head_dim
            self.paged[sliding] = backend.new_cache(pages, *shape)
            layers.update(zip(indexes, self.paged[sliding].unbind(1), strict=True))
        self.states: Tensor | None = None  # [room.states, layers, floats]; zero a slot to start
        if config.is_recurrent:
            history, memory, width = _recurrent_shapes(config)
            sizes, count = [math.prod(history), math.prod(memory)], len(config.recurrent_layers)
            self.states = torch.empty(room.states, count, sum(sizes), device=backend.device)
            records = torch.empty(count, room.rows, width, device=backend.device)
            for at, index in enumerate(config.recurrent_layers):
                first, second = self.states[:, at].split_with_sizes(sizes, dim=1)
                parts = first.unflatten(1, history), second.unflatten(1, memory)
                layers[index] = Recurrent(*parts, records[at])
        self.layers = [layers[index] for index in range(config.num_hidden_layers)]

    @staticmethod
    def size(backend: Backend, config: LayerConfig, room: Room) -> int:
        """In bytes."""
        values = PAGE_SIZE * config.num_key_value_heads * 2 * config.head_dim
        pages = sum(
            len(indexes) * (room.window_pages if sliding else room.pages)
            for sliding, indexes in _paged_layers(config).items()
        )
        size = pages * values * backend.cache_dtype.itemsize
        if config.is_recurrent:
            history, memory, width = _recurrent_shapes(config)
            floats = room.states * (math.prod(history) + math.prod(memory)) + room.rows * width
            size += len(config.recurrent_layers) * floats * torch.float32.itemsize
        return size


def _paged_layers(config: LayerConfig) -> dict[bool, list[int]]:
    kinds: dict[bool, list[int]] = {}
    for index, window in enumerate(config.windows):
        if index not in config.recurrent_layers:
            kinds.setdefault(window is not None, []).append(index)
    return kinds


def _recurrent_shapes(config: LayerConfig) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """Of one layer: a slot's history and its memory, and the width of the record."""
    net = config.delta_net
    assert net is not None
    heads = net.linear_num_value_heads
    history = net.linear_conv_kernel_dim - 1, net.channels
    memory = heads, net.linear_key_head_dim, net.linear_value_head_dim
    return history, memory, net.channels + 2 * heads
