"""Shapes chunks as OpenAI's replies. A whole reply is one whose only chunk holds everything."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from paceline.outputs import Chunk, Stats, ToolCall
from paceline.server.logprobs import ChatLogprobs, TextLogprobs
from paceline.server.orders import Order
from paceline.text.tokenizer import Tokenizer


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    streamed_object: ClassVar[str]

    def __init__(self, order: Order, model: str, tokenizer: Tokenizer) -> None:
        self.order, self.fields, self.tokenizer = order, order.fields, tokenizer
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(16)}",
            "object": self.streamed_object if self.fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._logprobs: dict[int, ChatLogprobs | TextLogprobs] = {}
        self._begun: set[int] = set()
        self._tokens = 0
        self._stats: dict[int, Stats] = {}

    def whole(self, chunks: Mapping[int, Chunk]) -> dict[str, Any]:
        choices = [self._choice(index, chunks[index]) for index in sorted(chunks)]
        return {**self._head, "choices": choices, "usage": self._usage()}

    def opening_events(self) -> list[dict[str, Any]]:
        return []

    def events(self, index: int, chunk: Chunk) -> list[dict[str, Any]]:
        return [self._event(index, chunk)]

    def usage_event(self) -> dict[str, Any]:
        return {**self._head, "choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, index: int, chunk: Chunk, first: bool) -> dict[str, Any]: ...

    @abstractmethod
    def _new_logprobs(self, index: int) -> ChatLogprobs | TextLogprobs: ...

    def _event(self, index: int, chunk: Chunk) -> dict[str, Any]:
        event = {**self._head, "choices": [self._choice(index, chunk)]}
        if (options := self.fields.stream_options).include_usage:
            event["usage"] = self._usage() if options.continuous_usage_stats else None
        return event

    def _choice(self, index: int, chunk: Chunk) -> dict[str, Any]:
        fields, end = self.fields, chunk.completion
        if first := index not in self._begun:
            self._begun.add(index)
            if fields.alternatives is not None:
                self._logprobs[index] = self._new_logprobs(index)
        self._tokens += len(chunk.token_ids)
        choice = {
            "index": index,
            **self._content(index, chunk, first),
            "logprobs": self._logprobs[index].of(chunk) if self._logprobs else None,
            "finish_reason": end and end.finish_reason,
        }
        if fields.return_token_ids:
            choice["token_ids"] = chunk.token_ids
        if fields.return_token_sources:
            pairs = zip(chunk.pieces, chunk.sources, strict=True)
            choice["tokens"] = [{"text": piece, "source": source} for piece, source in pairs]
        if end:
            self._stats[index] = end.stats
            choice["stats"] = vars(end.stats)
        return choice

    def _usage(self) -> dict[str, Any]:
        """A prompt counts once, however many choices it has."""
        n, stats = self.fields.n, self._stats
        prompt = sum(sequence.prompt_length for sequence in self.order.sequences[::n])
        parsers = (self.order.sequences[index].parser for index in stats)
        accepted = sum(each.accepted for each in stats.values())
        drafted = sum(each.drafted for each in stats.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "prompt_tokens_details": {
                "cached_tokens": sum(stats[i].cached_tokens for i in stats if i % n == 0)
            },
            "completion_tokens_details": {
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": drafted - accepted,
                "reasoning_tokens": sum(parser.reasoning_tokens for parser in parsers if parser),
            },
        }


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    streamed_object = "chat.completion.chunk"

    def opening_events(self) -> list[dict[str, Any]]:
        """Each choice's role, alone and in order. The official client's helper relies on that."""
        return [self._event(index, Chunk("", [])) for index in range(self.fields.n)]

    def events(self, index: int, chunk: Chunk) -> list[dict[str, Any]]:
        """The finish is alone too, or that helper never reports a last call as done."""
        if not chunk.completion:
            return [self._event(index, chunk)]
        parts = replace(chunk, completion=None), Chunk("", [], chunk.completion)
        return [self._event(index, part) for part in parts]

    def _content(self, index: int, chunk: Chunk, first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": ""} if first else {}
        if chunk.content:
            message["content"] = chunk.content
        if chunk.reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message["tool_calls"] = [self._tool_call(call) for call in chunk.tool_calls]
        if self.fields.stream:
            return {"delta": message}
        if chunk.tool_calls and not chunk.content:
            message["content"] = None
        return {"message": message}

    def _new_logprobs(self, index: int) -> ChatLogprobs:
        return ChatLogprobs(self.tokenizer, self.fields.alternatives or 0)

    def _tool_call(self, call: ToolCall) -> dict[str, Any]:
        shaped = {
            "id": f"call_{secrets.token_hex(12)}",
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }
        return {"index": call.index, **shaped} if self.fields.stream else shaped


class TextReply(Reply):
    id_prefix = "cmpl"
    whole_object = streamed_object = "text_completion"

    def _content(self, index: int, chunk: Chunk, first: bool) -> dict[str, Any]:
        return {"text": ((first and self._echo(index)) or "") + chunk.text}

    def _new_logprobs(self, index: int) -> TextLogprobs:
        return TextLogprobs(self.tokenizer, self.order.sequences[index], self._echo(index))

    def _echo(self, index: int) -> str | None:
        return self.order.echoes[index // self.fields.n] if self.order.echoes else None
