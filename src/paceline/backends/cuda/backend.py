"""The `cuda` back end."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.backends.base import Graph, Limits, Program
from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.kernels.cache import move_slots
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.matrices import DeviceMatrix, pack, packed_bytes
from paceline.backends.cuda.program import LaunchingProgram, ReplayingProgram
from paceline.backends.cuda.self_check import check_once
from paceline.checkpoint.matrix import MatrixSource

logger = logging.getLogger("paceline")

GRAPH_BYTES = 1 << 30  # held back for the activations that captured graphs keep


class CudaBackend:
    """Runs models on one NVIDIA GPU."""

    name = "cuda"
    step_rows = 2048
    cache_dtype = torch.float16

    def __init__(self, device: torch.device, card: Card | None = None) -> None:
        """`card` takes another card's paths on this device, unchecked: that is how tests reach
        them, on a newer GPU or, with the CPU as the device, under Triton's interpreter.
        """
        self.device = device
        self.card = card or Card.of(device)
        for limitation in self.card.limitations():
            logger.info("%s (%s): %s.", device, self.card.name, limitation)
        if card is None:
            check_once(self, self.card)

    def available_memory(self) -> int:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()  # what packing the weights left behind
        return max(torch.cuda.mem_get_info(self.device)[0] - GRAPH_BYTES, 0)

    def matrix_bytes(self, source: MatrixSource) -> int:
        return packed_bytes(source.shape, source.dtype, source.quantization)

    def load_matrix(self, source: MatrixSource) -> DeviceMatrix:
        weight = source.read().to(self.device)
        return pack(weight, source.quantization, self.card, source.preserve_range)

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        shape = (pages, layers, heads, 2, PAGE_SIZE, head_dim)
        return torch.empty(shape, dtype=self.cache_dtype, device=self.device)

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        if not sources:
            return
        moves = torch.tensor(list(zip(sources, targets, strict=True)), pin_memory=cache.is_cuda)
        with torch.cuda.device_of(cache):
            move_slots(Launcher(self.card), cache, moves.to(self.device, non_blocking=True))

    def compile(self, graph: Graph, limits: Limits) -> Program:
        program = ReplayingProgram if self.device.type == "cuda" else LaunchingProgram
        return program(graph, limits, self.card, self.device)
