"""`paceline check`: whether a draft helps here and, if not, why."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from paceline.cli.options import AsJson, ModelOptions, PromptFile
from paceline.cli.terminal import write
from paceline.errors import OptionError

if TYPE_CHECKING:
    from paceline.training.diagnosis import Diagnosis

DOES_NOT_HELP = 1


def check(
    model: ModelOptions,
    prompts: PromptFile = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Only the first N prompts.")] = 16,
    max_tokens: Annotated[
        int, typer.Option(min=8, metavar="N", help="The most tokens in a reply.")
    ] = 96,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    as_json: AsJson = False,
) -> None:
    """Say whether a draft helps here and, if not, why."""
    # These bring in PyTorch, which `--help` should not wait for.
    from paceline.bench.builtin_prompts import builtin_prompts
    from paceline.llm import LLM
    from paceline.text.prompt_file import read_prompts
    from paceline.training.diagnosis import diagnose
    from paceline.training.evidence import NO_DRAFT

    if model.draft in ("none", "lookup"):
        raise OptionError(NO_DRAFT)

    def load(changes: dict[str, Any], other_draft: Path | None) -> LLM:
        arguments = model.llm_arguments()
        if other_draft:
            arguments["draft"] = other_draft
            changes = changes | {"model": None, "revision": None}
        arguments["speculative_config"] = (arguments["speculative_config"] or {}) | changes
        return LLM(**arguments)

    chosen = (read_prompts(prompts) if prompts else builtin_prompts())[:limit]
    diagnosis = diagnose(load, chosen, max_tokens, raw)
    write((json.dumps(asdict(diagnosis)) if as_json else _in_words(diagnosis)) + "\n", sys.stdout)
    if not diagnosis.helps:
        raise typer.Exit(DOES_NOT_HELP)


def _in_words(diagnosis: "Diagnosis") -> str:
    lines = ["The draft helps here." if diagnosis.helps else "The draft does not help here."]
    if evidence := diagnosis.evidence:
        lines += [
            f"  Draft: {evidence.draft}",
            f"  Speed: {evidence.speed_up:.2f}x plain decoding, with lookup off",
            (
                f"  Acceptance length of a fixed chain: {evidence.acceptance_length:.2f} on these "
                f"prompts, {evidence.own_acceptance_length:.2f} on the model's own"
            ),
            f"  A round of that chain costs {evidence.round_cost:.2f} plain steps",
        ]
    for finding in diagnosis.findings:
        lines += ["", finding.cause, f"Remedy: {finding.remedy}"]
    return "\n".join(lines)
