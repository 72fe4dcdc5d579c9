from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from paceline.errors import describe


class Inner(BaseModel):
    size: int


class Example(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    heat: float = Field(0, ge=0)
    mode: Literal["a", "b"] = "a"
    stop: str | list[str] = ""
    ids: list[int] = []
    inner: Inner | None = None
    names: tuple[str, ...] = ()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"heat": -1}, "heat is -1, but should be greater than or equal to 0"),
        ({"mode": "c"}, "mode is 'c', but should be 'a' or 'b'"),
        ({"stop": 3}, "stop is 3, but should be a valid string or be a valid list"),
        ({"ids": [1, "2"]}, "ids[1] is '2', but should be a valid integer"),
        ({"names": "a"}, "names is 'a', but should be a list"),
        ({"inner": {}}, "inner.size is missing, and is required"),
        ({"inner": 1}, "inner is 1, but should be a dictionary"),
        ({"haet": 1}, "haet is not a known setting: remove it or correct its spelling"),
    ],
)
def test_a_refusal_names_the_setting_its_value_and_what_is_allowed(fields, message):
    with pytest.raises(ValidationError) as caught:
        Example(**fields)
    assert describe(caught.value) == message


def test_every_mistake_is_named_and_long_values_are_cut_short():
    with pytest.raises(ValidationError) as caught:
        Example(heat="x" * 10_000, mode=None)
    message = describe(caught.value)
    assert "heat is" in message
    assert "mode is None" in message
    assert len(message) < 200
