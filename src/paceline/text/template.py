"""Checks chat messages, and renders them with a checkpoint's Jinja template.

The template runs in Jinja's sandbox, with the names that transformers gives it. Importing
transformers for this would add more than half a second to every launch.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, NoReturn, Self

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from paceline.errors import CheckpointError, RequestError, describe


def _join_text_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise ValueError("each part should be {'type': 'text', 'text': '...'}")
    return "\n".join(part["text"] for part in content)


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: Annotated[str | None, BeforeValidator(_join_text_parts)] = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and not (self.model_extra or {}).get("tool_calls"):
            raise ValueError("it needs a content")
        return self


class _Conversation(BaseModel):
    model_config = ConfigDict(defer_build=True)

    messages: Annotated[list[_Message], Field(min_length=1)]


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Return a conversation as plain dictionaries, each content as one string."""
    try:
        conversation = _Conversation.model_validate({"messages": messages})
    except ValidationError as error:
        raise RequestError(
            f"Invalid conversation: {describe(error)}. Give a list of messages such as "
            "[{'role': 'user', 'content': 'Hello'}]."
        ) from error
    return [
        {**message.model_dump(exclude_none=True), "content": message.content or ""}
        for message in conversation.messages
    ]


class ChatTemplate:
    """One compiled chat template. `source` names its checkpoint in errors."""

    def __init__(self, text: str, special_tokens: Mapping[str, str], source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            self._template = environment.from_string(text, globals={**names, **special_tokens})
        except TemplateError as error:
            raise CheckpointError(
                f"The chat template of {source} is not valid Jinja ({error}). Repair it, or "
                "give raw text instead of messages (--raw)."
            ) from error
        self._source = source

    def render(self, messages: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        """Return the prompt's text, ending where the assistant's reply begins."""
        try:
            return self._template.render(
                {"add_generation_prompt": True, **arguments, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The chat template of {self._source} refused the conversation: {error}. "
                "Change the messages, or give raw text instead (--raw)."
            ) from error


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for trainers, and changes no output."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which the models never saw."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
