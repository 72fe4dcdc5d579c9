"""Settles where a run begins: from nothing, from another draft, or from its own last save."""

from pathlib import Path
from typing import Any, NamedTuple

from paceline.checkpoint.layout import is_dflash
from paceline.checkpoint.source import Checkpoint
from paceline.loading.known_pairs import BUILT_IN, built_in_folder
from paceline.loading.loader import Loader
from paceline.models.dflash_config import DFlashConfig
from paceline.models.dflash_weights import dflash_weights
from paceline.training.errors import TrainingError
from paceline.training.options import TrainingOptions
from paceline.training.prompting import Prompter, user_message
from paceline.training.run_folder import RunFolder
from paceline.training.run_record import RunRecord, target_digest
from paceline.training.shape import as_second_generation, choose_mask_token, new_draft_config


class Start(NamedTuple):
    record: RunRecord
    config: dict[str, Any]  # the draft's config.json
    weights: Checkpoint | None


def find_start(
    options: TrainingOptions, folder: RunFolder, loader: Loader, prompter: Prompter
) -> Start:
    digest = target_digest(loader.checkpoint)
    record = folder.read_record()
    if record and folder.has_weights:
        _check_same_run(record, options, digest)
        saved = _open_draft(folder.path, loader)
        return Start(record, saved.config, saved)
    record = RunRecord(target=options.model, target_digest=digest, init=options.init)
    if options.init is not None:
        other = _open_draft(built_in_folder() if options.init == BUILT_IN else options.init, loader)
        return Start(record, as_second_generation(other.config, loader.config), other)
    in_use = prompter.encode([user_message("Hello")])
    mask = choose_mask_token(loader.tokenizer, loader.config.vocab_size, in_use)
    config = new_draft_config(loader.config, mask, loader.backend.device, options.minutes)
    return Start(record, config, None)


def _check_same_run(record: RunRecord, options: TrainingOptions, digest: str) -> None:
    if record.target_digest != digest:
        raise TrainingError(
            f"{options.out} is a run for {record.target}, and {options.model} has other weights. "
            f"To adapt that draft, give --init {options.out} and another --out."
        )
    if options.init not in (None, record.init):
        raise TrainingError(
            f"{options.out} is a run that began from {record.init or 'scratch'}, not from "
            f"{options.init}. Leave out --init to resume it, or choose another --out."
        )


def _check_layout(config: dict[str, Any], name: str) -> None:
    if not is_dflash(config):
        raise TrainingError(
            f"{name} is not a DFlash draft. Give --init a draft to adapt, or leave it out."
        )
    if (layout := DFlashConfig.parse(config, name).layout) != "z-lab":
        raise TrainingError(
            f"{name} is in the {layout} layout, and --init can adapt only drafts in z-lab's. "
            "Leave out --init to train a new draft."
        )


def _open_draft(name: str | Path, loader: Loader) -> Checkpoint:
    checkpoint = Checkpoint.open(name, check_config=_check_layout)
    _check_layout(checkpoint.config, checkpoint.name)
    dflash_weights(checkpoint, loader.config)  # refuses a misfit, and missing or surplus tensors
    return checkpoint
