"""Shares the memory between weights, caches and states, from the headers alone."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from paceline.backends.base import Backend
from paceline.backends.batch import PAGE_SIZE
from paceline.engine.windows import most_window_pages
from paceline.errors import MemoryLimitError, OptionError
from paceline.loading.options import Options
from paceline.models.cache import Cache, Room
from paceline.models.config import DecoderConfig, LayerConfig

WORKING_BYTES = 256 << 20  # activations, and packing
# Of the memory that the weights leave; the larger share if a reasoning model's reply needs it.
_CACHE_SHARE, _TIGHT_CACHE_SHARE, _AMPLE_CONTEXT = 0.6, 0.8, 32_768
# Of the cache, for what each sequence needs whatever its length: a window's pages, and states.
_SEQUENCE_SHARE = 0.4
SHORTEST_CONTEXT = 256
_SAVED_STATES = 2  # beyond one for each sequence
_SAVED_WINDOWS = 2
_ROLLBACK_ROWS, _FEWEST_ROLLBACK_ROWS = 8, 16  # for each sequence, and in all


class MemoryPlan(NamedTuple):
    room: Room
    idle_pages: int  # kept for the prefix cache
    sequences: int
    max_model_len: int
    window: int | None  # set if sliding layers get a pool of their own
    summary: str
    is_tight: bool  # whether the context or the number of requests had to shrink


class Capacity(NamedTuple):
    """What one rank can hold. Any smaller number fits too, so ranks take the least of each."""

    available: int  # bytes
    pages: int
    sequences: int


class WeightBytes(NamedTuple):
    target: int  # that are still to be loaded
    draft: int
    quantized: Callable[[], Mapping[str, int]]  # the target's, in each smaller format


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


def find_capacity(
    options: Options, caches: Caches, weights: WeightBytes, available: int
) -> Capacity:
    longest = caches.target.max_position_embeddings
    wanted = options.max_model_len or longest
    if wanted > longest:
        raise OptionError(
            f"max_model_len is {wanted}, but should be at most this model's context of {longest}."
        )
    spare = available - weights.target - weights.draft - WORKING_BYTES
    shortest = options.max_model_len or min(wanted, SHORTEST_CONTEXT)
    if spare < (options.kv_cache_memory_bytes or caches.least_size(shortest)):
        raise _does_not_fit(options, caches, weights, available, shortest)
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
        ample = min(caches.least_size(min(wanted, _AMPLE_CONTEXT)), int(spare * _TIGHT_CACHE_SHARE))
        budget = max(int(spare * _CACHE_SHARE), ample, caches.least_size(shortest))
        most_pages = caches.pages_for(wanted) * options.max_num_seqs

    sequences = _sequences(options, caches, budget, caches.pages_for(shortest), most_pages)
    pages = _largest(most_pages, lambda n: caches.size(caches.room(n, sequences)) <= budget)
    return Capacity(available, pages, sequences)


def plan_memory(
    options: Options, caches: Caches, weights: WeightBytes, capacity: Capacity
) -> MemoryPlan:
    available, pages, sequences = capacity
    wanted = options.max_model_len or caches.target.max_position_embeddings
    idle_pages = pages if options.kv_cache_memory_bytes else caches.pages_for(wanted)
    room, context = caches.room(pages, sequences), min(wanted, pages * PAGE_SIZE - caches.lookahead)
    if not room.states:  # short sequences take fewer of the windows' pages, so more may run
        sequences = _most_sequences(options, caches)
    keys = caches.size(room._replace(states=0, rows=0))
    parts = _parts(weights, cache=keys, states=caches.size(room) - keys)
    summary = (
        f"{parts}, of {_size(available)} available on {caches.backend.device}: room for a "
        f"context of {context} tokens, and {sequences} request{'s' * (sequences > 1)} at a time"
    )
    is_tight = context < wanted or sequences < _most_sequences(options, caches)
    return MemoryPlan(room, idle_pages, sequences, context, caches.window(pages), summary, is_tight)


def _most_sequences(options: Options, caches: Caches) -> int:
    return min(options.max_num_seqs, caches.backend.step_rows)


def _sequences(
    options: Options, caches: Caches, budget: int, least_pages: int, most_pages: int
) -> int:
    """How many get room for a whole window, and for their states."""

    def fits(sequences: int) -> bool:
        fixed = caches.size(caches.room(most_pages, sequences)._replace(pages=0))
        least = caches.size(caches.room(least_pages, sequences))
        return fixed <= _SEQUENCE_SHARE * budget and least <= budget

    return max(1, _largest(_most_sequences(options, caches), fits))


def _does_not_fit(
    options: Options, caches: Caches, weights: WeightBytes, available: int, context: int
) -> MemoryLimitError:
    cache = options.kv_cache_memory_bytes or caches.least_size(context)
    spare = available - weights.target - weights.draft - WORKING_BYTES
    remedies, quantized = [], weights.quantized()
    if (fitting := caches.longest_context(spare)) > 1:
        if options.kv_cache_memory_bytes:
            remedies.append(f"kv_cache_memory_bytes={spare} or less")
        else:
            remedies.append(f"max_model_len={fitting} or less")
    if weights.draft and spare + weights.draft >= cache:
        remedies.append("draft='lookup'")
    for name, size in quantized.items():
        if spare + weights.target - size >= cache:
            remedies.append(f"quantization={name!r}")
    advice = f"It would fit with {', or with '.join(remedies)}."
    if not remedies:
        smallest = min([weights.target, *quantized.values()])
        least = smallest + caches.least_size(SHORTEST_CONTEXT) + WORKING_BYTES
        settings = [f"quantization={name!r}" for name in list(quantized)[-1:]]
        settings += ["draft='lookup'"] * bool(weights.draft)
        settings.append(f"max_model_len={SHORTEST_CONTEXT}")
        advice = f"With {', '.join(settings)} it would take {_size(least)}."
        advice += " Free some memory, or choose a smaller model." * (least > available)
    return MemoryLimitError(
        f"{options.model} does not fit: it needs {_parts(weights, cache=cache)}, but "
        f"{_size(available)} is available on {caches.backend.device}. {advice}"
    )


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """The largest number up to `most` that fits, or 0."""
    return bisect_right(range(1, most + 1), False, key=lambda count: not fits(count))


def _parts(weights: WeightBytes, **others: int) -> str:
    sizes = {"weights": weights.target, "draft": weights.draft, **others, "work": WORKING_BYTES}
    return ", ".join(f"{_size(size)} for the {name}" for name, size in sizes.items() if size)


def _size(count: float) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e8 else f"{count / 1e6:.2f} MB"
