"""The fields of each endpoint. The library checks messages, tools and sampling values itself."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from paceline.errors import RequestError, describe
from paceline.server.foreign_fields import check_foreign_fields

MAX_CHOICES = 256  # `n` times the number of prompts
MAX_MESSAGES = 16384
MAX_TOP_LOGPROBS = 64
MAX_PROMPT_LOGPROBS = 2**20  # in a response
MAX_TOKEN_SETTINGS = 16384  # entries of `logit_bias`, and of `stop_token_ids`

_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# Without `fail_fast`, a million bad items would make a million complaints.
_Objects = Annotated[list[dict[str, Any]], Field(fail_fast=True, max_length=MAX_MESSAGES)]
_Items = Annotated[list[Any], Field(max_length=MAX_TOKEN_SETTINGS)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True)

    @classmethod
    def check(cls, fields: Any) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RequestError(f"Bad request: {describe(error)}.") from error


class Fields(_Strict):
    """A whole body."""

    model: str | None = None

    @classmethod
    def check(cls, fields: Mapping[str, Any]) -> Self:
        check_foreign_fields(fields, cls.model_fields)
        return super().check(fields)


class AllowedTools(_Strict):
    mode: Literal["auto", "required"]
    tools: _Objects


class AllowedToolsChoice(_Strict):
    allowed_tools: AllowedTools


class StreamOptions(_Strict):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(_Strict):
    definition: dict[str, Any] | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if self.type == "json_schema" and self._definition is None:
            raise ValueError("it needs json_schema.schema")
        if self.type == "text" and self._definition is not None:
            raise ValueError("a schema needs the type json_schema")
        return self

    @property
    def _definition(self) -> dict[str, Any] | None:
        return self.json_schema.definition if self.json_schema else self.definition

    def structured_outputs(self) -> dict[str, Any] | None:
        if self._definition is not None:
            return {"json": self._definition}
        return {"json_object": True} if self.type == "json_object" else None


class SamplingFields(_Strict):
    """Those that go to `SamplingParams` under the same name."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | _Items | None = None
    stop_token_ids: _Items | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[str, Any], Field(max_length=MAX_TOKEN_SETTINGS)] | None = None
    structured_outputs: dict[str, Any] | None = None
    cache_salt: str | None = None
    cache_prompt: bool | None = None


class GenerationFields(Fields, SamplingFields):
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    speculate: bool = True
    return_token_ids: bool = False
    return_token_sources: bool = False

    @property
    def alternatives(self) -> int | None:
        """How many of the likeliest tokens to report with each one; None for no logprobs."""
        raise NotImplementedError


class ConversationFields(Fields):
    """All that the chat template sees."""

    messages: _Objects
    tools: _Objects | None = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    reasoning_effort: _Effort | None = None


class ChatFields(GenerationFields, ConversationFields):
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionFields(GenerationFields):
    prompt: str | list[Any]
    logprobs: _Alternatives | None = None
    echo: bool = False

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (choices := len(self.prompts) * self.n) > MAX_CHOICES:
            raise ValueError(
                f"n times the number of prompts is {choices}, but should be at most {MAX_CHOICES}"
            )
        return self

    @property
    def alternatives(self) -> int | None:
        return self.logprobs

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            return prompt
        return [prompt]


class TokenizeFields(Fields):
    prompt: str


class DetokenizeFields(Fields):
    tokens: Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
