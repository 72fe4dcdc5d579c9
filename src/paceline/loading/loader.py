"""Opens a model and its draft, and takes each engine from a memory plan to its assembly."""

import logging
from collections.abc import Callable

from rich.console import Console
from rich.progress import Progress

from paceline import machine
from paceline.backends.base import Backend
from paceline.backends.selection import create_backend
from paceline.checkpoint.source import Checkpoint
from paceline.engine.engine import Engine
from paceline.errors import OptionError
from paceline.loading.advice import does_not_fit
from paceline.loading.assembly import assemble
from paceline.loading.draft_choice import DraftChoice, choose_draft
from paceline.loading.drafts import Setting
from paceline.loading.memory import WORKING_BYTES, Capacity, Needs, find_capacity, plan_memory
from paceline.loading.options import Options
from paceline.loading.parts import Parts
from paceline.models.config import DecoderConfig
from paceline.models.decoder_weights import decoder_weights
from paceline.outputs import Description
from paceline.parallel.exchange import Exchange
from paceline.parallel.rank import ALONE, Rank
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
        if (options.max_model_len or 0) > (longest := self.config.max_position_embeddings):
            raise OptionError(
                f"max_model_len is {options.max_model_len}, but should be at most this model's "
                f"context of {longest}."
            )
        self.tokenizer = Tokenizer(self.checkpoint)
        self.backend = create_backend(options.backend, options.device, self.threads)
        self._exchange: Exchange | None = None
        setting = Setting(self.weights, self.tokenizer, self.backend, options.speculative_config)
        self.choice = choose_draft(draft_name, setting, self._fits)

    @property
    def config(self) -> DecoderConfig:
        return self.weights.model.config

    @property
    def healthy(self) -> bool:
        """False once a rank has stopped."""
        return True

    def parts(self, choice: DraftChoice) -> Parts:
        return Parts(self.options, self.backend, self.weights, choice, self._exchange)

    def split(self, exchange: Exchange) -> None:
        """Keeps this rank's part. All is chosen by then from the whole, and so alike everywhere."""
        self._exchange = exchange
        self.parts(self.choice).split()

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
        parts, available = self.parts(choice), self._available_memory()
        needs = Needs(parts)
        if needs.least > available:
            raise does_not_fit(parts, available)
        return find_capacity(needs, available)

    def build(
        self,
        choice: DraftChoice,
        capacity: Capacity,
        backend: Backend,
        check: Callable[[], object] = lambda: None,
    ) -> tuple[Engine, int]:
        """`backend` is the loader's, or its mirror. `check` may raise between two matrices."""
        parts, console = self.parts(choice), Console(stderr=True)
        plan = plan_memory(Needs(parts), capacity)
        logger.log(logging.INFO if plan.is_tight else logging.DEBUG, "Memory: %s.", plan.summary)
        shown = console.is_terminal and self.rank.leads
        with Progress(console=console, transient=True, disable=not shown) as bar:
            task = bar.add_task("Loading", total=parts.matrix_count)

            def on_matrix() -> None:
                bar.advance(task)
                check()

            return assemble(parts, plan, backend, on_matrix), plan.max_model_len

    def _available_memory(self) -> int:
        available = self.backend.available_memory()
        return self.rank.share_of(available) if self.backend.device.type == "cpu" else available

    def _fits(self, choice: DraftChoice) -> bool:
        """With a useful context. It is asked of the whole model, for all ranks together."""
        available = self.rank.size * (self._available_memory() - WORKING_BYTES) + WORKING_BYTES
        return Needs(self.parts(choice)).useful <= available
