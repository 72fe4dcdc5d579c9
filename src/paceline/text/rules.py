"""Writes a grammar in llguidance's Lark, a rule at a time."""

import json
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from paceline.errors import RequestError
from paceline.text.limits import MAX_CHARACTERS
from paceline.text.markers import Markers

# JSON has one layout, that of `json.dumps`. So no model can pad it, and more of it is forced.
# These replace a schema's own options, which could ask for keywords to be ignored.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MOST_CHARACTERS = 8 * MAX_CHARACTERS  # shared definitions are written out for each use
_ANY_TEXT = "/(?s:.*)/"


class Rules:
    """Each method returns an expression. Text is marked, as `Markers` describes."""

    def __init__(self, markers: Markers | None = None) -> None:
        self._tokens = markers.tokens if markers else {}
        self._names: dict[str, str] = {}  # by definition
        self._parts: dict[str, str] = {}  # the names of other grammars, by their JSON
        self._characters = 0

    def literal(self, text: str) -> str:
        items: list[str] = []
        for is_token, run in groupby(text, self._tokens.__contains__):
            if is_token:
                items += [f"<[{self._tokens[sign]}]>" for sign in run]
            else:
                items.append(_quoted("".join(run)))
        return " ".join(items)

    def one_of(self, expressions: Iterable[str]) -> str:
        return self._define("rule", ": " + " | ".join(expressions))

    def choice(self, texts: Iterable[str]) -> str:
        """As one terminal, which costs little however many there are."""
        return self._define("CHOICE", ": " + " | ".join(map(_quoted, texts)))

    def text(self) -> str:
        """Any text. It holds no control token."""
        return self._define("TEXT", f": {_ANY_TEXT}")

    def text_through(self, marker: str) -> str:
        """Any text, up to and with the first marker."""
        if marker in self._tokens:
            return f"{self.text()} {self.literal(marker)}"
        return self._define("through", f"[lazy]: {self.text()} {self.literal(marker)}")

    def text_without(self, marker: str) -> str:
        if marker in self._tokens:
            return self.text()
        return self._text_unless(f"{self.text()} {self.literal(marker)}")

    def text_not_starting(self, starts: Iterable[str]) -> str:
        return self._text_unless(rf"/\s*/ {self.choice(starts)}")

    def schema(self, schema: Mapping[str, Any]) -> str:
        return self._part({"json_schema": {**schema, "x-guidance": _JSON_OPTIONS}})

    def lark(self, text: str) -> str:
        """A whole grammar, with names of its own."""
        return self._part({"lark_grammar": text})

    def grammar(self, start: str) -> str:
        """What llguidance compiles."""
        lines = [f"start: {start}", *(name + body for body, name in self._names.items())]
        parts = [{"name": name, **json.loads(part)} for part, name in self._parts.items()]
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(lines)}, *parts]})

    def _text_unless(self, start: str) -> str:
        return self._define("TEXT", f": {self.text()} & ~({start} {self.text()})")

    def _define(self, kind: str, body: str) -> str:
        return self._names.setdefault(self._counted(body), f"{kind}_{len(self._names)}")

    def _part(self, part: Mapping[str, Any]) -> str:
        name = self._parts.setdefault(self._counted(json.dumps(part)), f"part_{len(self._parts)}")
        return self._define("rule", f": @{name}")

    def _counted(self, text: str) -> str:
        self._characters += len(text)
        if self._characters > _MOST_CHARACTERS:
            raise RequestError(
                f"The grammar would be longer than {_MOST_CHARACTERS:,} characters. Simplify "
                "the schemas, or offer fewer tools."
            )
        return text


def _quoted(text: str) -> str:
    """Lark's strings are JSON's, except that they may not hold a bare DEL."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
