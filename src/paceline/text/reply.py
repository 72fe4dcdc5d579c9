"""Splits a reply into reasoning, content and tool calls as its tokens come."""

from typing import NamedTuple, Protocol

from paceline.outputs import ToolCall


class Parts(NamedTuple):
    content: str
    reasoning: str
    tool_calls: list[ToolCall]


class ReplyParser(Protocol):
    def read(self) -> Parts: ...

    def whole(self) -> Parts: ...
