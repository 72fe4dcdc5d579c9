"""Turns text and conversations into sequences for the engine. Any thread may, at any time."""

import copy
import functools
import hashlib
import secrets
import threading
from collections.abc import Callable, Iterable, Mapping, Set
from collections.abc import Sequence as Items
from numbers import Integral
from typing import TYPE_CHECKING, Any, Generic, Self, TypeAlias, TypeVar

from paceline.checkpoint.source import Checkpoint
from paceline.engine.sequence import Sequence
from paceline.errors import CheckpointError, RequestError
from paceline.models.config import text_settings
from paceline.sampling.grammar import Grammar
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import Sampler
from paceline.text.formats import ReplyFormat
from paceline.text.reply import ReplyParser
from paceline.text.rules import Rules
from paceline.text.stream import TextStream
from paceline.text.tokenizer import Tokenizer
from paceline.text.tools import ChatSettings, Tools

if TYPE_CHECKING:
    from paceline.sampling.compiler import GrammarCompiler

Conversation: TypeAlias = Items[Mapping[str, Any]]
Prompt: TypeAlias = str | Items[int]
T = TypeVar("T")

_LONGEST_TOKEN = 256  # characters; text longer than a context of these is refused unread


class ContextLengthError(RequestError):
    """The prompt leaves no room for a reply."""


class _Once(Generic[T]):
    """Made on first use, by whichever thread comes first."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make, self._lock = functools.cache(make), threading.Lock()

    def get(self) -> T:
        with self._lock:
            return self._make()


class Requests:
    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.tokenizer, self.vocab_size = tokenizer, vocab_size
        generation = checkpoint.read_json("generation_config.json")
        self.defaults = SamplingParams.of_model(generation, checkpoint.name)
        named = {*_end_tokens(checkpoint, generation), tokenizer.eos_token_id}
        self.end_tokens = {t for t in named if t is not None and 0 <= t < vocab_size}
        self.max_model_len = 0  # known once an engine's memory is planned
        self._format = _Once(lambda: ReplyFormat(tokenizer))
        self._compiler = _Once(self._make_compiler)

    def with_context(self, max_model_len: int) -> Self:
        """A twin for one engine, which shares all else."""
        twin = copy.copy(self)
        twin.max_model_len = max_model_len
        return twin

    def encode(self, prompt: Prompt) -> list[int]:
        """Text as it stands, with no chat template. Token ids are passed through."""
        if isinstance(prompt, str):
            self._check_text_length(len(prompt))
            return self.tokenizer.encode(prompt)
        tokens = listed(prompt)
        if tokens is None or not all(map(is_token_type, set(map(type, tokens)))):
            raise RequestError(
                "A prompt should be text or a list of token ids. For messages, use `chat`."
            )
        return list(map(int, tokens))

    def encode_chat(
        self, messages: Conversation, /, tools: Tools | None = None, **template_arguments: Any
    ) -> list[int]:
        """A conversation, up to the start of the assistant's reply."""
        try:
            self._check_text_length(_characters((messages, tools, template_arguments)))
            return self.tokenizer.encode_chat(messages, tools=tools, **template_arguments)
        except RecursionError:
            raise RequestError("The conversation is nested too deeply. Flatten it.") from None

    def sequence(
        self,
        prompt_ids: list[int],
        params: SamplingParams | None = None,
        choice: int = 0,
        chat: ChatSettings | None = None,
        speculate: bool = True,
    ) -> Sequence:
        """For `engine.add`. Each `choice` of one seed draws another reply.

        With `chat`, the reply is parsed, and held to its tools.
        """
        return self.sequences([prompt_ids], params, [choice], chat, speculate)[0]

    def sequences(
        self,
        prompts: Iterable[list[int]],
        params: SamplingParams | None,
        choices: Items[int],
        chat: ChatSettings | None,
        speculate: bool,
    ) -> list[Sequence]:
        """Each of the choices for each prompt in turn. What they share is worked out once."""
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"params should be a SamplingParams, not {type(params).__name__}.")
        params = (params or SamplingParams()).over(self.defaults)
        params.check_vocabulary(self.vocab_size)
        salt = _cache_salt(params)
        sequences: list[Sequence] = []
        for prompt in prompts:
            self._check_prompt(prompt)
            if chat or not sequences:  # only a chat's grammar depends on its prompt
                new_parser, grammar = self._frame(prompt, params, chat)
            room = self.max_model_len - len(prompt)
            limit = min(params.max_tokens or room, room)
            for choice in choices:
                sampler = self._sampler(params, prompt, choice, grammar)
                text = TextStream(self.tokenizer, prompt, params.stop)
                parser = new_parser() if new_parser else None
                sequence = Sequence(prompt, sampler, text, limit, parser, speculate, salt)
                sequences.append(sequence)
        return sequences

    def _sampler(
        self, params: SamplingParams, prompt: list[int], choice: int, grammar: Grammar | None
    ) -> Sampler:
        sampler = Sampler(params, prompt, self.end_tokens, choice, grammar and grammar.fork())
        if params.min_tokens and len(sampler.end_tokens) == self.vocab_size:
            raise RequestError(
                "Every token is a stop token, so min_tokens leaves none to choose. "
                "Shorten stop_token_ids, or leave min_tokens out."
            )
        return sampler

    def _frame(
        self, prompt: list[int], params: SamplingParams, chat: ChatSettings | None
    ) -> tuple[Callable[[], ReplyParser] | None, Grammar | None]:
        rules = self._format.get().rules() if chat else Rules()
        new_parser = None
        start = params.structured_outputs.rule(rules) if params.structured_outputs else None
        if chat:
            new_parser, start = self._format.get().frame(prompt, chat, rules, start)
        return new_parser, self._compiler.get().start(rules.grammar(start)) if start else None

    def _make_compiler(self) -> "GrammarCompiler":
        from paceline.sampling.compiler import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.vocab_size, self.end_tokens)

    def _check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if len(prompt) >= self.max_model_len:
            raise self._too_long(f"{len(prompt)} tokens")
        if (stray := min(prompt)) < 0 or (stray := max(prompt)) >= self.vocab_size:
            raise RequestError(
                f"The prompt has the token {stray}, but this model's are 0 to "
                f"{self.vocab_size - 1}."
            )

    def _check_text_length(self, characters: int) -> None:
        if characters > _LONGEST_TOKEN * self.max_model_len:
            raise self._too_long(f"{characters} characters")

    def _too_long(self, size: str) -> ContextLengthError:
        """Clients of the API look for its first words, to know that they should trim."""
        return ContextLengthError(
            f"This model's maximum context length is {self.max_model_len} tokens, and the prompt "
            f"has {size}, which leaves no room for a reply. Shorten it, or raise max_model_len if "
            "the model and the memory allow more."
        )


