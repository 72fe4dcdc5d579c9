"""The `paceline` command."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from paceline import __version__
from paceline.cli.bench import bench
from paceline.cli.chat import chat
from paceline.cli.check import check
from paceline.cli.generate import generate
from paceline.cli.interrupts import interrupting_between_imports
from paceline.cli.options import with_option_groups
from paceline.cli.serve import serve
from paceline.cli.terminal import prepare_streams, say, showing_progress, write
from paceline.cli.train import train
from paceline.errors import PacelineError

USAGE_ERROR, INTERRUPTED = 2, 130

app = typer.Typer(
    help="Run language models, faster with a DFlash2 draft and with the same output.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (generate, chat, serve, bench, train, check):
    app.command()(with_option_groups(command))


def _show_version(wanted: bool) -> None:
    if wanted:
        write(f"paceline {__version__}\n", sys.stdout)
        raise typer.Exit


@app.callback()
def _before_the_command(
    _version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit. Typer itself ends quietly on a closed pipe."""
    prepare_streams()
    try:
        with interrupting_between_imports(), showing_progress():
            app(args=arguments, prog_name="paceline")
    except PacelineError as error:
        say(f"Error: {error}")
        sys.exit(USAGE_ERROR)
    except KeyboardInterrupt:  # Typer catches it only once it has built the commands
        sys.exit(INTERRUPTED)
