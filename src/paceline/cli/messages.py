"""Turns what the user types or pipes in into chat messages."""

import sys

from paceline.errors import RequestError

Message = dict[str, str]


def opening(system: str | None) -> list[Message]:
    """Return a new conversation, with its system message if there is one."""
    return [] if system is None else [{"role": "system", "content": system}]


def read_standard_input() -> str:
    """Read all of standard input as UTF-8."""
    return decode_input(sys.stdin.buffer.read())


def decode_input(data: bytes) -> str:
    """Decode piped text, with or without a byte order mark."""
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"Standard input is not UTF-8 text ({error.reason}). Convert it to UTF-8."
        ) from error
