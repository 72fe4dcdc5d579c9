"""The errors that a user can cause. Each message names the cause and the remedy."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError
    from pydantic_core import ErrorDetails

_TYPE_NAMES = frozenset({"bool", "int", "float", "str", "bytes"})


class PacelineError(Exception):
    """The base of every error that a user can put right."""


class CheckpointError(PacelineError):
    """A model's files, config or tensors are missing, damaged or unsupported."""


class DraftError(PacelineError):
    """A draft is unusable, or does not fit its target."""


class RequestError(PacelineError):
    """A prompt or a sampling field is invalid."""


class OptionError(PacelineError):
    """An option of `LLM` is invalid."""


class MemoryLimitError(PacelineError):
    """The work does not fit in the memory that is available."""


def describe(error: ValidationError) -> str:
    """Name each refused setting, its value and what is allowed, without pydantic's jargon."""
    # A union fails once for each of its members, and reads best as one complaint.
    by_setting: dict[str, list[ErrorDetails]] = {}
    for detail in error.errors():
        by_setting.setdefault(_setting_name(detail["loc"]), []).append(detail)
    return "; ".join(_complaint(name, details) for name, details in by_setting.items())


def _setting_name(location: tuple[int | str, ...]) -> str:
    name = ""
    for part in location:
        if isinstance(part, int):
            name += f"[{part}]"
        elif not name:
            name = part
        elif part.isidentifier() and part not in _TYPE_NAMES:  # the rest label union members
            name += f".{part}"
    return name


def _complaint(name: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "missing":
        return f"{name} is missing, and is required"
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"{name} is not a known setting: remove it or correct its spelling"
    if first["type"] == "value_error":
        reason = str(first["ctx"]["error"])
        # A check that spans several settings has no name, and says all in its own message.
        return f"{name} is {reprlib.repr(first['input'])}: {reason}" if name else reason
    allowed = " or ".join(dict.fromkeys(_requirement(detail) for detail in details))
    return f"{name or 'the value'} is {reprlib.repr(first['input'])}, but should {allowed}"


def _requirement(detail: ErrorDetails) -> str:
    """Turn "Input should be a valid integer" into "be a valid integer"."""
    if detail["type"] == "model_type":  # pydantic would name one of our classes
        return "be a dictionary"
    if detail["type"] == "tuple_type":  # a list will do, and JSON has nothing else
        return "be a list"
    _, should, requirement = detail["msg"].partition(" should ")
    return requirement if should else f"be valid ({detail['msg']})"
