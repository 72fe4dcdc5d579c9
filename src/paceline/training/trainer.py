"""A training run from start to end: generate, learn, measure and save until the limit."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from random import Random
from typing import Any, NamedTuple

import numpy as np

from paceline import machine
from paceline.checkpoint.source import Checkpoint
from paceline.models.config import DecoderConfig
from paceline.models.dflash_config import DFlashConfig
from paceline.models.weights import HEAD
from paceline.text.prompt_file import Prompt, read_prompts
from paceline.training.clock import RunningTime
from paceline.training.compute import arithmetic, torch_threads
from paceline.training.conversations import Conversations
from paceline.training.draft_weights import exported_weights
from paceline.training.examples import Example
from paceline.training.learner import Learner
from paceline.training.loss import Borrowed
from paceline.training.memory import explaining_full_gpu, warn_if_short
from paceline.training.options import TrainingOptions
from paceline.training.prompting import Prompter
from paceline.training.ranks import Ranks
from paceline.training.recipe import Recipe
from paceline.training.recording import RecordingLLM
from paceline.training.run_folder import RunFolder
from paceline.training.run_record import Measurement, RunRecord
from paceline.training.start import Start, find_start
from paceline.training.supply import Supply

logger = logging.getLogger("paceline")

_FIRST_LEAD_STEPS = 8  # before the pace is known
_EARLY = 0.05  # of the run


class Progress(NamedTuple):
    record: RunRecord
    share_done: float
    loss: float | None

    @property
    def seconds_left(self) -> float | None:
        done = self.share_done
        return self.record.seconds * max(0.0, 1 - done) / done if done else None


def train(
    options: TrainingOptions,
    on_progress: Callable[[Progress], object] = lambda progress: None,
    recipe: Recipe | None = None,
    clock: Callable[[], float] | None = None,
) -> RunRecord | None:
    """Starts or resumes the run in `options.out`. Only the leading rank reports and returns it."""
    ranks, folder = Ranks.from_environment(), RunFolder(options.out.expanduser())
    prompts = read_prompts(options.prompts) if options.prompts else []
    with folder.claimed() if ranks.leads else nullcontext(), explaining_full_gpu():
        llm = _load_target(options, ranks, (recipe or Recipe()).context_tokens)
        device, prompter = llm.loader.backend.device, Prompter(llm.tokenizer, options.raw)
        with ranks.joined(device), torch_threads(llm.description.threads):
            start = _agreed_start(options, folder, llm, prompter, ranks)
            if options.share_done(start.record) < 1:
                recipe = recipe or Recipe.for_device(device)
                report = on_progress if ranks.leads else lambda progress: None
                run = _Run(options, recipe, ranks, folder, start, report, clock or RunningTime())
                run.go(llm, prompter, prompts)
            elif ranks.leads:
                logger.info("The run has reached its limit. Raise --minutes or --steps to go on.")
    return start.record if ranks.leads else None


def _load_target(options: TrainingOptions, ranks: Ranks, context: int) -> RecordingLLM:
    checkpoint = Checkpoint.open(options.model, check_config=DecoderConfig.parse)
    longest = DecoderConfig.parse(checkpoint.config, checkpoint.name).max_position_embeddings
    given = options.model_dump(
        include={"model", "quantization", "backend", "threads", "max_model_len", "max_num_seqs"},
        exclude_none=True,
    )
    defaults: dict[str, Any] = {
        "threads": ranks.share_of(machine.available_cores()),
        "max_model_len": min(context, longest),
    }
    return RecordingLLM(
        draft="none", device=ranks.numbered_device(options.device), **defaults | given
    )


def _agreed_start(
    options: TrainingOptions, folder: RunFolder, llm: RecordingLLM, prompter: Prompter, ranks: Ranks
) -> Start:
    """The other ranks get the leader's weights later, from DDP."""
    if not ranks.leads:
        agreed: Start = ranks.leaders(None)
        return agreed
    start = find_start(options, folder, llm.loader, prompter)
    ranks.leaders(start._replace(weights=None))
    return start


