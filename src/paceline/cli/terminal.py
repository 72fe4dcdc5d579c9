"""Writes text that neither a model nor a checkpoint can use to drive the terminal."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from paceline.errors import PacelineError

# Every C0 and C1 control but tab and newline, and the overrides that reorder what is shown.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def prepare_streams() -> None:
    """Give closed streams the null device, and escape output that the locale cannot encode."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


@contextmanager
def writing_to(stream: TextIO) -> Iterator[None]:
    """Explain a write that fails, as to a full disk. A closed pipe is no mistake."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        with suppress(OSError):
            stream.close()  # or Python would try what is buffered again as it exits
        raise PacelineError(
            f"Cannot write the output: {error.strerror}. Send it somewhere else."
        ) from error


def write(text: str, stream: TextIO) -> None:
    """Write at once. A terminal gets control characters as escapes; a pipe gets them intact."""
    if stream.isatty():
        text = _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    with writing_to(stream):
        stream.write(text)
        stream.flush()


def say(message: str) -> None:
    """Write one line of progress, figures or complaint to standard error."""
    write(f"{message}\n", sys.stderr)


class _SayHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


@contextmanager
def showing_progress() -> Iterator[None]:
    """Show what the library logs at INFO and above."""
    logger, handler = logging.getLogger("paceline"), _SayHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
