"""`structured_outputs`: the form that a reply must have."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from paceline.errors import RequestError
from paceline.text.limits import bounded_json, check_length
from paceline.text.rules import Rules


class Structure(BaseModel):
    """Exactly one field is set."""

    model_config = ConfigDict(frozen=True, extra="forbid", serialize_by_alias=True)

    json_schema: Annotated[dict[str, Any] | None, Field(alias="json")] = None
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None  # Lark or GBNF

    @model_validator(mode="before")
    @classmethod
    def _not_a_bare_schema(cls, given: object) -> object:
        if isinstance(given, dict) and given.keys() & {"type", "properties"}:
            raise ValueError('a schema goes under a key, as in {"json": schema}')
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _within_limits(cls, value: object) -> object:
        bounded_json(value)
        return value

    @field_validator("json_schema", mode="before")
    @classmethod
    def _read_text(cls, schema: object) -> object:
        if not isinstance(schema, str):
            return schema
        check_length(len(schema))
        try:
            return json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not valid JSON ({error})") from None

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self

    def rule(self, rules: Rules) -> str:
        from llguidance import gbnf_to_lark, regex_to_lark

        if self.regex is not None:
            return rules.lark(
                f"start: /{regex_to_lark(self.regex, 'dw')}/" if self.regex else 'start: ""'
            )
        if self.choice is not None:
            return rules.choice(self.choice)
        if self.grammar is None:
            return rules.schema(
                {"type": "object"} if self.json_schema is None else self.json_schema
            )
        try:
            return rules.lark(gbnf_to_lark.any_to_lark(self.grammar))
        except Exception as error:  # the library raises nothing narrower
            raise RequestError(
                f"The grammar is neither Lark, with a `start:` rule, nor GBNF "
                f"({str(error)[:300]}). Correct it."
            ) from error
