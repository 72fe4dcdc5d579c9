"""The `LLM` facade: loads a model, and runs requests on its engine."""

import copy
import os
from collections.abc import Generator, Iterator, Mapping
from collections.abc import Sequence as Items
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

from paceline.engine.sequence import Sequence
from paceline.errors import RequestError
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.opening import open_loader
from paceline.loading.options import Options
from paceline.outputs import Chunk, Completion
from paceline.requests import Conversation, Prompt, Requests, is_token_type, listed
from paceline.sampling.params import SamplingParams
from paceline.text.tools import ChatSettings, ToolChoice, Tools

Params: TypeAlias = SamplingParams | Items[SamplingParams] | None


class LLM:
    """A loaded model. Calls from several threads are safe, and share its steps."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        draft: str | os.PathLike[str] = "auto",
        quantization: str | None = None,
        device: str = "auto",
        speculative_config: Mapping[str, Any] | None = None,
        tensor_parallel_size: int = 1,
        max_model_len: int | None = None,
        threads: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        backend: str = "auto",
        max_num_seqs: int = 32,
    ) -> None:
        options = Options.check(
            model=_path_as_text(model),
            draft=_path_as_text(draft),
            quantization=quantization,
            device=device,
            speculative_config=_settings(speculative_config),
            tensor_parallel_size=tensor_parallel_size,
            max_model_len=max_model_len,
            threads=threads,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            backend=backend,
            max_num_seqs=max_num_seqs,
        )
        self.loader = open_loader(options)
        self.tokenizer = self.loader.tokenizer
        # For a caller that drives `engine` itself.
        self.requests = Requests(
            self.loader.checkpoint, self.tokenizer, self.loader.config.vocab_size
        )
        self._start(self.loader.choice)

    def generate(self, prompts: Prompt | Items[Prompt], params: Params = None) -> list[Completion]:
        """Continues each text or list of token ids as it stands, with no chat template."""
        given = _as_list(prompts, "prompts")
        if isinstance(given, str) or (given and is_token_type(type(given[0]))):
            given = [given]
        return self._complete(list(map(self.requests.encode, given)), params)

    def chat(
        self,
        messages: Conversation | Items[Conversation],
        params: Params = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        **template_arguments: Any,
    ) -> list[Completion]:
        """Answers one conversation, or each of several."""
        _check_keywords(template_arguments)
        chat = ChatSettings(tools, tool_choice, parallel_tool_calls)
        given = _as_list(messages, "messages")
        several = given and all(isinstance(item, list | tuple) for item in given)
        prompts = [
            self.requests.encode_chat(conversation, tools, **template_arguments)
            for conversation in (given if several else [given])
        ]
        return self._complete(prompts, params, chat)

    def stream(
        self,
        prompt: Conversation | Prompt,
        params: SamplingParams | None = None,
        *,
        tools: Tools | None = None,
        tool_choice: ToolChoice | None = None,
        parallel_tool_calls: bool = True,
        **template_arguments: Any,
    ) -> Generator[Chunk, None, None]:
        """One reply, a round at a time. Closing the iterator cancels it."""
        _check_keywords(template_arguments)
        chat = ChatSettings(tools, tool_choice, parallel_tool_calls)
        given, now = _as_list(prompt, "prompt"), self.engine.clock()
        if given and isinstance(given[0], Mapping):
            tokens = self.requests.encode_chat(given, tools, **template_arguments)
            return self._chunks(self.requests.sequence(tokens, params, chat=chat), now)
        if tools:
            raise RequestError("Tools need a conversation. Give messages instead of raw text.")
        if template_arguments:
            raise RequestError(
                f"{min(template_arguments)} would go to the chat template, which raw text skips. "
                "Give messages, or leave it out."
            )
        return self._chunks(self.requests.sequence(self.requests.encode(given), params), now)

    def without_draft(self) -> Self:
        """The same loaded weights, decoding plainly, with a cache of its own."""
        plain = copy.copy(self)
        plain._start(DraftChoice(None, lookup=False))
        return plain

    def reset_prefix_cache(self) -> None:
        with self.engine.turns.take():
            self.engine.pool.clear()

    def _start(self, choice: DraftChoice) -> None:
        self.engine, self.max_model_len = self.loader.engine(choice)
        self.requests = self.requests.with_context(self.max_model_len)
        self.description = self.loader.describe(choice)

    @contextmanager
    def _running(self, sequences: Items[Sequence], submitted_at: float) -> Iterator[None]:
        try:
            with self.engine.turns.take():
                for sequence in sequences:
                    self.engine.add(sequence, submitted_at)
            yield
        finally:
            for sequence in sequences:
                self.engine.cancel(sequence)

    def _complete(
        self, prompts: list[list[int]], params: Params, chat: ChatSettings | None = None
    ) -> list[Completion]:
        each: Any = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        now = self.engine.clock()
        sequences = [
            self.requests.sequence(prompt, own, chat=chat)
            for prompt, own in zip(prompts, each, strict=True)
        ]
        with self._running(sequences, now):
            return list(map(self._completion, sequences))

    def _completion(self, sequence: Sequence) -> Completion:
        while True:
            with self.engine.turns.take():  # one for each step, so that other threads can join
                if sequence.finished:
                    return sequence.completion()
                self.engine.step()

    def _chunks(self, sequence: Sequence, submitted_at: float) -> Generator[Chunk, None, None]:
        with self._running([sequence], submitted_at):
            while True:
                with self.engine.turns.take():
                    if not sequence.has_news:
                        self.engine.step()
                    if not sequence.has_news:
                        continue
                    chunk = sequence.read()
                yield chunk
                if chunk.completion:
                    return


def _check_keywords(template_arguments: Mapping[str, Any]) -> None:
    """A template ignores what it does not know, so a misplaced setting would vanish."""
    for name in template_arguments:
        if name == "sampling_params" or name in SamplingParams.model_fields:
            raise RequestError(
                f"{name} is not an argument here. Give params=SamplingParams(max_tokens=..., ...)."
            )


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _settings(config: object) -> object:
    """A key that is None is unset."""
    if isinstance(config, Mapping):
        return {key: _path_as_text(value) for key, value in config.items() if value is not None}
    return {} if config is None else config


def _as_list(given: Any, name: str) -> Any:
    """Text stays as it is."""
    items = given if isinstance(given, str) else listed(given)
    if items is None:
        raise RequestError(f"{name} should be text or a list, not {type(given).__name__}.")
    return items
