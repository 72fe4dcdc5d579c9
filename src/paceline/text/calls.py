"""The two ways to spell a tool call: a JSON object, or a tag for each argument.

Each has a reader and a grammar. A reader returns no calls for text that is malformed.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from paceline.errors import RequestError
from paceline.text.limits import bounded_json
from paceline.text.reply import SPACE, Call
from paceline.text.rules import Rules
from paceline.text.tools import Tool

_JSON_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
_MOST_FORMS = 256  # that are looked at in one argument's schema, whose references may be circular
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema", "$id"}
_TAGGABLE = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_NOTES}
_INNER_REFERENCE = re.compile(r'"\$ref": "#(?!/\$defs/|/definitions/)')
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+("?)', re.DOTALL)


def checked_calls(values: list[Any], tools: Mapping[str, Tool]) -> list[Call]:
    """From objects with a name and arguments: all of them, or none."""
    calls = []
    for value in values:
        name = value.get("name") if isinstance(value, dict) else None
        if not (isinstance(name, str) and name in tools):
            return []
        arguments = value.get("arguments", value.get("parameters"))
        if not isinstance(arguments, dict):
            return []
        try:
            calls.append((name, bounded_json(arguments)))
        except ValueError:
            return []
    return calls


@dataclass(frozen=True)
class JsonCalls:
    arguments_key: str
    padding: str = ""

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        decoder, values = json.JSONDecoder(strict=False), []
        while text := text.lstrip(SPACE + ";"):
            try:
                value, end = decoder.raw_decode(text)
            except (ValueError, RecursionError):
                return []
            values += value if isinstance(value, list) else [value]
            text = text[end:]
        return checked_calls(values, tools)

    def ends_in_a_value(self, text: str) -> bool:
        return "" in _JSON_STRING.findall(text)

    def head(self, name: str) -> str:
        return f'{self.padding}{{"name": "{name}", "{self.arguments_key}": '

    def rule(self, rules: Rules, tool: Tool) -> str:
        arguments = rules.schema(tool.parameters if tool.strict else {"type": "object"})
        head, tail = rules.literal(self.head(tool.name)), rules.literal("}" + self.padding)
        return f"{head} {arguments} {tail}"


@dataclass(frozen=True)
class TaggedCalls:
    """Strings stand bare between their tags, and other values as JSON. `{}` is for a name."""

    function: str
    function_end: str
    parameter: str
    parameter_end: str
    padding: str = ""  # around a call, and around each value

    def read(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        values = []
        while text := text.lstrip(SPACE):
            name, text = _opening(self.function, text)
            if name not in tools:
                return []
            arguments = {}
            while not (text := text.lstrip(SPACE)).startswith(self.function_end):
                key, text = _opening(self.parameter, text)
                raw, closed, text = text.partition(self.parameter_end)
                if not (key and closed):
                    return []
                raw = raw.removeprefix(self.padding).removesuffix(self.padding)
                arguments[key] = cast(raw, tools[name], key)
            text = text.removeprefix(self.function_end)
            values.append({"name": name, "arguments": arguments})
        return checked_calls(values, tools)

    def ends_in_a_value(self, text: str) -> bool:
        return text.rfind(self.parameter.partition("{}")[0]) > text.rfind(self.parameter_end)

    def rule(self, rules: Rules, tool: Tool) -> str:
        if tool.strict:
            arguments = " ".join(self._strict_arguments(rules, tool))
        else:
            before, after = map(rules.literal, self.parameter.split("{}"))
            value = rules.text_through(self.parameter_end)
            arguments = rf'({before} /[^<>"\n]+/ {after} {value} "\n")*'
        head = rules.literal(f"{self.padding}{self.function.format(tool.name)}\n")
        return f"{head} {arguments} {rules.literal(self.function_end + self.padding)}"

    def _strict_arguments(self, rules: Rules, tool: Tool) -> Iterator[str]:
        schema = tool.parameters
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if (
            schema.keys() - _TAGGABLE
            or _INNER_REFERENCE.search(json.dumps(schema))
            or not isinstance(properties, dict)
            or not all(isinstance(own, dict) for own in properties.values())
            or not all(re.fullmatch(r'[^<>"\n]+', key) for key in properties)
            or not isinstance(required, list)
            or not all(isinstance(key, str) and key in properties for key in required)
        ):
            raise RequestError(
                f"The parameters of {tool.name} cannot be enforced. This model writes each "
                "argument apart, so give only `properties` with plain names, `required` of "
                "those, and `$defs`."
            )
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        end = self.padding + self.parameter_end
        for key, own in properties.items():
            forms = _alternatives(own, schema)
            if any(map(_is_any_string, forms)):
                value = rules.text_through(self.parameter_end)
            elif words := _words(forms):
                value = f"{rules.choice(word + end for word in words)}"
            else:  # a string with a pattern, say, is quoted
                value = f"{rules.schema(own | definitions)} {rules.literal(end)}"
            opening = rules.literal(self.parameter.format(key) + self.padding)
            yield rf'({opening} {value} "\n")' + ("" if key in required else "?")


def cast(raw: str, tool: Tool, key: str) -> Any:
    """The value that a bare argument stands for, by the tool's schema."""
    properties = tool.parameters.get("properties")
    own = properties.get(key) if isinstance(properties, dict) else None
    forms = _alternatives(own, tool.parameters)
    if raw in _words(forms):
        return raw
    try:
        value = json.loads(_PYTHON_WORDS.get(raw.strip(), raw), parse_constant=int)
    except (ValueError, RecursionError):
        return raw
    if isinstance(value, str):
        return raw if any(map(_is_any_string, forms)) else value
    return value if any(_allows(form, _JSON_TYPES[type(value)]) for form in forms) else raw


def _opening(tag: str, text: str) -> tuple[str, str]:
    """The name in the tag that the text starts with, if it does; and the text after the tag."""
    before, after = tag.split("{}")
    name, closed, rest = text.removeprefix(before).partition(after)
    return (name, rest) if closed and text.startswith(before) else ("", text)


def _alternatives(schema: object, root: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Plain unions and references, taken apart. A value that fits one of these fits the schema."""
    forms, waiting = [], [schema]
    for _ in range(_MOST_FORMS):
        if not waiting:
            break
        given = waiting.pop()
        form = (
            {k: v for k, v in given.items() if k not in _NOTES} if isinstance(given, dict) else {}
        )
        if form.keys() == {"anyOf"} and isinstance(form["anyOf"], list):
            waiting += form["anyOf"]
        elif form.keys() == {"$ref"} and (target := _definition(form["$ref"], root)):
            waiting.append(target)
        else:
            forms.append(form)
    return forms


def _definition(reference: object, root: Mapping[str, Any]) -> Any:
    for key in _DEFINITIONS:
        known, name = root.get(key), str(reference).removeprefix(f"#/{key}/")
        if isinstance(known, dict) and name in known and name != reference:
            return known[name]
    return None


def _allows(form: Mapping[str, Any], types: set[str]) -> bool:
    given = form.get("type", list(types))
    return any(name in (given if isinstance(given, list) else [given]) for name in types)


def _is_any_string(form: Mapping[str, Any]) -> bool:
    return form.keys() <= {"type"} and _allows(form, {"string"})


def _words(forms: list[dict[str, Any]]) -> list[str]:
    """The strings to choose from, if the schema is no more than such a list."""
    if len(forms) != 1 or forms[0].keys() - {"type"} != {"enum"}:
        return []
    words = forms[0]["enum"]
    fits = isinstance(words, list) and all(isinstance(word, str) for word in words)
    return list(words) if fits and _allows(forms[0], {"string"}) else []
