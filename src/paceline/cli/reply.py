"""Shows one reply: the answer on standard output, and reasoning and figures on standard error."""

import dataclasses
import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from paceline.cli.terminal import say, write

if TYPE_CHECKING:
    from paceline.outputs import Chunk, Completion


def show_reply(chunks: "Iterable[Chunk]", as_json: bool) -> str:
    """Print the chunks as they come, or the completion as JSON. Return the answer."""
    pieces, completion, thinking = [], None, False
    for chunk in chunks:
        pieces.append(chunk.content)
        completion = chunk.completion
        if as_json:
            continue
        if chunk.reasoning:
            write(("" if thinking else "Thinking:\n") + chunk.reasoning, sys.stderr)
            thinking = True
        if thinking and (chunk.content or completion):
            say("\n")
            thinking = False
        write(chunk.content, sys.stdout)
    if not as_json:
        write("\n", sys.stdout)
    if completion is not None:  # an interrupted reply has none
        if as_json:
            write(json.dumps(dataclasses.asdict(completion)) + "\n", sys.stdout)
        say(_figures(completion))
    return "".join(pieces)


def _figures(completion: "Completion") -> str:
    count, stats = len(completion.token_ids), completion.stats
    limit = " (length limit)" if completion.finish_reason == "length" else ""
    if count == 1:  # the figures are of the tokens after the first
        return f"1 token{limit}"
    return (
        f"{count} tokens{limit}, {stats.tokens_per_second:.1f} tokens/s, "
        f"acceptance length {stats.acceptance_length:.2f}"
    )
