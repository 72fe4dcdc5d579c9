"""Shares the memory between weights, caches and states, from the headers alone."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline import machine
from paceline.backends.base import Backend, Limits
from paceline.backends.batch import PAGE_SIZE
from paceline.engine.planner.planner import Planner
from paceline.engine.windows import most_window_pages
from paceline.errors import MemoryLimitError
from paceline.loading.parts import Parts
from paceline.models.cache import Cache, Room
from paceline.models.config import DecoderConfig, LayerConfig

WORKING_BYTES = 256 << 20  # activations, and packing
# Of the memory that the weights leave; the larger share if a reasoning model's reply needs it.
_CACHE_SHARE, _TIGHT_CACHE_SHARE, _AMPLE_CONTEXT = 0.6, 0.8, 32_768
# Of the cache, for what each sequence needs whatever its length: a window's pages, and states.
_SEQUENCE_SHARE = 0.4
SHORTEST_CONTEXT, _USEFUL_CONTEXT = 256, 4096
_SAVED_STATES = 2  # beyond one for each sequence
_SAVED_WINDOWS = 2
_ROLLBACK_ROWS, _FEWEST_ROLLBACK_ROWS = 8, 16  # for each sequence, and in all


class Capacity(NamedTuple):
    """What one rank can hold. Any smaller value fits too, so ranks take the least of each."""

    available: int  # bytes
    pages: int
    sequences: int
    embedding_on_device: bool


class MemoryPlan(NamedTuple):
    room: Room
    idle_pages: int  # kept for the prefix cache
    limits: Limits
    max_model_len: int
    window: int | None  # set if sliding layers get a pool of their own
    keys_a_step: int  # the most that one sequence writes
    embedding_on_device: bool
    summary: str
    is_tight: bool  # whether the context, the number of requests or the embedding had to give way


@dataclass(frozen=True)
class Caches:
    """The caches of a target and its draft, at any size."""

    backend: Backend
    target: DecoderConfig
    draft: LayerConfig | None
    lookahead: int  # keys that a round may write beyond a sequence's tokens
    reserved_rows: int  # of a step, for each decoding sequence

    @property
    def configs(self) -> Sequence[LayerConfig]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def rows(self) -> int:
        """The most keys that a step writes for one sequence."""
        return max(self.backend.step_rows, self.lookahead + 1)

    def pages_for(self, tokens: int) -> int:
        return -(-(tokens + self.lookahead) // PAGE_SIZE)

    def window(self, pages: int) -> int | None:
        """The longest window, unless a cache of that many pages gains nothing by it."""
        window = max((w for config in self.configs for w in config.windows if w), default=None)
        return window if window and most_window_pages(window, self.rows) < pages else None

    def room(self, pages: int, sequences: int) -> Room:
        window_pages = pages
        if window := self.window(pages):
            saved = _SAVED_WINDOWS * most_window_pages(window, rows=0)
            window_pages = min(pages, sequences * most_window_pages(window, self.rows) + saved)
        if not self.target.is_recurrent:
            return Room(pages, window_pages)
        rows = max(sequences * max(_ROLLBACK_ROWS, self.reserved_rows), _FEWEST_ROLLBACK_ROWS)
        states = 2 * sequences + _SAVED_STATES
        return Room(pages, window_pages, states, min(rows, self.backend.step_rows))

    def size(self, room: Room) -> int:
        return sum(Cache.size(self.backend, config, room) for config in self.configs)

    def least_size(self, tokens: int) -> int:
        return self.size(self.room(self.pages_for(tokens), sequences=1))

    def longest_context(self, budget: int) -> int:
        most = self.target.max_position_embeddings
        return _largest(most, lambda tokens: self.least_size(tokens) <= budget)


class Needs:
    """What an engine of these parts asks of its device, in bytes."""

    def __init__(self, parts: Parts) -> None:
        self.options = options = parts.options
        backend, weights, draft = parts.backend, parts.weights, parts.choice.draft
        config, width = weights.model.config, parts.chain_width
        lookahead = Planner.lookahead if width is None else width
        reserved_rows = Planner.reserved_rows if width is None else 1 + width
        self.caches = Caches(
            backend, config, draft.config if draft else None, lookahead, reserved_rows
        )
        self.target = 0 if weights.loaded else weights.device_bytes(backend)
        self.draft = draft.device_bytes() if draft else 0
        self.movable = _movable_bytes(parts)
        self.least_weights_and_work = self.target - self.movable + self.draft + WORKING_BYTES
        self.wanted = options.max_model_len or config.max_position_embeddings  # tokens
        self.shortest = options.max_model_len or min(self.wanted, SHORTEST_CONTEXT)
        self.least_cache = options.kv_cache_memory_bytes or self.caches.least_size(self.shortest)
        self.most_sequences = min(options.max_num_seqs, backend.step_rows // reserved_rows)

    @property
    def least(self) -> int:
        return self.least_weights_and_work + self.least_cache

    @property
    def useful(self) -> int:
        """The same with a context of some use, unless the options set the cache."""
        if self.options.kv_cache_memory_bytes or self.options.max_model_len:
            return self.least
        cache = self.caches.least_size(min(self.wanted, _USEFUL_CONTEXT))
        return self.least_weights_and_work + cache

    def listing(self, embedding_on_device: bool, **others: int) -> str:
        moved = 0 if embedding_on_device else self.movable
        sizes = {"weights": self.target - moved, "draft": self.draft, **others}
        texts = {name: f"{size_text(size)} for the {name}" for name, size in sizes.items() if size}
        if moved:
            texts["weights"] += f" (with {size_text(moved)} more in the host's memory)"
        return ", ".join([*texts.values(), f"{size_text(WORKING_BYTES)} for the work"])


def _movable_bytes(parts: Parts) -> int:
    """A step reads a few rows of the embedding, and a GPU's kernels can take them from the host."""
    if parts.backend.name != "cuda" or parts.weights.loaded:
        return 0
    size = parts.weights.table_bytes(parts.backend)
    # PyTorch rounds pinned memory up to a power of two.
    return size if 2 * size <= machine.available_memory() else 0


