"""The model card of a trained draft."""

import re

from paceline.text.printable import printable
from paceline.training.run_record import RunRecord

_FRONT_MATTER = "---\ntags:\n- dflash\n- speculative-decoding\n- paceline\n---"


def render_card(record: RunRecord, curve_file: str) -> str:
    start = f"Adapted from {_code(record.init)}" if record.init else "Trained from scratch"
    prompts = " and ".join(["prompts that it wrote itself", *map(_code, record.prompt_files)])
    unfinished = (
        f"**Training is not finished:** this is {record.share_done:.0%} of the planned run."
    )
    result = "Not measured yet."
    if record.curve:
        last = record.curve[-1]
        result = (
            f"**{last.acceptance_length:.2f}** tokens a round at step {last.steps:,}: greedy, as a "
            "whole-block chain, on held-out conversations like those of training. Other text can "
            "differ widely; `paceline check` measures yours."
        )
    paragraphs = [
        _FRONT_MATTER,
        f"# A DFlash2 draft for {_code(record.target)}",
        (
            "It guesses that model's next tokens for speculative decoding, and cannot run alone. "
            "Give this folder to `paceline generate` as `--draft`."
        ),
        "## Training",
        (
            f"{start} by `paceline train`, for {record.steps:,} steps in {record.seconds / 60:.1f} "
            f"minutes, on {record.answer_tokens:,} tokens of the model's answers to {prompts}."
        ),
        *([unfinished] if record.share_done < 1 else []),
        *(f"Prompt data: {_code(credit)}" for credit in record.credits),
        "## Acceptance length",
        result,
        f"![Held-out acceptance length during training]({curve_file})",
    ]
    return "\n\n".join(paragraphs) + "\n"


def _code(name: str) -> str:
    """A code span, inside which Markdown and HTML mean nothing."""
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {printable(name)} {fence}" if "`" in name else f"`{printable(name)}`"
