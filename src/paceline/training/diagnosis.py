"""Says in plain words whether a draft helps and, if not, why."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from paceline.errors import DraftError
from paceline.text.prompt_file import Prompt
from paceline.training.evidence import Evidence, Load, gather_evidence

Fault = Literal[
    "misfit", "not_finite", "wrong_taps", "near_chance", "unfamiliar_prompts", "costly_rows"
]

# A draft that reads no features still guesses the commonest pairs of tokens.
_CHANCE = 1.15
_FAMILIAR_SHARE = 0.5  # of the guesses accepted on the model's own prompts
_WORTHWHILE_SPEED_UP = 1.05
_CLEARLY_MORE = 1.05  # accepted guesses, on the very same text


@dataclass(frozen=True)
class Finding:
    fault: Fault
    cause: str
    remedy: str


@dataclass(frozen=True)
class Diagnosis:
    helps: bool
    findings: list[Finding]
    evidence: Evidence | None  # None if the draft could not be run


def diagnose(
    load: Load, prompts: Sequence[Prompt], max_tokens: int, raw: bool = False
) -> Diagnosis:
    try:
        evidence = gather_evidence(load, prompts, max_tokens, raw)
    except DraftError as error:
        remedy = "`paceline train MODEL --out DIR` makes a draft that fits."
        return Diagnosis(False, [Finding("misfit", str(error), remedy)], None)
    return judge(evidence)


def judge(evidence: Evidence) -> Diagnosis:
    if broken := _broken(evidence):  # any gain that was timed is then noise
        return Diagnosis(False, _wrong_taps(evidence) or [broken], evidence)
    given, own = evidence.acceptance_length, evidence.own_acceptance_length
    helps = evidence.speed_up >= _WORTHWHILE_SPEED_UP
    findings = _wrong_taps(evidence)
    if given < _CHANCE or given - 1 < _FAMILIAR_SHARE * (own - 1):
        findings.append(
            Finding(
                "unfamiliar_prompts",
                f"These prompts are unlike the draft's training: it gains {given:.2f} tokens a "
                f"round on them, and {own:.2f} on prompts that the model wrote.",
                "Adapt it to them: `paceline train MODEL --init DRAFT --prompts FILE --out DIR`.",
            )
        )
    if not helps and given >= _CHANCE:
        findings.append(
            Finding(
                "costly_rows",
                f"Rows cost too much on this machine: a round of the whole chain takes as long as "
                f"{evidence.round_cost:.2f} plain steps and gains {given:.2f} tokens.",
                "Leave --spec-tokens unset, so that the planner verifies only what pays; stop "
                "other work on these cores; train the draft for longer; or use --draft lookup.",
            )
        )
    return Diagnosis(helps, findings, evidence)


def _wrong_taps(evidence: Evidence) -> list[Finding]:
    own = evidence.own_acceptance_length
    needed = max(_CHANCE, 1 + _CLEARLY_MORE * (own - 1))
    best = max(evidence.other_taps, key=lambda other: other.own_acceptance_length, default=None)
    if best is None or best.own_acceptance_length < needed or not evidence.scores_are_finite:
        return []
    cause = (
        f"The draft taps the wrong layers: it gains {own:.2f} tokens a round with those that its "
        f"config names, and {best.own_acceptance_length:.2f} with the ones next to them."
    )
    remedy = f"Set target_layer_ids in its config.json to {best.target_layer_ids}."
    return [Finding("wrong_taps", cause, remedy)]


def _broken(evidence: Evidence) -> Finding | None:
    if not evidence.scores_are_finite:
        return Finding(
            "not_finite",
            "The draft's scores are not finite: its weights are damaged, or overflow FP16.",
            "Download or copy it again. On a GPU without BF16, leave bf16_emulation on.",
        )
    best = max(evidence.acceptance_length, evidence.own_acceptance_length)
    if best < _CHANCE:
        return Finding(
            "near_chance",
            f"Acceptance is near chance, at most {best:.2f} tokens a round, even on prompts that "
            "the model wrote. The draft was trained for another model, taps the wrong layers, or "
            "has hardly been trained.",
            "Compare the model with the one that the draft's card names, and see that "
            "target_layer_ids in its config.json count layers from 0. For a fine-tune, adapt it: "
            "`paceline train MODEL --init DRAFT --out DIR`.",
        )
    return None
