"""The `cuda` back end."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline.backends.base import Graph, Limits, Ops, Program
from paceline.backends.batch import PAGE_SIZE
from paceline.backends.cuda.card import Card
from paceline.backends.cuda.kernels.cache import move_slots
from paceline.backends.cuda.kernels.launch import Launcher
from paceline.backends.cuda.matrices import DeviceMatrix, load, packed_bytes
from paceline.backends.cuda.program import PassProgram, WholeRound
from paceline.backends.cuda.runners import Launching, Replaying, Stopwatch
from paceline.backends.cuda.self_check import check_once
from paceline.backends.rounds import LatticeDraft, RoundProgram
from paceline.checkpoint.matrix import MatrixSource

logger = logging.getLogger("paceline")

# Held back for the activations and logits that captured graphs keep: this share, or these bytes.
GRAPH_SHARE, GRAPH_BYTES = 1 / 16, 1 << 30


def usable_memory(free: int, total: int) -> int:
    return max(free - max(int(GRAPH_SHARE * total), GRAPH_BYTES), 0)


class CudaBackend:
    """Runs models on one NVIDIA GPU."""

    name = "cuda"
    step_rows = 1024  # enough to fill any card; the graphs' memory grows with it
    cache_dtype = torch.float16

    def __init__(self, device: torch.device, card: Card | None = None) -> None:
        """`card` takes another card's paths on this device, unchecked: that is how tests reach
        them, on a newer GPU or, with the CPU as the device, under Triton's interpreter.
        """
        self.device, self.clock = device, Stopwatch()
        self.card = card or Card.of(device)
        for limitation in self.card.limitations():
            logger.info("%s (%s): %s.", device, self.card.name, limitation)
        if card is None:
            check_once(self, self.card)

    def available_memory(self) -> int:
        with torch.cuda.device(self.device):
            torch.cuda.empty_cache()  # what packing the weights left behind
        return usable_memory(*torch.cuda.mem_get_info(self.device))

    def matrix_bytes(self, source: MatrixSource) -> int:
        return packed_bytes(source)

    def load_matrix(self, source: MatrixSource) -> DeviceMatrix:
        return load(source, self.card, self.device)

    def new_cache(self, pages: int, layers: int, heads: int, head_dim: int) -> Tensor:
        shape = (pages, layers, heads, 2, PAGE_SIZE, head_dim)
        cache = torch.empty(shape, dtype=self.cache_dtype, device=self.device)
        with torch.cuda.device_of(cache):  # now, and not in a round that is being timed
            no_moves = cache.new_empty((1, 2), dtype=torch.int64)
            move_slots(Launcher(self.card, compile_only=True), cache, no_moves)
        return cache

    def move_slots(self, cache: Tensor, sources: Sequence[int], targets: Sequence[int]) -> None:
        if not sources:
            return
        moves = torch.tensor(list(zip(sources, targets, strict=True)), pin_memory=cache.is_cuda)
        with torch.cuda.device_of(cache):
            move_slots(Launcher(self.card), cache, moves.to(self.device, non_blocking=True))

    def compile(self, graph: Graph, limits: Limits) -> Program:
        return PassProgram(graph, limits, self._runner())

    def compile_round(
        self, logits: Callable[[Ops], Tensor], draft: LatticeDraft | None, limits: Limits
    ) -> RoundProgram:
        return WholeRound(logits, draft, limits, self._runner())

    def _runner(self) -> Launching:
        if self.device.type == "cuda":
            return Replaying(self.card, self.device, self.clock)
        return Launching(self.card, self.device)