def find_capacity(needs: Needs, available: int) -> Capacity:
    """`available` is at least `needs.least`."""
    options, caches, shortest = needs.options, needs.caches, needs.shortest
    spare = available - needs.least_weights_and_work
    ample = caches.least_size(min(needs.wanted, _AMPLE_CONTEXT))
    preferred = options.kv_cache_memory_bytes or max(ample, needs.least_cache)
    if embedding_on_device := preferred <= (spare - needs.movable) * _TIGHT_CACHE_SHARE:
        spare -= needs.movable
    if budget := options.kv_cache_memory_bytes:
        shortest = options.max_model_len or PAGE_SIZE
        if budget < caches.least_size(shortest):
            raise MemoryLimitError(
                f"kv_cache_memory_bytes is {budget}, but a context of {shortest} tokens needs "
                f"{caches.least_size(shortest)}. "
                f"Raise it{', or lower max_model_len' if options.max_model_len else ''}."
            )
        most_pages = budget // PAGE_SIZE
    else:
        tight = min(ample, int(spare * _TIGHT_CACHE_SHARE))
        budget = max(int(spare * _CACHE_SHARE), tight, needs.least_cache)
        most_pages = caches.pages_for(needs.wanted) * options.max_num_seqs

    def has_room(sequences: int) -> bool:
        """For a whole window each, and for their states."""
        fixed = caches.size(caches.room(most_pages, sequences)._replace(pages=0))
        least = caches.size(caches.room(caches.pages_for(shortest), sequences))
        return fixed <= _SEQUENCE_SHARE * budget and least <= budget

    sequences = max(1, _largest(needs.most_sequences, has_room))
    pages = _largest(most_pages, lambda n: caches.size(caches.room(n, sequences)) <= budget)
    return Capacity(available, pages, sequences, embedding_on_device or not needs.movable)


def plan_memory(needs: Needs, capacity: Capacity) -> MemoryPlan:
    caches, (available, pages, sequences, embedding_on_device) = needs.caches, capacity
    room = caches.room(pages, sequences)
    context = min(needs.wanted, pages * PAGE_SIZE - caches.lookahead)
    if not room.states:  # short sequences take fewer of the windows' pages, so more may run
        sequences = needs.most_sequences
    keys = caches.size(room._replace(states=0, rows=0))
    listing = needs.listing(embedding_on_device, cache=keys, states=caches.size(room) - keys)
    # A CPU's pages take no memory until they are used, so fewer are kept there unasked.
    is_spent = needs.options.kv_cache_memory_bytes or caches.backend.device.type != "cpu"
    is_tight = context < needs.wanted or sequences < needs.most_sequences
    return MemoryPlan(
        room=room,
        idle_pages=pages if is_spent else max(caches.pages_for(needs.wanted), pages // 4),
        limits=Limits(caches.backend.step_rows, sequences, context + caches.lookahead + PAGE_SIZE),
        max_model_len=context,
        window=caches.window(pages),
        keys_a_step=caches.rows,
        embedding_on_device=embedding_on_device,
        summary=(
            f"{listing}, of {size_text(available)} available on {caches.backend.device}: room for "
            f"a context of {context} tokens, and {sequences} request{'s' * (sequences > 1)} at a "
            "time"
        ),
        is_tight=is_tight or not embedding_on_device,
    )


def size_text(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `most` that fits, or 0."""
    return bisect_right(range(1, most + 1), False, key=lambda count: not fits(count))
