"""Settles which draft runs. One that the user named must work; one that "auto" found may not."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from paceline.checkpoint.layout import is_dflash
from paceline.checkpoint.source import Checkpoint
from paceline.errors import DraftError, OptionError, PacelineError
from paceline.loading.drafts import DFlashDraft, Draft, Setting, SmallModelDraft
from paceline.loading.known_pairs import BUILT_IN, built_in_folder, known_draft
from paceline.models.dflash_config import DFlashConfig

logger = logging.getLogger("paceline")


class DraftChoice(NamedTuple):
    draft: Draft | None
    lookup: bool

    def describe(self) -> str:
        parts = [f"{self.draft.name} ({self.draft.kind})"] if self.draft else []
        return " + ".join(parts + ["lookup"] * self.lookup) or "none"


def choose_draft(name: str, setting: Setting, fits: Callable[[DraftChoice], bool]) -> DraftChoice:
    config = setting.config
    if name == "none":
        if config.fixed or config.method:
            raise OptionError("speculative_config asks for a draft, but draft is 'none'. Drop one.")
        return DraftChoice(None, lookup=False)
    if name == "lookup":
        if not config.lookup or config.method not in (None, "ngram"):
            raise OptionError("draft is 'lookup', but speculative_config rules that out. Drop one.")
        return DraftChoice(None, lookup=True)
    if name == "auto":
        return _automatic(setting, fits)
    return _with_lookup(_open(name, setting), setting)


def _with_lookup(draft: Draft | None, setting: Setting) -> DraftChoice:
    return DraftChoice(draft, setting.config.lookup and not (draft and setting.config.fixed))


def _open(name: str, setting: Setting) -> Draft:
    def check_config(config: dict[str, Any], source: str) -> None:
        if is_dflash(config):
            DFlashConfig.parse(config, source, setting.target.model.config)

    if name == BUILT_IN:
        checkpoint = Checkpoint(name, built_in_folder())
    else:
        checkpoint = Checkpoint.open(name, setting.config.revision, check_config=check_config)
    method = "dflash" if is_dflash(checkpoint.config) else "draft_model"
    if setting.config.method not in (None, method):
        raise DraftError(
            f"method is {setting.config.method!r}, but {name} is of the kind {method!r}. "
            "Leave method out, or name another draft."
        )
    return (DFlashDraft if method == "dflash" else SmallModelDraft)(checkpoint, setting)


def _automatic(setting: Setting, fits: Callable[[DraftChoice], bool]) -> DraftChoice:
    target, config = setting.target.checkpoint, setting.config
    name, alone = known_draft(target.path, target.origins), _with_lookup(None, setting)
    if name is None:
        if config.method or (config.fixed and not alone.lookup):
            raise DraftError(f"No draft is known for {target.name}. Name one with `draft`.")
        logger.info("Draft: %s. No draft model is known for %s.", alone.describe(), target.name)
        return alone
    required = config.method or config.fixed  # the memory plan then says what would fit
    notice = f"Draft: {name}{' + lookup' if config.lookup and not config.fixed else ''}."
    try:
        at_hand = name == BUILT_IN or Checkpoint.is_local(name, config.revision)
        if not at_hand:
            if not (required or fits(alone)):
                raise _no_room(setting)
            logger.info("%s Downloading %s.", notice, name)
        choice = _with_lookup(_open(name, setting), setting)
        if not (required or fits(choice)):
            raise _no_room(setting)
    except PacelineError as error:
        if required:
            raise
        logger.warning("Draft: %s, since %s is unusable. %s", alone.describe(), name, error)
        return alone
    if at_hand:
        logger.info("%s", notice)
    return choice


def _no_room(setting: Setting) -> DraftError:
    is_quantized = any(source.format for source in setting.target.matrices.values())
    remedy = "Free some memory" if is_quantized else "Quantize the model"
    return DraftError(
        f"It does not fit in memory beside the model. {remedy}, or lower max_model_len."
    )
