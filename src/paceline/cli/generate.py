"""`paceline generate`: one prompt, one reply."""

from contextlib import closing
from typing import Annotated

import typer

from paceline.cli.messages import opening, read_standard_input
from paceline.cli.options import AsJson, ModelOptions, SamplingOptions, System
from paceline.cli.reply import show_reply
from paceline.errors import OptionError, RequestError


def generate(
    model: ModelOptions,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="The text, or - to read standard input.")
    ],
    sampling: SamplingOptions,
    system: System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text as it is, with no chat template.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Stream the reply to one prompt."""
    if raw and system is not None:
        raise OptionError("--system needs the chat template, which --raw turns off. Give one.")
    text = read_standard_input() if prompt == "-" else prompt
    if not text:
        raise RequestError("The prompt is empty. Give some text, or pipe it in and give - for it.")
    params = sampling.params()  # before the model, so that a mistake costs no wait
    request = text if raw else [*opening(system), {"role": "user", "content": text}]
    with closing(model.load().stream(request, params)) as chunks:
        show_reply(chunks, as_json)
