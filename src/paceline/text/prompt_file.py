"""Reads a prompt file: JSON Lines with `prompt` or `messages`, or one plain prompt a line."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from paceline.errors import PacelineError, describe

DEFAULT_TASK = "general"

_JSON_SUFFIXES = {".jsonl", ".ndjson", ".json"}
_JSON_OBJECT_START = re.compile(r'\{\s*"')
_JSON_FORM = (
    'Each line must be one object, such as {"prompt": "Hello", "task": "chat"} or '
    '{"messages": [{"role": "user", "content": "Hello"}]}.'
)


class PromptFileError(PacelineError):
    """A prompt file that cannot be read, or that has a bad line."""


@dataclass(frozen=True)
class Prompt:
    """A conversation to answer, and the kind of work that it is an example of."""

    messages: list[dict[str, str]]
    task: str = DEFAULT_TASK

    @classmethod
    def from_text(cls, text: str, task: str = DEFAULT_TASK) -> "Prompt":
        return cls([{"role": "user", "content": text}], task)


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str


class _Record(BaseModel):
    prompt: str | None = None
    messages: list[_Message] | None = None
    task: str | None = None


def read_prompts(path: Path) -> list[Prompt]:
    """The file's prompts, in order. It is JSON Lines if its suffix or its first line says so."""
    lines = _numbered_lines(path)
    if not lines:
        raise PromptFileError(f"{path} has no prompts. Write one a line, as text or as JSON.")
    if path.suffix.lower() in _JSON_SUFFIXES or _JSON_OBJECT_START.match(lines[0][1]):
        return [_parse_record(line, f"{path}, line {number}") for number, line in lines]
    return [Prompt.from_text(line) for _, line in lines]


def _numbered_lines(path: Path) -> list[tuple[int, str]]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise PromptFileError(
            f"Cannot read the prompt file {path}: {error.strerror}. Check the path."
        ) from error
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise PromptFileError(
            f"{path}, line {number}: the text is not UTF-8. Save the file as UTF-8."
        ) from error
    # splitlines() would also cut at U+2028 and form feeds, which a prompt may contain.
    stripped = (line.strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(stripped, start=1) if line]


def _parse_record(line: str, place: str) -> Prompt:
    try:
        record = _Record.model_validate_json(line)
    except ValidationError as error:
        # The parser saw one line only, so its own line number would contradict ours.
        fault = describe(error).replace("at line 1 column", "at column")
        raise PromptFileError(f"{place}: {fault}. {_JSON_FORM}") from error
    task = record.task or DEFAULT_TASK
    if record.prompt and record.messages:
        raise PromptFileError(f"{place}: it has both `prompt` and `messages`. Keep one of them.")
    if record.messages:
        return Prompt([message.model_dump() for message in record.messages], task)
    if record.prompt and not record.prompt.isspace():
        return Prompt.from_text(record.prompt, task)
    raise PromptFileError(f"{place}: `prompt` and `messages` are missing or empty. {_JSON_FORM}")
