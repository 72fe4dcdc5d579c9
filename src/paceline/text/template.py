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
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from paceline.errors import CheckpointError, RequestError, describe
from paceline.text.tool_prompt import with_tools_as_text

_OPTIONAL_TOOL_KEYS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def _join_text_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") == "text"
        if not (is_text and isinstance(part.get("text"), str)):
            raise ValueError(
                "Paceline reads only text, so each part should be {'type': 'text', 'text': '...'}"
            )
    return "\n".join(part["text"] for part in content)


def _read_arguments(arguments: object) -> object:
    """OpenAI's API carries them as JSON text, but templates expect the object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except ValueError as error:
        raise ValueError(f"it should be a JSON object ({error})") from None


class _Function(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)

    name: str
    arguments: Annotated[dict[str, JsonValue], BeforeValidator(_read_arguments)] = {}


class _Call(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    type: Literal["function"] = "function"
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, call: object) -> object:
        """A call may be just its name and arguments."""
        return {"function": call, **call} if isinstance(call, dict) else call


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    role: Literal["system", "developer", "user", "assistant", "tool", "ipython"]
    content: Annotated[str | None, BeforeValidator(_join_text_parts)] = None
    tool_calls: Annotated[list[_Call], Field(fail_fast=True)] | None = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.content is None and not self.tool_calls:
            raise ValueError("it needs a content")
        return self


class _Conversation(BaseModel):
    model_config = ConfigDict(defer_build=True)

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]


def check_messages(messages: object) -> list[dict[str, Any]]:
    """Return a conversation as plain dictionaries, each content as one string."""
    try:
        conversation = _Conversation.model_validate({"messages": messages})
    except ValidationError as error:
        raise RequestError(
            f"Invalid conversation: {describe(error)}. Give a list of messages such as "
            "[{'role': 'user', 'content': 'Hello'}]."
        ) from error
    return [_as_dictionary(message) for message in conversation.messages]


def _as_dictionary(message: _Message) -> dict[str, Any]:
    plain = message.model_dump(exclude_none=True) | {"content": message.content or ""}
    if not message.tool_calls:  # Llama 3's template asks only whether the key is there
        plain.pop("tool_calls", None)
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    return plain


class ChatTemplate:
    """One compiled chat template. `source` names its checkpoint in errors."""

    def __init__(self, text: str, special_tokens: Mapping[str, str], source: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {"raise_exception": _refuse, "strftime_now": _now, "tools": None, "documents": None}
        try:
            parsed = environment.parse(text)
            self._template = environment.from_string(parsed, globals={**names, **special_tokens})
        except TemplateError as error:
            raise CheckpointError(
                f"The chat template of {source} is not valid Jinja ({error}). Repair it, or "
                "give raw text instead of messages (--raw)."
            ) from error
        self.text, self._source = text, source
        self.knows_tools = any(name.name == "tools" for name in parsed.find_all(nodes.Name))

    def render(self, messages: list[dict[str, Any]], arguments: Mapping[str, Any]) -> str:
        """Return the prompt's text, ending where the assistant's reply begins."""
        if "developer" not in self.text:  # some templates skip a role that they do not know
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if not self.knows_tools:
            messages = with_tools_as_text(messages, arguments.get("tools"))
        elif tools := arguments.get("tools"):
            arguments = {**arguments, "tools": [self._with_optional_keys(tool) for tool in tools]}
        try:
            return self._template.render(
                {"add_generation_prompt": True, **arguments, "messages": messages}
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"The chat template of {self._source} refused the conversation: {error}. "
                "Change the messages, or give raw text instead (--raw)."
            ) from error

    def _with_optional_keys(self, tool: dict[str, Any]) -> dict[str, Any]:
        """OpenAI's API lets a tool leave these out, but a template that names them needs them."""
        function = dict(tool.get("function", tool))
        for key, default in _OPTIONAL_TOOL_KEYS.items():
            if function.get(key) is None and key in self.text:
                function[key] = default
        return tool | {"function": function} if "function" in tool else function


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