def _cache_salt(params: SamplingParams) -> bytes:
    if not params.cache_prompt:
        return secrets.token_bytes()
    salt = (params.cache_salt or "").encode(errors="surrogatepass")
    return hashlib.sha256(salt).digest()


def _end_tokens(checkpoint: Checkpoint, generation: Mapping[str, Any]) -> list[int]:
    configs = generation, checkpoint.config, text_settings(checkpoint.config)
    settings = (config.get("eos_token_id") for config in configs)
    given: Any = next((setting for setting in settings if setting is not None), [])
    tokens = given if isinstance(given, list) else [given]
    if not all(type(token) is int for token in tokens):
        raise CheckpointError(
            f"{checkpoint.name}: eos_token_id is {given!r}, but should be a token id or a list "
            "of them."
        )
    return tokens


def _characters(value: object) -> int:
    """About `len(str(value))`, which would hold the GIL from start to end."""
    if isinstance(value, Mapping):
        value = [*value, *value.values()]
    if isinstance(value, list | tuple):
        return len(value) + sum(map(_characters, value))
    return len(str(value))


def is_token_type(kind: type) -> bool:
    return kind is not bool and issubclass(kind, Integral)


def listed(given: Any) -> list[Any] | None:
    """The items of a list, an array or the like; None for anything else."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, bytes | Mapping | Set) or not hasattr(given, "__iter__"):
        return None
    return list(given)
