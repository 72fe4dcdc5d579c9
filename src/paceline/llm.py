"""The `LLM` facade: turns text into requests for the engine, and their tokens into text."""

import copy
import dataclasses
import os
from collections.abc import Generator, Iterator, Mapping, Set
from collections.abc import Sequence as Items
from contextlib import contextmanager
from numbers import Integral
from typing import Any, Self, TypeAlias

from paceline.engine.sequence import Sequence
from paceline.errors import CheckpointError, RequestError
from paceline.loading.draft_choice import DraftChoice
from paceline.loading.loader import Loader
from paceline.loading.options import Options
from paceline.outputs import Chunk, Completion
from paceline.sampling.params import SamplingParams
from paceline.sampling.sampler import Sampler
from paceline.text.stream import TextStream

Conversation: TypeAlias = Items[Mapping[str, Any]]
Prompt: TypeAlias = str | Items[int]
Params: TypeAlias = SamplingParams | Items[SamplingParams] | None

_LONGEST_TOKEN = 256  # characters; text longer than a context of these is refused unread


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
        self._loader = Loader(options)
        self.tokenizer = self._loader.tokenizer
        checkpoint = self._loader.checkpoint
        generation = checkpoint.read_json("generation_config.json")
        self._defaults = SamplingParams.of_model(generation, checkpoint.name)
        self._end_tokens = self._find_end_tokens(generation, checkpoint.config)
        self._start(self._loader.choice)

    def generate(self, prompts: Prompt | Items[Prompt], params: Params = None) -> list[Completion]:
        """Continues each text or list of token ids as it stands, with no chat template."""
        prompts = _as_list(prompts, "prompts")
        if isinstance(prompts, str) or (prompts and _is_token(prompts[0])):
            prompts = [prompts]
        return self._complete([self._encode(prompt) for prompt in prompts], params)

    def chat(
        self,
        messages: Conversation | Items[Conversation],
        params: Params = None,
        **template_arguments: Any,
    ) -> list[Completion]:
        """Answers one conversation, or each of several."""
        listed = _as_list(messages, "messages")
        several = listed and all(isinstance(item, list | tuple) for item in listed)
        conversations = listed if several else [listed]
        prompts = [self._encode_chat(each, template_arguments) for each in conversations]
        return self._complete(prompts, params)

    def stream(
        self,
        prompt: Conversation | Prompt,
        params: SamplingParams | None = None,
        **template_arguments: Any,
    ) -> Generator[Chunk, None, None]:
        """One reply, a round at a time. Closing the iterator cancels it."""
        listed = _as_list(prompt, "prompt")
        if listed and isinstance(listed[0], Mapping):
            tokens = self._encode_chat(listed, template_arguments)
        else:
            tokens = self._encode(listed)
        return self._chunks(self._sequence(tokens, params))

    def without_draft(self) -> Self:
        """The same loaded weights, decoding plainly, with a cache of its own."""
        plain = copy.copy(self)
        plain._start(DraftChoice(None, lookup=False))
        return plain

    def reset_prefix_cache(self) -> None:
        with self.engine.turns.take():
            self.engine.pool.trim(0)

    def _start(self, choice: DraftChoice) -> None:
        self.engine, self.max_model_len = self._loader.engine(choice)
        self.description = self._loader.describe(choice)

    def _find_end_tokens(self, *configs: Mapping[str, Any]) -> set[int]:
        settings = (config.get("eos_token_id") for config in configs)
        given: Any = next((setting for setting in settings if setting is not None), [])
        tokens = given if isinstance(given, list) else [given]
        if not all(type(token) is int for token in tokens):
            raise CheckpointError(
                f"{self._loader.checkpoint.name}: eos_token_id is {given!r}, but should be a "
                "token id or a list of them."
            )
        known = range(self._loader.config.vocab_size)
        return {t for t in (*tokens, self.tokenizer.eos_token_id) if t is not None and t in known}

    def _encode(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            self._check_text_length(len(prompt))
            return self.tokenizer.encode(prompt)
        tokens = _listed(prompt)
        if tokens is None or not all(map(_is_token, tokens)):
            raise RequestError(
                "A prompt should be text or a list of token ids. For messages, use `chat`."
            )
        return [int(token) for token in tokens]

    def _encode_chat(self, messages: Any, template_arguments: Mapping[str, Any]) -> list[int]:
        self._check_text_length(len(str(messages)))
        return self.tokenizer.encode_chat(messages, **template_arguments)

    def _check_text_length(self, characters: int) -> None:
        if characters > _LONGEST_TOKEN * self.max_model_len:
            raise RequestError(
                f"The prompt has {characters} characters, far more than the context of "
                f"{self.max_model_len} tokens holds. Shorten it."
            )

    def _sequence(self, prompt: list[int], params: SamplingParams | None) -> Sequence:
        if not isinstance(params, SamplingParams | None):
            raise RequestError(f"params should be a SamplingParams, not {type(params).__name__}.")
        params = (params or SamplingParams()).over(self._defaults)
        vocabulary, room = self._loader.config.vocab_size, self.max_model_len - len(prompt)
        params.check_vocabulary(vocabulary)
        if not prompt:
            raise RequestError("The prompt is empty. Give it at least one token.")
        if room < 1:
            raise RequestError(
                f"The prompt has {len(prompt)} tokens, which leaves no room for a reply in a "
                f"context of {self.max_model_len}. Shorten it, or raise max_model_len."
            )
        if (stray := next((t for t in prompt if not 0 <= t < vocabulary), None)) is not None:
            raise RequestError(
                f"The prompt has the token {stray}, but this model's are 0 to {vocabulary - 1}."
            )
        sampler = Sampler(params, prompt, self._end_tokens)
        if params.min_tokens and len(sampler.end_tokens) == vocabulary:
            raise RequestError(
                "Every token is a stop token, so min_tokens leaves none to choose. "
                "Shorten stop_token_ids, or leave min_tokens out."
            )
        text = TextStream(self.tokenizer, prompt, params.stop)
        max_tokens = min(params.max_tokens or room, room)
        return Sequence(prompt, sampler, text, max_tokens, self.engine.clock())

    @contextmanager
    def _running(self, sequences: Items[Sequence]) -> Iterator[None]:
        try:
            with self.engine.turns.take():
                for sequence in sequences:
                    self.engine.add(sequence)
            yield
        finally:
            for sequence in sequences:
                self.engine.cancel(sequence)

    def _complete(self, prompts: list[list[int]], params: Params) -> list[Completion]:
        each: Any = params if isinstance(params, list | tuple) else [params] * len(prompts)
        if len(each) != len(prompts):
            raise RequestError(f"There are {len(prompts)} prompts, but {len(each)} SamplingParams.")
        sequences = [self._sequence(*pair) for pair in zip(prompts, each, strict=True)]
        with self._running(sequences):
            for sequence in sequences:
                self._step_until(sequence, sequence.max_length)
        return [sequence.completion() for sequence in sequences]

    def _step_until(self, sequence: Sequence, length: int) -> None:
        """A turn for each step, so that other threads' requests can join."""
        while True:
            with self.engine.turns.take():
                if sequence.finished or len(sequence.tokens) >= length:
                    return
                self.engine.step()

    def _chunks(self, sequence: Sequence) -> Generator[Chunk, None, None]:
        read, finished = sequence.prompt_length, False
        with self._running([sequence]):
            while not finished:
                self._step_until(sequence, read + 1)
                with self.engine.turns.take():
                    chunk = Chunk("".join(sequence.unread), sequence.tokens[read:])
                    read, finished = len(sequence.tokens), sequence.finished
                    sequence.unread.clear()
                yield (
                    dataclasses.replace(chunk, completion=sequence.completion())
                    if finished
                    else chunk
                )


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _settings(config: object) -> object:
    """A key that is None is unset."""
    if isinstance(config, Mapping):
        return {key: _path_as_text(value) for key, value in config.items() if value is not None}
    return {} if config is None else config


def _is_token(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _listed(given: Any) -> list[Any] | None:
    """The items of a list, an array or the like; None for anything else."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, bytes | Mapping | Set) or not hasattr(given, "__iter__"):
        return None
    return list(given)


def _as_list(given: Any, name: str) -> Any:
    """Text stays as it is."""
    items = given if isinstance(given, str) else _listed(given)
    if items is None:
        raise RequestError(f"{name} should be text or a list, not {type(given).__name__}.")
    return items
