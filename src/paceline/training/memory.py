"""Says that training lacks memory, which the engine's own plan cannot know."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from paceline.errors import MemoryLimitError
from paceline.models.dflash import DFlash
from paceline.models.dflash_config import DFlashConfig
from paceline.training.recipe import Recipe

logger = logging.getLogger("paceline")

_COPIES = 4  # of a weight: itself, its gradient, its momentum and its average
# For each row and layer of a step, in hidden sizes. It is fitted to a run for SmolLM2-135M, and so
# also stands for the engine's cache and the allocator's waste.
_ACTIVATIONS = 48
_REMEDY = "Give it more memory. A lower --max-num-seqs or --max-model-len saves a little."


def warn_if_short(config: DFlashConfig, recipe: Recipe, available: int) -> None:
    """For a CPU, whose system ends a process that takes too much without a word."""
    with torch.device("meta"):
        weights = sum(each.numel() for each in DFlash(config).parameters())
    rows = recipe.anchors * config.block_size * config.num_hidden_layers
    values = _COPIES * weights + (config.vocab_size + _ACTIVATIONS * rows) * config.hidden_size
    needed = torch.float32.itemsize * values / (1 - recipe.buffer_memory_share)
    if needed > available:
        logger.warning(
            "Training may need about %.1f GB beside the model, and %.1f GB is available, so the "
            "system may kill it. %s",
            needed / 1e9,
            available / 1e9,
            _REMEDY,
        )


@contextmanager
def explaining_full_gpu() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryLimitError(
            f"Training ran out of the GPU's memory. {_REMEDY} The run resumes from its last save."
        ) from error
