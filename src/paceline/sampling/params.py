"""What a request may set, and the model's defaults for what it leaves unset."""

from collections.abc import Mapping
from typing import Annotated, Any, NoReturn, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictStr,
    ValidationError,
    field_validator,
    model_validator,
)

from paceline.errors import CheckpointError, RequestError, describe
from paceline.sampling.structure import Structure

MAX_STOP_STRINGS = 256
MAX_STOP_LENGTH = 4096
MAX_LOGPROBS = 1024


def _number(value: object) -> object:
    """Pydantic's lax mode would read True and "1" as numbers; its strict mode refuses NumPy's."""
    if isinstance(value, bool | str | bytes):
        raise ValueError(f"it should be a number, not a {type(value).__name__}")
    return value


def _token_key(key: object) -> object:
    """JSON's keys can only be text."""
    if not isinstance(key, str):
        return key
    if not (key.isascii() and key.isdigit()):
        raise ValueError('its keys should be token ids, as in {"42": -5}')
    return int(key)


_NUMBER = BeforeValidator(_number)
_TokenId = Annotated[int, Field(ge=0), _NUMBER]
_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]
_Penalty = Annotated[float, Field(ge=-2, le=2), _NUMBER]
_Bias = Annotated[float, Field(ge=-1e9, le=1e9), _NUMBER]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), _NUMBER]

# What `generation_config.json` may set.
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class SamplingParams(BaseModel):
    """How to choose tokens and when to stop. Unset fields follow the model's own defaults."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Annotated[int, Field(ge=1), _NUMBER] | None = None
    min_tokens: Annotated[int, Field(ge=0), _NUMBER] = 0
    temperature: Annotated[float, Field(ge=0, le=1e6), _NUMBER] | None = None
    top_p: Annotated[float, Field(gt=0, le=1), _NUMBER] | None = None
    top_k: Annotated[int, Field(ge=-1), _NUMBER] | None = None  # 0 and -1 keep every token
    min_p: Annotated[float, Field(ge=0, le=1), _NUMBER] | None = None
    seed: Annotated[int, _NUMBER] | None = None
    stop: Annotated[tuple[_Stop, ...], Field(max_length=MAX_STOP_STRINGS)] = ()
    stop_token_ids: tuple[_TokenId, ...] = ()
    ignore_eos: StrictBool = False
    repetition_penalty: Annotated[float, Field(ge=1e-6, le=1e6), _NUMBER] | None = None
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[Annotated[_TokenId, BeforeValidator(_token_key)], _Bias] = {}
    logprobs: _Alternatives | None = None
    prompt_logprobs: _Alternatives | None = None
    structured_outputs: Structure | None = None
    cache_salt: StrictStr | None = None  # only requests with the same one share cached prompts
    cache_prompt: StrictBool = True  # false computes the prompt afresh

    def __init__(self, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise RequestError(f"Bad sampling settings: {describe(error)}.") from None

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise RequestError(f"SamplingParams cannot be changed. Make a new one with {name} set.")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return (stop,) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens is {self.min_tokens}, but should be at most max_tokens, "
                f"which is {self.max_tokens}"
            )
        return self

    @classmethod
    def of_model(cls, generation_config: Mapping[str, Any], source: str) -> Self:
        """A model's defaults: greedy, unless it sets `do_sample`."""
        fields = {name: generation_config.get(name) for name in _MODEL_DEFAULTS}
        samples = generation_config.get("do_sample")
        if not isinstance(samples, bool | None):
            raise CheckpointError(
                f"{source}, generation_config.json: do_sample is {samples!r}, but should be "
                "true or false."
            )
        if not samples:
            fields["temperature"] = 0.0
        elif fields["temperature"] is None:
            fields["temperature"] = 1.0
        try:
            return cls(**fields)
        except RequestError as error:
            raise CheckpointError(f"{source}, generation_config.json: {error}") from None

    def over(self, defaults: "SamplingParams") -> Self:
        unset = [name for name in _MODEL_DEFAULTS if getattr(self, name) is None]
        return self.model_copy(update={name: getattr(defaults, name) for name in unset})

    def check_vocabulary(self, size: int) -> None:
        for name in ("stop_token_ids", "logit_bias"):
            largest = max(getattr(self, name), default=0)
            if largest >= size:
                raise RequestError(
                    f"{name} has the token {largest}, but this model's are 0 to {size - 1}."
                )
