"""Loads a model and its draft, and joins them into an engine."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import get_args

from rich.console import Console
from rich.progress import Progress

from paceline import machine
from paceline.backends.base import Backend, Limits
from paceline.backends.batch import MAX_TREE_NODES, PAGE_SIZE
from paceline.backends.rounds import RoundBackend
from paceline.backends.selection import create_backend
from paceline.checkpoint.formats import Quantization
from paceline.checkpoint.source import Checkpoint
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
from paceline.errors import OptionError
from paceline.loading.draft_choice import DraftChoice, choose_draft
from paceline.loading.drafts import DEFAULT_WIDTH, Draft, Setting
from paceline.loading.memory import (
    SHORTEST_CONTEXT,
    WORKING_BYTES,
    Caches,
    Capacity,
    MemoryPlan,
    WeightBytes,
    find_capacity,
    plan_memory,
)
from paceline.loading.options import Options
from paceline.models.cache import Cache, Room
from paceline.models.config import DecoderConfig
from paceline.models.decoder_weights import decoder_weights
from paceline.outputs import Description
from paceline.parallel.exchange import Exchange
from paceline.parallel.mirror import MirroredBackend
from paceline.parallel.rank import ALONE, Rank
from paceline.parallel.splitting import split_target
from paceline.text.tokenizer import Tokenizer

logger = logging.getLogger("paceline")


class Loader:
    """Construction checks everything and reads no weights. Engines then share what it loads."""

    def __init__(self, options: Options, rank: Rank = ALONE, draft_name: str | None = None) -> None:
        """`draft_name` is rank 0's choice, for another rank."""
        self.options, self.rank, draft_name = options, rank, draft_name or options.named_draft
        self.threads = rank.share_of(options.threads or machine.available_cores())
        self.checkpoint = Checkpoint.open(options.model, check_config=DecoderConfig.parse)
        self.weights = decoder_weights(self.checkpoint)
        self.weights.set_format(options.quantization)
        self.config = self.weights.model.config
        self.tokenizer = Tokenizer(self.checkpoint)
        self.backend = create_backend(options.backend, options.device, self.threads)
        self.weight_bytes = self.weights.device_bytes(self.backend)
        self.loaded = False
        self.exchange: Exchange | None = None

        setting = Setting(self.weights, self.tokenizer, self.backend, options.speculative_config)
        spare = rank.size * (self._available_memory() - 2 * WORKING_BYTES) - self.weight_bytes
        caches = self._caches(DraftChoice(None, lookup=True))
        spare -= caches.least_size(options.max_model_len or SHORTEST_CONTEXT)
        self.choice = choose_draft(draft_name, setting, spare)

    @property
    def healthy(self) -> bool:
        """False once a rank has stopped."""
        return True

    def split(self, exchange: Exchange) -> None:
        """Keeps this rank's part. All is chosen by then from the whole, and so alike everywhere."""
        self.exchange = exchange
        split_target(self.weights, exchange)
        self.config = self.weights.model.config
        self.weight_bytes = self.weights.device_bytes(self.backend)
        if self.choice.draft:
            self.choice.draft.split(exchange)

    def describe(self, choice: DraftChoice) -> Description:
        return Description(
            model=self.checkpoint.name,
            weight_format=self.weights.format_name,
            backend=self.backend.name,
            device=str(self.backend.device),
            threads=self.threads,
            draft=choice.describe(),
        )

    def engine(self, choice: DraftChoice) -> tuple[Engine, int]:
        """An engine with a cache of its own, and the longest context that it holds."""
        return self.build(choice, self.capacity(choice), self.backend)

    def capacity(self, choice: DraftChoice) -> Capacity:
        caches, weights = self._caches(choice), self._weight_bytes(choice.draft)
        return find_capacity(self.options, caches, weights, self._available_memory())

    def build(
        self,
        choice: DraftChoice,
        capacity: Capacity,
        backend: Backend,
        check: Callable[[], object] = lambda: None,
    ) -> tuple[Engine, int]:
        """`backend` is the loader's, or its mirror. `check` may raise between two matrices."""
        draft, model, caches = choice.draft, self.weights.model, self._caches(choice)
        plan = self._plan(caches, draft, capacity)
        tokens = plan.max_model_len + caches.lookahead + PAGE_SIZE
        limits = Limits(backend.step_rows, plan.sequences, tokens)

        drafter = reader = None
        with self._progress(draft.matrices if draft else 0, check) as on_matrix:
            if not self.loaded:
                self.weights.load(backend, on_matrix)
                self.loaded = True
            if draft:
                draft_cache = Cache(backend, draft.config, plan.room)
                drafter, reader = draft.build(backend, draft_cache, limits, on_matrix)
            cache = Cache(backend, self.config, plan.room)
            target = target_for(model, backend, cache, limits, reader)
        pool = self._pool(plan, caches, cache, backend)
        speculator = self._speculator(drafter, choice.lookup, self._chain_width(choice), plan.room)
        engine = Engine(target, pool, on_device(speculator, target), work_clock=self._clock)
        return engine, plan.max_model_len

    @property
    def _clock(self) -> Callable[[], float]:
        """A GPU's own stands still while graphs are captured."""
        return self.backend.clock if isinstance(self.backend, RoundBackend) else time.perf_counter

    def _available_memory(self) -> int:
        available = self.backend.available_memory()
        return self.rank.share_of(available) if self.backend.device.type == "cpu" else available

    def _caches(self, choice: DraftChoice) -> Caches:
        draft, width = choice.draft, self._chain_width(choice)
        lookahead, reserved_rows = (
            (Planner.lookahead, Planner.reserved_rows) if width is None else (width, 1 + width)
        )
        draft_config = draft.config if draft else None
        return Caches(self.backend, self.config, draft_config, lookahead, reserved_rows)

    def _chain_width(self, choice: DraftChoice) -> int | None:
        """None leaves the guesses to the planner."""
        config = self.options.speculative_config
        if not (choice.draft or choice.lookup):
            return 0
        if not config.fixed:
            return None
        if choice.draft:
            return choice.draft.width
        return config.num_speculative_tokens or DEFAULT_WIDTH

    def _weight_bytes(self, draft: Draft | None) -> WeightBytes:
        return WeightBytes(
            target=0 if self.loaded else self.weight_bytes,
            draft=draft.device_bytes() if draft else 0,
            quantized=self._quantized_bytes,
        )

    def _plan(self, caches: Caches, draft: Draft | None, capacity: Capacity) -> MemoryPlan:
        plan = plan_memory(self.options, caches, self._weight_bytes(draft), capacity)
        logger.log(logging.INFO if plan.is_tight else logging.DEBUG, "Memory: %s.", plan.summary)
        return plan

    def _quantized_bytes(self) -> dict[str, int]:
        sizes = {}
        for quantization in get_args(Quantization):
            with suppress(OptionError):  # not every model can take it
                other = decoder_weights(self.checkpoint)
                other.set_format(quantization)
                if self.exchange:
                    split_target(other, self.exchange)
                sizes[quantization] = other.device_bytes(self.backend)
        return {name: size for name, size in sizes.items() if size < self.weight_bytes}

    def _pool(self, plan: MemoryPlan, caches: Caches, cache: Cache, backend: Backend) -> PagePool:
        room, windows, states = plan.room, None, None
        if plan.window:
            windows = WindowPool(room.window_pages, plan.idle_pages, plan.window, caches.rows)
        if cache.states is not None:  # a round replays into a sequence's state, and a saved one
            twice = Limits(2 * room.rows, 2 * plan.sequences, MAX_TREE_NODES + PAGE_SIZE)
            replay = partial(self.weights.model.replay, cache=cache.layers)
            copy: Callable[..., None] = partial(copy_state, cache.states)
            copy = backend.mirrored(copy) if isinstance(backend, MirroredBackend) else copy
            states = StatePool(room.states, copy, backend.compile(replay, twice))
        return PagePool(room.pages, plan.idle_pages, windows, states)

    def _speculator(
        self, drafter: Drafter | None, with_lookup: bool, width: int | None, room: Room
    ) -> Speculator:
        config = self.options.speculative_config
        lookup = LookupDrafter() if with_lookup else None
        if width is None:
            coupled = config.draft_sample_method == "coupled"
            rows, tree_rows = self.backend.step_rows, room.rows or None
            return Planner(drafter, lookup, rows, coupled, clock=self._clock, tree_rows=tree_rows)
        if not width:
            return FixedChain()
        methods = config.draft_sample_method, config.rejection_sample_method
        return FixedChain(drafter or lookup, width, *methods)

    @contextmanager
    def _progress(
        self, draft_matrices: int, check: Callable[[], object]
    ) -> Iterator[Callable[[], object]]:
        console = Console(stderr=True)
        shown = console.is_terminal and self.rank.leads
        with Progress(console=console, transient=True, disable=not shown) as bar:
            task = bar.add_task("Loading", total=len(self.weights.matrices) + draft_matrices)

            def on_matrix() -> None:
                bar.advance(task)
                check()

            yield on_matrix
