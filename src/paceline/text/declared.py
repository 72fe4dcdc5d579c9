"""Reads replies by a checkpoint's own `response_template`, with transformers' parser.

That parser raises at a malformed call, and drops what it had read. So it only finds where the
calls are, and each is then parsed alone.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from paceline.errors import CheckpointError
from paceline.text.calls import checked_calls
from paceline.text.markers import Markers
from paceline.text.reply import Call, Reading, Scanner
from paceline.text.tokenizer import Tokenizer
from paceline.text.tools import Tool

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = "tool_calls"


class DeclaredFormat:
    def __init__(self, tokenizer: Tokenizer, template: Any, source: str) -> None:
        from transformers.utils.chat_parsing import ResponseParser  # takes a second

        self._parser = ResponseParser
        try:
            ResponseParser(template, prefix="")
        except (ValueError, TypeError) as error:
            raise CheckpointError(
                f"The response_template of {source} is not valid ({error}). Repair it, or "
                "remove it from tokenizer_config.json."
            ) from error
        self._fields = {name: own | {"optional": True} for name, own in template["fields"].items()}
        self._template = template | {"defaults": {}, "fields": self._fields}
        self._finder = self._template | {
            "fields": {name: _verbatim(own, name == _CALLS) for name, own in self._fields.items()}
        }
        written = json.dumps(template, ensure_ascii=False).replace("\\", "")
        self.markers = Markers(
            tokenizer, (each for each in tokenizer.control_tokens.values() if each in written)
        )

    @property
    def think(self) -> tuple[str, str] | None:
        """The markers of reasoning, if they are plain text, as a grammar needs them."""
        own: dict[str, Any] = next(
            (self._fields[name] for name in _REASONING if name in self._fields), {}
        )
        opening, closing = own.get("open"), own.get("close")
        return (opening, closing) if isinstance(opening, str) and isinstance(closing, str) else None

    def read(self, reply: Scanner, prompt: list[int], tools: Mapping[str, Tool]) -> Reading[None]:
        parser = self._parser(self._finder, prefix=self.markers.spell(self.markers.tail(prompt)))
        while True:
            for event in parser.feed(self.markers.spell(reply.take(len(reply.unread)))):
                self._record(reply, event, tools, self._fields.get(_CALLS, {}).get("close"))
            if reply.ended:
                break
            yield
        for event in parser.finalize()[1]:
            self._record(reply, event, tools, None)

    def _record(
        self, reply: Scanner, event: dict[str, Any], tools: Mapping[str, Tool], closing: object
    ) -> None:
        if event["field"] != _CALLS:
            if event["type"] == "region_chunk":
                into = reply.reasoning if event["field"] in _REASONING else reply.content
                into.append(event["text"])
        elif event["type"] == "region_close":
            text = "".join(event["value"]) + (closing if isinstance(closing, str) else "")
            calls = self._calls(text, tools)
            reply.add_calls(calls)
            reply.content += [] if calls else [text]

    def _calls(self, text: str, tools: Mapping[str, Tool]) -> list[Call]:
        schemas: Any = [{"function": tool._asdict()} for tool in tools.values()]
        parser = self._parser(self._template, prefix="", tools=schemas)
        try:
            parser.feed(text)
            found = parser.finalize()[0].get(_CALLS)
        except (ValueError, KeyError, RecursionError):
            return []
        while isinstance(found, list) and len(found) == 1:  # one region may hold a list of calls
            [found] = found
        values = found if isinstance(found, list) else [found]
        return checked_calls(
            [v.get("function", v) if isinstance(v, dict) else v for v in values], tools
        )


def openings(template: Any) -> list[str]:
    """How each field of a response template starts, as text or as a pattern."""
    fields = template.get("fields") if isinstance(template, dict) else None
    if not (isinstance(fields, dict) and all(isinstance(own, dict) for own in fields.values())):
        return [""]
    starts = (own.get("open") or own.get("open_pattern") for own in fields.values())
    return [str(start) for start in starts if start]


def _verbatim(field: Mapping[str, Any], with_opening: bool) -> dict[str, Any]:
    """The same region, whose value is a list of its text."""
    plain = {key: value for key, value in field.items() if key.startswith(("open", "close"))}
    plain |= {"content": "text", "content_args": {"strip": False}, "transform": ["{content}"]}
    if with_opening and (pattern := _opening_pattern(plain)):
        plain.pop("open", None)
        plain |= {
            "open_pattern": f"(?P<opening>{pattern})",
            "transform": ["{opening}", "{content}"],
        }
    return plain


def _opening_pattern(field: Mapping[str, Any]) -> str:
    literals = field.get("open", [])
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return str(field.get("open_pattern", "|".join(map(re.escape, literals))))
