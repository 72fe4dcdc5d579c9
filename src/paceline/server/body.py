"""Reads a request's JSON, within limits on its size and depth."""

import codecs
from typing import Any

from pydantic_core import from_json
from starlette.requests import Request

from paceline.server.errors import ApiError

MAX_BODY_BYTES = 16 * 2**20
MAX_NESTING = 64
MAX_SEPARATORS = 2**20  # bounds the values: the parser holds the GIL while it makes them


async def read_body(request: Request) -> bytearray:
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError(415, "The body is compressed. Send it as plain JSON.")
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for part in request.stream():
        body += part
        _check_size(len(body))
    return body.removeprefix(codecs.BOM_UTF8)  # Windows tools write one


def parse_object(body: bytes | bytearray) -> dict[str, Any]:
    """The fields of a JSON object. One that is null counts as not given."""
    if sum(map(body.count, b",[{")) > MAX_SEPARATORS:
        message = f"The body has over {MAX_SEPARATORS} commas and brackets. Send less at once."
        raise ApiError(413, message)
    try:
        fields = from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise ApiError(400, "The body should be a JSON object, in braces.")
    _check_depth(fields)
    return {name: value for name, value in fields.items() if value is not None}


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send less at once.")


def _check_depth(fields: dict[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_NESTING):
        level = [
            item
            for container in level
            for item in (container.values() if type(container) is dict else container)
            if type(item) in (dict, list)
        ]
        if not level:
            return
    raise _too_deep()


def _too_deep() -> ApiError:
    return ApiError(400, f"The body is nested over {MAX_NESTING} levels deep. Flatten it.")
