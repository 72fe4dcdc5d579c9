"""Loads a model and its draft, and joins them into an engine."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from rich.console import Console
from rich.progress import Progress

from paceline import machine
from paceline.backends.base import Limits
from paceline.backends.batch import PAGE_SIZE
from paceline.backends.selection import create_backend
from paceline.checkpoint.source import Checkpoint
from paceline.drafting.lookup import LookupDrafter
from paceline.engine.engine import Engine
from paceline.engine.pages import PagePool
from paceline.engine.planner.planner import Planner
from paceline.engine.speculation import FixedChain, Speculator
from paceline.engine.target import Target
from paceline.loading.draft_choice import DraftChoice, choose_draft
from paceline.loading.drafts import DEFAULT_WIDTH, Setting
from paceline.loading.memory import WORKING_BYTES, plan_memory
from paceline.loading.options import Options
from paceline.models.cache import Cache, Room
from paceline.models.config import DecoderConfig, LayerConfig
from paceline.models.decoder_weights import decoder_weights
from paceline.models.weights import HEAD
from paceline.outputs import Description
from paceline.text.tokenizer import Tokenizer

logger = logging.getLogger("paceline")

_FORMAT_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


class Loader:
    """Construction checks everything and reads no weights. Engines then share what it loads."""

    def __init__(self, options: Options) -> None:
        self.options, draft_name = options, options.named_draft
        self.threads = options.threads or machine.available_cores()
        self.checkpoint = Checkpoint.open(options.model, check_config=DecoderConfig.parse)
        self.weights = decoder_weights(self.checkpoint)
        self.weights.set_format(options.quantization)
        self.config = self.weights.model.config
        self.tokenizer = Tokenizer(self.checkpoint)
        self.backend = create_backend(options.backend, options.device, self.threads)
        self.weight_bytes = self.weights.device_bytes(self.backend)
        self.loaded = False

        setting = Setting(self.weights, self.tokenizer, self.backend, options.speculative_config)
        spare = self.backend.available_memory() - self.weight_bytes - 2 * WORKING_BYTES
        self.choice = choose_draft(draft_name, setting, spare)

    def describe(self, choice: DraftChoice) -> Description:
        head = self.weights.matrices[HEAD]
        return Description(
            model=self.checkpoint.name,
            weight_format=head.quantization or _FORMAT_NAMES[head.dtype],
            backend=self.backend.name,
            device=str(self.backend.device),
            threads=self.threads,
            draft=choice.describe(),
        )

    def engine(self, choice: DraftChoice) -> tuple[Engine, int]:
        """An engine with a cache of its own, and the longest context that it holds."""
        options, backend, draft = self.options, self.backend, choice.draft
        config = options.speculative_config
        fixed = config.fixed or not (draft or choice.lookup)
        width = draft.width if draft else (config.num_speculative_tokens or DEFAULT_WIDTH)
        lookahead = width * (bool(draft) or choice.lookup) if fixed else Planner.lookahead
        configs = [self.config, draft.config] if draft else [self.config]
        to_load = (0 if self.loaded else self.weight_bytes) + (draft.device_bytes() if draft else 0)
        plan = plan_memory(options, backend, configs, to_load, lookahead)
        if plan.max_model_len < (options.max_model_len or self.config.max_position_embeddings):
            logger.info("The cache has room for a context of %d tokens.", plan.max_model_len)
        sequences = min(options.max_num_seqs, backend.step_rows)
        limits = Limits(backend.step_rows, sequences, plan.max_model_len + lookahead + PAGE_SIZE)

        drafter = reader = None
        with self._progress(draft.matrices if draft else 0) as on_matrix:
            if not self.loaded:
                self.weights.load(backend, on_matrix)
                self.loaded = True
            if draft:
                drafter, reader = draft.build(
                    self._cache(draft.config, plan.pages), limits, on_matrix
                )
            cache = self._cache(self.config, plan.pages)
            target = Target(self.weights.model, backend, cache, limits, reader)

        lookup = LookupDrafter() if choice.lookup else None
        speculator: Speculator
        if not (drafter or lookup):
            speculator = FixedChain()
        elif fixed:
            methods = config.draft_sample_method, config.rejection_sample_method
            speculator = FixedChain(drafter or lookup, lookahead, *methods)
        else:
            coupled = config.draft_sample_method == "coupled"
            speculator = Planner(drafter, lookup, limits.rows, coupled)
        return Engine(target, PagePool(plan.pages, plan.idle_pages), speculator), plan.max_model_len

    def _cache(self, config: LayerConfig, pages: int) -> Cache:
        return Cache(self.backend, config, Room(pages, pages))

    @contextmanager
    def _progress(self, draft_matrices: int) -> Iterator[Callable[[], object]]:
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Loading", total=len(self.weights.matrices) + draft_matrices)
            yield lambda: bar.advance(task)
