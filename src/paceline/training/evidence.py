"""Measures what `paceline check` needs to judge a draft. Every answer is greedy."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from paceline.drafting.dflash import DFlashDrafter
from paceline.drafting.small_model import SmallModelDrafter
from paceline.engine.speculation import FixedChain
from paceline.errors import OptionError, RequestError
from paceline.llm import LLM
from paceline.loading.drafts import DFlashDraft
from paceline.outputs import Completion
from paceline.text.prompt_file import Prompt
from paceline.text.prompt_room import check_room
from paceline.training.prompting import Prompter, sampling
from paceline.training.shifted_taps import with_shifted_taps
from paceline.training.topics import Seed

logger = logging.getLogger("paceline")

# Loads the model with these changes to `speculative_config`, and its draft or else this one.
Load = Callable[[dict[str, Any], Path | None], LLM]

NO_DRAFT = (
    "There is no draft model to check. Name one with --draft, or make one with `paceline train`."
)

# At temperature 0 this method is a greedy chain, by default of the draft's whole block.
_WHOLE_CHAIN = {"draft_sample_method": "probabilistic"}
_OWN_PROMPTS = 16


@dataclass(frozen=True)
class OtherTaps:
    target_layer_ids: list[int]
    own_acceptance_length: float


@dataclass(frozen=True)
class Evidence:
    draft: str
    scores_are_finite: bool
    acceptance_length: float  # of a fixed chain, on the prompts given
    own_acceptance_length: float  # the same on prompts that the model wrote
    speed_up: float  # over plain decoding, as configured but with no lookup
    round_cost: float  # of a round of the fixed chain, in plain steps
    other_taps: tuple[OtherTaps, ...] = ()  # the draft's, each one layer earlier or later


class _Totals(NamedTuple):
    """All after each reply's first token, which no draft can speed up."""

    tokens: int
    rounds: int
    seconds: float


def gather_evidence(
    load: Load, prompts: Sequence[Prompt], max_tokens: int, raw: bool = False
) -> Evidence:
    llm = load(_WHOLE_CHAIN, None)
    chain = llm.engine.speculator
    drafter = chain.drafter if isinstance(chain, FixedChain) else None
    if not isinstance(drafter, DFlashDrafter | SmallModelDrafter):
        raise OptionError(NO_DRAFT)
    prompter, finite = Prompter(llm.tokenizer, raw), drafter.finite
    params = sampling(Random(0), 0.0, max_tokens)
    encoded = [prompter.encode(prompt.messages) for prompt in prompts]
    check_room(encoded, llm.max_model_len)
    logger.info("Measuring acceptance on %d prompts that the model writes.", _OWN_PROMPTS)
    own_prompts = _own_prompts(llm, prompter)
    own = _totals(llm.generate(own_prompts, params))
    logger.info("Measuring acceptance on the prompts given.")
    fixed = _totals([llm.generate(prompt, params)[0] for prompt in encoded])

    variants = _variants(llm)
    del llm, chain, drafter  # so that two copies of the model need not fit
    other_taps = []
    for taps, folder in variants:
        logger.info("Trying the taps %s instead.", taps)
        totals = _totals(load(_WHOLE_CHAIN, folder).generate(own_prompts, params))
        other_taps.append(OtherTaps(taps, totals.tokens / totals.rounds))

    logger.info("Timing it against plain decoding.")
    llm = load({"lookup": False}, None)
    engines = llm, llm.without_draft()
    # The first pair only warms up. Taking turns spreads the machine's moods over both.
    pairs = [
        [each.generate(prompt, params)[0] for each in engines] for prompt in encoded[:1] + encoded
    ]
    drafted, plain = (_totals(replies) for replies in zip(*pairs[1:], strict=True))
    return Evidence(
        draft=llm.description.draft,
        scores_are_finite=not finite.failures,
        acceptance_length=fixed.tokens / fixed.rounds,
        own_acceptance_length=own.tokens / own.rounds,
        speed_up=(drafted.tokens / drafted.seconds) / (plain.tokens / plain.seconds),
        round_cost=(fixed.seconds / fixed.rounds) / (plain.seconds / plain.rounds),
        other_taps=tuple(other_taps),
    )


def _variants(llm: LLM) -> Iterable[tuple[list[int], Path]]:
    draft = llm.loader.choice.draft
    if not isinstance(draft, DFlashDraft) or draft.weights.model.config.layout != "z-lab":
        return ()
    return with_shifted_taps(draft.weights.checkpoint, llm.loader.config.num_hidden_layers)


def _own_prompts(llm: LLM, prompter: Prompter) -> list[list[int]]:
    """The text that a model finds most natural, on which any draft of its own does well."""
    seed = Seed("")
    requests = [prompter.invention([], seed, Random(index)) for index in range(_OWN_PROMPTS)]
    written = llm.generate([each.prompt for each in requests], [each.params for each in requests])
    return [prompter.encode([prompter.invented(seed, each.token_ids)]) for each in written]


def _totals(replies: Sequence[Completion]) -> _Totals:
    timed = [(len(each.token_ids) - 1, each.stats) for each in replies if each.stats.rounds]
    if not timed:
        raise RequestError(
            "Every reply ended at its first token, so there was nothing to guess. "
            "Give other prompts with --prompts."
        )
    return _Totals(
        tokens=sum(tokens for tokens, _ in timed),
        rounds=sum(stats.rounds for _, stats in timed),
        seconds=sum(tokens / stats.tokens_per_second for tokens, stats in timed),
    )
