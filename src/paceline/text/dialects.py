"""How each family of models frames its reasoning, its answer and its tool calls.

A dialect reads a reply, and writes the grammar of the replies that a request allows. The two
stand together here because they must agree.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

from paceline.errors import RequestError
from paceline.text.calls import JsonCalls, TaggedCalls
from paceline.text.markers import Markers
from paceline.text.reply import SPACE, Reading, Scanner
from paceline.text.rules import Rules
from paceline.text.tokenizer import Tokenizer
from paceline.text.tools import ChatSettings, Tool

Thinking = Literal["begun", "possible", "over"]  # where the prompt leaves the reply

THINK = ("<think>", "</think>")


class Turn(NamedTuple):
    """What one reply may hold."""

    chat: ChatSettings
    thinking: Thinking


class Dialect(ABC):
    spellings: ClassVar[tuple[str, ...]] = ()  # of the markers that may be control tokens
    openings: ClassVar[tuple[str, ...]] = ("<think>",)  # by which a response template is known
    calls_tools: ClassVar[bool] = True

    def __init__(self, tokenizer: Tokenizer, think: tuple[str, str] = THINK) -> None:
        self.markers = Markers(tokenizer, (*think, *self.spellings))
        self.think, self.think_end = map(self.markers.mark, think)

    @classmethod
    def opens(cls, opening: str) -> bool:
        """Whether the field of a response template that starts so is one that this reads."""
        return any(known in opening for known in cls.openings)

    def thinking(self, prompt: list[int]) -> Thinking:
        tail = self.markers.tail(prompt).rstrip(SPACE)
        if tail.endswith(self.think.rstrip(SPACE)):
            return "begun"
        return "over" if tail.endswith(self.think_end.rstrip(SPACE)) else "possible"

    def read(self, reply: Scanner, turn: Turn) -> Reading[None]:
        possible = turn.thinking == "possible"
        if turn.thinking == "begun" or (possible and (yield from reply.accept(self.think))):
            yield from reply.skip("\n")
            yield from reply.until(self.think_end, reply.reasoning, trim=True)
            yield from reply.skip("\n")
        if turn.chat.tools:
            yield from self.read_calls(reply, turn.chat.tools)
        yield from reply.rest(reply.content)

    def rule(self, rules: Rules, turn: Turn, answer: str | None) -> str:
        """`answer` is the rule of the content, unless that is free."""
        thought = rf"{rules.text_through(self.think_end)} /\n{{1,2}}/?"
        start = {
            "begun": thought,
            "possible": f"({rules.literal(self.think)} {thought})?",
            "over": "",
        }[turn.thinking]
        if turn.chat.tools or answer is None:
            answer = rules.one_of(self.endings(rules, turn.chat, answer))
        return f"{start} {answer}"

    @abstractmethod
    def read_calls(self, reply: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        """Reads on from the end of the reasoning, for as long as a call may come."""

    @abstractmethod
    def endings(self, rules: Rules, chat: ChatSettings, answer: str | None) -> list[str]:
        """What may follow the reasoning."""


class Hermes(Dialect):
    """Qwen2.5, Qwen3, and every model whose template knows no tools."""

    spellings = ("<tool_call>", "</tool_call>")
    openings = ("<think>", "<tool_call>")
    syntax: ClassVar[JsonCalls | TaggedCalls] = JsonCalls("arguments", padding="\n")

    def read_calls(self, reply: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        opening, closing = map(self.markers.mark, self.spellings)
        while (yield from reply.until(opening, reply.content, trim=True)):
            before, body = reply.trimmed + opening, list[str]()
            while closed := (yield from reply.until(closing, body)):
                if not self.syntax.ends_in_a_value("".join(body)):
                    break
                body.append(closing)
            if calls := self.syntax.read(self.markers.unmark("".join(body)), tools):
                reply.add_calls(calls)
                space = yield from reply.skip(SPACE)
                if reply.unread and any(reply.content):  # it parts two stretches of content
                    reply.unread = space + reply.unread
            else:
                reply.content += [before, *body, closing if closed else ""]

    def endings(self, rules: Rules, chat: ChatSettings, answer: str | None) -> list[str]:
        opening, closing = map(self.markers.mark, self.spellings)
        if not chat.tools:
            return [rules.text_without(opening)]
        each = rules.one_of(self.syntax.rule(rules, tool) for tool in chat.tools.values())
        start, calls = rules.literal(opening), f"{each} {rules.literal(closing)}"
        if chat.several:
            calls += rf' ("\n" {start} {calls})* "\n"?'
        if chat.must_call:
            return [f"{start} {calls}"]
        if answer:
            return [answer, f"{start} {calls}"]
        return [rules.text(), f"{rules.text_through(opening)} {calls}"]


class QwenXml(Hermes):
    """Qwen3.5 and later, and Qwen3-Coder."""

    syntax = TaggedCalls("<function={}>", "</function>", "<parameter={}>", "</parameter>", "\n")


class Llama(Dialect):
    """Llama 3: a call is the whole reply, and has no marker."""

    spellings = ("<|python_tag|>",)
    syntax = JsonCalls("parameters")

    def read_calls(self, reply: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from reply.accept(self.markers.mark(*self.spellings))
        text = [(yield from reply.skip(SPACE))]
        if reply.unread.startswith("{"):
            yield from reply.rest(text)
        calls = self.syntax.read(self.markers.unmark("".join(text)), tools)
        reply.add_calls(calls)
        reply.content += [] if calls else text

    def endings(self, rules: Rules, chat: ChatSettings, answer: str | None) -> list[str]:
        text = rules.text_not_starting(map(self.syntax.head, chat.offered))
        if not chat.tools:
            return [text]
        if answer and not chat.must_call:
            raise RequestError(
                "This model's tool calls are bare JSON, which cannot be told from structured "
                "output. Set tool_choice to 'none' or 'required', or leave one of the two out."
            )
        each = rules.one_of(self.syntax.rule(rules, tool) for tool in chat.tools.values())
        call = f"({rules.literal(self.markers.mark(*self.spellings))})? {each}"
        return [call] if chat.must_call else [call, text]


class Muse(Dialect):
    """Muse-Glimmer: a reply is a row of messages, each to the model itself, the user or a tool."""

    spellings = ("<|start|>", "<|message|>", "<|eom|>")
    openings = ("to=", "<atem:invoke")
    syntax = TaggedCalls(
        '<atem:invoke name="{}">',
        "</atem:invoke>",
        '<atem:parameter name="{}">',
        "</atem:parameter>",
    )
    block = ("<atem:function_calls>", "</atem:function_calls>")

    def read(self, reply: Scanner, turn: Turn) -> Reading[None]:
        yield from self.read_calls(reply, turn.chat.tools)
        yield from reply.rest(reply.content)

    def read_calls(self, reply: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        start, message, end = map(self.markers.mark, self.spellings)
        while True:
            recipient: list[str] = []
            if (yield from reply.accept("to=")):
                if not (yield from reply.until(message, recipient)):
                    reply.content += ["to=", *recipient]
            elif not (yield from reply.accept(message)):
                return
            if "".join(recipient) == "self":
                yield from reply.until(end, reply.reasoning)
            elif "".join(recipient) in ("", "user", "commentary"):
                yield from reply.until(end, reply.content)
            else:
                body: list[str] = []
                yield from reply.until(end, body)
                text = self.markers.unmark("".join(body)).strip(SPACE)
                text = text.removeprefix(self.block[0]).removesuffix(self.block[1])
                calls = self.syntax.read(text, tools)
                reply.add_calls(calls)
                reply.content += [] if calls else body
            yield from reply.accept(start + "assistant")

    def rule(self, rules: Rules, turn: Turn, answer: str | None) -> str:
        endings = rules.one_of(self.endings(rules, turn.chat, answer))
        return f"({self._aside(rules, 'self')})* {endings}"

    def endings(self, rules: Rules, chat: ChatSettings, answer: str | None) -> list[str]:
        said = f"{self._to(rules, 'user')} {answer or rules.text()}"
        if not chat.tools:
            return [said]
        invokes = {name: rf'{self.syntax.rule(rules, t)} "\n"' for name, t in chat.tools.items()}
        more = f"{rules.one_of(invokes.values())}*" if chat.several else ""
        opening, closing = rules.literal(self.block[0] + "\n"), rules.literal(self.block[1])
        calls = rules.one_of(
            f"{self._to(rules, name)} {opening} {invoke} {more} {closing}"
            for name, invoke in invokes.items()
        )
        if chat.several:
            calls += f" ({rules.literal(self.markers.mark('<|eom|><|start|>assistant'))} {calls})*"
        if chat.must_call:
            return [calls]
        if answer:
            return [said, calls]
        remark = rules.one_of(self._aside(rules, to) for to in ("user", "commentary"))
        return [said, f"{remark}? {calls}"]

    def _to(self, rules: Rules, recipient: str) -> str:
        return rules.literal(f" to={recipient}{self.markers.mark('<|message|>')}")

    def _aside(self, rules: Rules, recipient: str) -> str:
        """A message that another follows."""
        start, _, end = map(self.markers.mark, self.spellings)
        text, after = rules.text_through(end), rules.literal(start + "assistant")
        return f"{self._to(rules, recipient)} {text} {after}"


class Unknown(Dialect):
    """The template describes tools, but asks for calls in a format that is none of the above."""

    calls_tools = False

    def read_calls(self, reply: Scanner, tools: Mapping[str, Tool]) -> Reading[None]:
        yield from ()

    def endings(self, rules: Rules, chat: ChatSettings, answer: str | None) -> list[str]:
        return [answer or rules.text()]


def recognise(template: str, knows_tools: bool) -> type[Dialect]:
    """By what the chat template writes, since fine-tunes keep that and not a model's name."""
    if "<atem:invoke" in template:
        return Muse
    if not knows_tools:
        return Hermes
    if "<tool_call>" in template and "<parameter=" in template:
        return QwenXml
    if "<tool_call>" in template and "<arg_key>" not in template:
        return Hermes
    return Llama if "<|start_header_id|>" in template else Unknown