class _Run:
    def __init__(
        self,
        options: TrainingOptions,
        recipe: Recipe,
        ranks: Ranks,
        folder: RunFolder,
        start: Start,
        report: Callable[[Progress], object],
        clock: Callable[[], float],
    ) -> None:
        self.options, self.recipe, self.ranks, self.folder = options, recipe, ranks, folder
        self.start, self.record, self.report, self.clock = start, start.record, report, clock
        self.first_step = self.record.steps
        self.origin = clock() - self.record.seconds
        self.measuring_seconds = 0.0
        self.loss: float | None = None

    def go(self, llm: RecordingLLM, prompter: Prompter, prompts: Sequence[Prompt]) -> None:
        options, recipe, record = self.options, self.recipe, self.record
        config = DFlashConfig.parse(self.start.config, str(options.out))
        conversations = Conversations(prompter, prompts, recipe, llm.max_model_len)
        if options.prompts and options.prompts.name not in record.prompt_files:
            record.prompt_files.append(options.prompts.name)
        if options.credit and options.credit not in record.credits:
            record.credits.append(options.credit)
        # A resumed run must not replay the conversations that it began with.
        stream = f"{options.seed} {self.ranks.number} {record.steps}"
        supply = Supply(llm, conversations, config.target_layer_ids, recipe, stream)
        weights, device = llm.loader.weights, llm.loader.backend.device
        dtype = arithmetic(options.precision, device)
        if self.ranks.leads:
            logger.info(
                "%s a draft of %d layers on %s, in %s. Generating its first data.",
                f"Resuming, at step {record.steps}," if record.steps else "Training",
                config.num_hidden_layers,
                device,
                str(dtype).removeprefix("torch."),
            )
            if device.type == "cpu":
                warn_if_short(config, recipe, self.ranks.share_of(machine.available_memory()))
        held_out = supply.held_out() if self.ranks.leads else []
        lead = min(recipe.lead_steps, options.steps or recipe.lead_steps)
        supply.top_up(min(_FIRST_LEAD_STEPS, lead), self._count)
        if options.share_done(record) < _EARLY:  # the first weights are fitted to this data
            supply.top_up(lead, self._count)
        tables = weights.model.embedding, weights.matrices[HEAD].read()
        borrowed = Borrowed(*(table.to(device) for table in tables))
        learner = Learner(
            config,
            self.start.weights,
            borrowed,
            supply.buffer.examples,
            recipe,
            dtype,
            self.ranks,
            options.seed,
        )
        try:
            self._learn(learner, supply, held_out, Random(stream).getrandbits(63))
        except KeyboardInterrupt:
            if self.ranks.leads:
                self._save(learner)
                logger.info("Saved at step %d. The same command resumes.", record.steps)
            raise

    def _learn(self, learner: Learner, supply: Supply, held_out: list[Example], seed: int) -> None:
        recipe, record, random = self.recipe, self.record, np.random.default_rng(seed)
        if record.init and not record.steps:
            self._measure(learner, held_out)  # what adapting has to beat
        began = done = self._share_done()
        saved_at = record.seconds
        while True:
            seed = int(random.integers(2**63))
            counts = supply.buffer.label_counts
            self.loss = learner.step(supply.draw(random), counts, seed, self._rate_share(done))
            record.steps += 1
            learner.update_average(recipe.averaged_share * record.steps)
            before, done = done, self._share_done()
            at_mark = int(done * recipe.measurements) > int(before * recipe.measurements)
            affordable = self.measuring_seconds <= recipe.measuring_share * record.seconds
            if done >= 1 or (at_mark and affordable):
                self._measure(learner, held_out)
            if done >= 1 or at_mark or record.seconds - saved_at >= recipe.save_seconds:
                self._save(learner)
                saved_at = record.seconds
            self.report(Progress(record, min(done, 1), self.loss))
            if done >= 1:
                return
            steps_left = (record.steps - self.first_step) * (1 - done) / max(done - began, 1e-9)
            supply.top_up(min(steps_left, recipe.lead_steps), self._count)

    def _share_done(self) -> float:
        """By the leader's clock, so that all ranks take the same steps at the same rates."""
        self.record.seconds = self.ranks.leaders(self.clock() - self.origin)
        return self.options.share_done(self.record)

    def _rate_share(self, done: float) -> float:
        recipe = self.recipe
        # The optimizer's moments are not saved, so every start warms up.
        warmth = min(1, (self.record.steps - self.first_step + 1) / recipe.warm_up_steps)
        decay = min(1, max(0.02, (1 - done) / recipe.decay_share))
        return warmth * decay * (recipe.adapting_rate_share if self.record.init else 1)

    def _count(self, example: Example) -> None:
        self.record.answer_tokens += len(example.top_tokens) * self.ranks.size  # others keep pace
        self.record.seconds = self.clock() - self.origin
        self.report(Progress(self.record, min(self.options.share_done(self.record), 1), self.loss))

    def _measure(self, learner: Learner, held_out: list[Example]) -> None:
        if self.ranks.leads:
            record, length = self.record, learner.acceptance_length(held_out)
            point = Measurement(
                steps=record.steps, seconds=record.seconds, acceptance_length=length
            )
            record.curve.append(point)
            self.measuring_seconds += self.clock() - self.origin - record.seconds

    def _save(self, learner: Learner) -> None:
        if self.ranks.leads:
            self.record.share_done = min(1.0, self.options.share_done(self.record))
            self.folder.save(self.record, self.start.config, exported_weights(learner.average))
