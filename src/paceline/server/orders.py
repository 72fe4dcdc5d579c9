"""Turns a request's fields into sequences. This tokenizes and compiles, so it runs on a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from paceline.engine.sequence import Sequence
from paceline.llm import LLM
from paceline.requests import ContextLengthError
from paceline.sampling.params import SamplingParams
from paceline.server.errors import ApiError, bad_field
from paceline.server.schemas import (
    MAX_PROMPT_LOGPROBS,
    AllowedToolsChoice,
    ChatFields,
    CompletionFields,
    ConversationFields,
    GenerationFields,
    SamplingFields,
)
from paceline.text.tools import ChatSettings, check_tools


@dataclass(frozen=True)
class Order:
    fields: GenerationFields
    sequences: list[Sequence]  # `n` for the first prompt, then `n` for the next
    echoes: list[str] | None = None  # the text to put before each prompt's replies


def chat_order(llm: LLM, fields: ChatFields) -> Order:
    params, chat, choices = _params(fields), _chat_settings(fields), range(fields.n)
    with _too_long_is("messages"):
        prompt = encode_conversation(llm, fields)
        sequences = llm.requests.sequences([prompt], params, choices, chat, fields.speculate)
    return Order(fields, sequences)


def completion_order(llm: LLM, fields: CompletionFields) -> Order:
    params, choices = _params(fields, fields.logprobs if fields.echo else None), range(fields.n)
    prompts = map(llm.requests.encode, fields.prompts)  # lazily: one bad prompt spares the rest
    with _too_long_is("prompt"):
        sequences = llm.requests.sequences(prompts, params, choices, None, fields.speculate)
    if not fields.echo:
        return Order(fields, sequences)
    if fields.logprobs is not None:
        count = sum(sequence.prompt_length for sequence in sequences) * (1 + fields.logprobs)
        if count > MAX_PROMPT_LOGPROBS:
            raise bad_field(
                "logprobs",
                f"The prompts would have {count} log-probabilities, but the limit is "
                f"{MAX_PROMPT_LOGPROBS}. Lower logprobs, or send fewer prompts at once.",
            )
    texts = [p if isinstance(p, str) else llm.tokenizer.decode(p) for p in fields.prompts]
    return Order(fields, sequences, texts)


def encode_conversation(llm: LLM, fields: ConversationFields) -> list[int]:
    if taken := {"messages", "tools"} & fields.chat_template_kwargs.keys():
        message = f"chat_template_kwargs may not set {min(taken)!r}. Leave it out."
        raise bad_field("chat_template_kwargs", message)

    def encode(effort: str | None) -> list[int]:
        arguments: dict[str, Any] = {"add_generation_prompt": fields.add_generation_prompt}
        if effort:
            arguments |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        arguments |= fields.chat_template_kwargs
        return llm.requests.encode_chat(fields.messages, fields.tools or None, **arguments)

    prompt = encode(fields.reasoning_effort)
    if fields.reasoning_effort not in (None, "none") and prompt == encode("none"):
        raise bad_field(
            "reasoning_effort",
            "reasoning_effort has no effect on this model's chat template. Leave it out.",
        )
    return prompt


def _chat_settings(fields: ChatFields) -> ChatSettings:
    """With `allowed_tools`, the prompt still shows every tool, so that it stays in the cache."""
    tools, choice = fields.tools or [], fields.tool_choice
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        allowed = AllowedToolsChoice.check(choice).allowed_tools
        names = [tool.name for tool in check_tools(allowed.tools)]
        offered = dict(zip((tool.name for tool in check_tools(tools)), tools, strict=True))
        if unknown := [name for name in names if name not in offered]:
            message = f"allowed_tools names {unknown[0]!r}, which is not in tools. Add it there."
            raise bad_field("tool_choice", message)
        tools, choice = [offered[name] for name in names], allowed.mode
    return ChatSettings(tools or None, choice, fields.parallel_tool_calls)


def _params(fields: GenerationFields, prompt_logprobs: int | None = None) -> SamplingParams:
    values = {name: getattr(fields, name) for name in SamplingFields.model_fields}
    values["max_tokens"] = fields.max_completion_tokens or fields.max_tokens
    if fields.top_p == 0:  # OpenAI allows it, and keeps the likeliest token
        values |= {"top_p": 1, "top_k": 1}
    if fields.response_format and (structure := fields.response_format.structured_outputs()):
        if fields.structured_outputs:
            message = "response_format and structured_outputs are both set. Give one."
            raise bad_field("response_format", message)
        values["structured_outputs"] = structure
    return SamplingParams(**values, logprobs=fields.alternatives, prompt_logprobs=prompt_logprobs)


@contextmanager
def _too_long_is(field: str) -> Iterator[None]:
    try:
        yield
    except ContextLengthError as error:
        raise ApiError(400, str(error), "context_length_exceeded", field) from None
