"""Reads the weights, makes the caches that a plan gives, and joins them into an engine."""

import time
from collections.abc import Callable
from functools import partial

from paceline.backends.base import Backend, Limits
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE
from paceline.backends.rounds import RoundBackend
from paceline.drafting.base import Drafter
from paceline.drafting.lookup import LookupDrafter
from paceline.engine.device.speculation import on_device
from paceline.engine.device.target import target_for
from paceline.engine.engine import Engine
from paceline.engine.pages import PagePool
from paceline.engine.planner.planner import Planner
from paceline.engine.speculation import FixedChain, Speculator
from paceline.engine.states import StatePool, copy_state
from paceline.engine.windows import WindowPool
from paceline.loading.drafts import OnMatrix
from paceline.loading.memory import MemoryPlan
from paceline.loading.parts import Parts
from paceline.models.cache import Cache, Room
from paceline.models.decoder import Decoder
from paceline.parallel.mirror import MirroredBackend


def assemble(parts: Parts, plan: MemoryPlan, backend: Backend, on_matrix: OnMatrix) -> Engine:
    """`backend` is that of the parts, or its mirror."""
    model, draft = parts.weights.model, parts.choice.draft
    if not parts.weights.loaded:
        parts.weights.load(backend, on_matrix, plan.embedding_on_device)
    drafter = reader = None
    if draft:
        draft_cache = Cache(backend, draft.config, plan.room)
        drafter, reader = draft.build(backend, draft_cache, plan.limits, on_matrix)
    cache = Cache(backend, model.config, plan.room)
    target = target_for(model, backend, cache, plan.limits, reader)
    pool = _pool(plan, model, cache, backend)
    # A GPU's clock stands still while graphs are captured.
    clock = parts.backend.clock if isinstance(parts.backend, RoundBackend) else time.perf_counter
    speculator = on_device(_speculator(parts, drafter, plan.room, clock), target)
    return Engine(target, pool, speculator, work_clock=clock)


def _pool(plan: MemoryPlan, model: Decoder, cache: Cache, backend: Backend) -> PagePool:
    room, windows, states = plan.room, None, None
    if plan.window:
        windows = WindowPool(room.window_pages, plan.idle_pages, plan.window, plan.keys_a_step)
    if cache.states is not None:  # a round replays into a sequence's state, and a saved one
        replay_limits = Limits(2 * room.rows, 2 * plan.limits.sequences, MAX_TREE_NODES + PAGE_SIZE)
        replay = partial(model.replay, cache=cache.layers)
        copy: Callable[..., None] = partial(copy_state, cache.states)
        copy = backend.mirrored(copy) if isinstance(backend, MirroredBackend) else copy
        states = StatePool(room.states, copy, backend.compile(replay, replay_limits))
    return PagePool(room.pages, plan.idle_pages, windows, states)


def _speculator(
    parts: Parts, drafter: Drafter | None, room: Room, clock: Callable[[], float]
) -> Speculator:
    config, width = parts.options.speculative_config, parts.chain_width
    lookup = LookupDrafter() if parts.choice.lookup else None
    if width is None:
        coupled = config.draft_sample_method == "coupled"
        rows, tree_rows = parts.backend.step_rows, room.rows or None
        return Planner(drafter, lookup, rows, coupled, clock=clock, tree_rows=tree_rows)
    if not width:
        return FixedChain()
    methods = config.draft_sample_method, config.rejection_sample_method
    return FixedChain(drafter or lookup, width, *methods)
