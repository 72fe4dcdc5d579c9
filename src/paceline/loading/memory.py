"""Shares the memory between weights and cache, from the headers alone."""

from collections.abc import Sequence
from typing import NamedTuple

from paceline.backends.base import Backend
from paceline.backends.batch import PAGE_SIZE
from paceline.errors import MemoryLimitError, OptionError
from paceline.loading.options import Options
from paceline.models.config import LayerConfig

WORKING_BYTES = 256 << 20  # activations, and packing
_CACHE_SHARE = 0.6  # of the memory that the weights leave, unless one context needs more
_SHORTEST_CONTEXT = 256


class MemoryPlan(NamedTuple):
    pages: int
    idle_pages: int  # kept for the prefix cache
    max_model_len: int


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"


def plan_memory(
    options: Options,
    backend: Backend,
    configs: Sequence[LayerConfig],
    weight_bytes: int,
    lookahead: int,
) -> MemoryPlan:
    """`configs` are the target's, then the draft's."""
    longest = configs[0].max_position_embeddings
    wanted = options.max_model_len or longest
    if wanted > longest:
        raise OptionError(
            f"max_model_len is {wanted}, but should be at most this model's context of {longest}."
        )
    values = sum(c.num_hidden_layers * c.num_key_value_heads * 2 * c.head_dim for c in configs)
    page_bytes = PAGE_SIZE * values * backend.cache_dtype.itemsize

    def pages_for(tokens: int) -> int:
        return -(-(tokens + lookahead) // PAGE_SIZE)

    least = pages_for(options.max_model_len or min(wanted, _SHORTEST_CONTEXT))
    available = backend.available_memory()
    spare = available - weight_bytes - WORKING_BYTES
    needed = options.kv_cache_memory_bytes or least * page_bytes
    if spare < needed:
        smaller = {None: "quantization='q8_0' or 'q4_0', ", "q8_0": "quantization='q4_0', "}
        no_draft = "draft='lookup', " if len(configs) > 1 else ""
        raise MemoryLimitError(
            f"{options.model} does not fit: its weights take {_size(weight_bytes)}, its cache "
            f"{_size(needed)} and its work {_size(WORKING_BYTES)}, but {_size(available)} is "
            f"available on {backend.device}. Try {smaller.get(options.quantization, '')}a smaller "
            f"model, {no_draft}or a smaller max_model_len or kv_cache_memory_bytes."
        )
    if options.kv_cache_memory_bytes:
        pages = idle_pages = options.kv_cache_memory_bytes // page_bytes
        least = pages_for(options.max_model_len or PAGE_SIZE)
        if pages < least:
            raise MemoryLimitError(
                f"kv_cache_memory_bytes is {options.kv_cache_memory_bytes}, but a context of "
                f"{options.max_model_len or PAGE_SIZE} tokens needs {least * page_bytes}. "
                f"Raise it{', or lower max_model_len' if options.max_model_len else ''}."
            )
    else:
        idle_pages = pages_for(wanted)
        share = max(least, int(spare * _CACHE_SHARE) // page_bytes)
        pages = min(share, idle_pages * options.max_num_seqs)
    return MemoryPlan(pages, idle_pages, min(wanted, pages * PAGE_SIZE - lookahead))
