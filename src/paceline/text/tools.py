"""The tools that a chat offers, and which of them the reply may call. The shapes are OpenAI's."""

import json
import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from paceline.errors import RequestError
from paceline.text.limits import bounded_json

Tools: TypeAlias = Sequence[Mapping[str, Any]]
ToolChoice: TypeAlias = str | Mapping[str, Any]

MAX_TOOLS = 1024

_NAME = re.compile(r"[\w.:/-]{1,256}")  # what every format can spell without escapes
_FORM = "{'type': 'function', 'function': {'name': 'get_time', 'parameters': SCHEMA}}"


class Tool(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    strict: bool  # whether a grammar holds the arguments to it


class ChatSettings:
    """What one reply of a chat may call."""

    def __init__(
        self,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
    ) -> None:
        offered = check_tools(tools)
        if not isinstance(parallel_tool_calls, bool):
            raise RequestError("parallel_tool_calls should be true or false.")
        self.offered, self.several = [tool.name for tool in offered], parallel_tool_calls
        self.must_call = tool_choice not in (None, "auto", "none")
        if isinstance(tool_choice, Mapping):
            offered, self.several = [_named(tool_choice, offered)], False
        elif tool_choice == "none":
            offered = []
        elif self.must_call and tool_choice != "required":
            raise RequestError(
                f"tool_choice is {reprlib.repr(tool_choice)}, but should be 'auto', 'none', "
                "'required' or {'type': 'function', 'function': {'name': NAME}}."
            )
        elif self.must_call and not offered:
            raise RequestError("tool_choice is 'required', but there are no tools. Give some.")
        self.tools = {  # those that may be called
            tool.name: tool._replace(strict=tool.strict or self.must_call) for tool in offered
        }


def check_tools(tools: object) -> list[Tool]:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise RequestError(f"tools should be a list of at most {MAX_TOOLS}, each like {_FORM}.")
    try:
        given = json.loads(bounded_json(tools))
    except ValueError as error:
        raise RequestError(f"The list of tools is refused: {error}. Simplify it.") from None
    checked: dict[str, Tool] = {}
    for index, each in enumerate(given):
        tool = _tool(each, f"tools[{index}]")
        if checked.setdefault(tool.name, tool) is not tool:
            raise RequestError(f"Two tools are named {tool.name!r}. Rename one.")
    return list(checked.values())


def _tool(given: object, place: str) -> Tool:
    is_function = isinstance(given, dict) and given.get("type", "function") == "function"
    function = given.get("function", given) if is_function and isinstance(given, dict) else None
    if not isinstance(function, dict):
        raise RequestError(f"{place} is {reprlib.repr(given)}, but should be like {_FORM}.")
    name, parameters = function.get("name"), function.get("parameters")
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise RequestError(
            f"{place} has the name {reprlib.repr(name)}, but should have one of 1 to 256 letters, "
            "digits and the signs _ - . : /"
        )
    if parameters is None:
        parameters = {"properties": {}, "additionalProperties": False}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise RequestError(f"The parameters of {place} should be the JSON schema of an object.")
    return Tool(name, {"type": "object", **parameters}, function.get("strict") is True)


def _named(choice: Mapping[str, Any], offered: list[Tool]) -> Tool:
    function = choice.get("function", choice)
    name = function.get("name") if isinstance(function, Mapping) else None
    for tool in offered:
        if tool.name == name:
            return tool
    raise RequestError(
        f"tool_choice is {reprlib.repr(choice)}, which names none of the tools. Give "
        "{'type': 'function', 'function': {'name': NAME}}, with the name of one."
    )
