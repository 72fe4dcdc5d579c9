"""Chooses how a model's replies are read, and what frames its grammars."""

import logging
from collections.abc import Callable
from functools import partial

from paceline.errors import RequestError
from paceline.text.declared import DeclaredFormat, openings
from paceline.text.dialects import THINK, Dialect, Turn, Unknown, recognise
from paceline.text.reply import ReplyParser
from paceline.text.rules import Rules
from paceline.text.tokenizer import Tokenizer
from paceline.text.tools import ChatSettings

logger = logging.getLogger("paceline")


class ReplyFormat:
    """One model's. A `response_template` comes first, unless it only restates the dialect."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        template, declared = tokenizer.template_for_tools, tokenizer.response_template
        kind: type[Dialect] = recognise(template.text, template.knows_tools)
        self._declared, think = None, THINK
        if declared is not None and not all(map(kind.opens, openings(declared))):
            self._declared = DeclaredFormat(tokenizer, declared, tokenizer.name)
            kind, think = Unknown, self._declared.think or THINK
        self._dialect, self._name, self._warned = kind(tokenizer, think), tokenizer.name, False
        known = (template.text, tokenizer.control_tokens.values())
        self._thinks = think != THINK or any(think[1] in place for place in known)

    def rules(self) -> Rules:
        return Rules(self._dialect.markers)

    def frame(
        self, prompt: list[int], chat: ChatSettings, rules: Rules, answer: str | None
    ) -> tuple[Callable[[], ReplyParser], str | None]:
        """What makes each reply's parser, and their grammar's first rule if they need one.

        `answer` is the rule of the content, unless that is free.
        """
        dialect, thinking = self._dialect, self._dialect.thinking(prompt)
        if chat.tools and not dialect.calls_tools:
            self._check_unenforced(chat, answer)
        constrained = answer is not None or (bool(chat.offered) and dialect.calls_tools)
        if constrained and thinking == "possible" and not self._thinks:
            thinking = "over"
        turn = Turn(chat, thinking)
        if self._declared and not constrained:
            read = partial(self._declared.read, prompt=prompt, tools=chat.tools)
            return partial(ReplyParser, self._declared.markers, read), None
        new_parser = partial(ReplyParser, dialect.markers, partial(dialect.read, turn=turn))
        return new_parser, dialect.rule(rules, turn, answer) if constrained else None

    def _check_unenforced(self, chat: ChatSettings, answer: str | None) -> None:
        if answer or any(tool.strict for tool in chat.tools.values()):
            raise RequestError(
                f"Paceline has no grammar for the tool calls of {self._name}. Use tool_choice "
                "'auto' or 'none', with no strict tool and no structured output."
            )
        if not (self._declared or self._warned):
            self._warned = True
            logger.warning(
                "The format of %s's tool calls is unknown, so they stay in the content. A "
                "response_template in its tokenizer_config.json would describe it.",
                self._name,
            )
