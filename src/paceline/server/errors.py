"""Gives every failure OpenAI's shape and status."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from paceline.errors import PacelineError, RequestError
from paceline.text.printable import printable

_LONGEST_MESSAGE = 2000  # characters; a message may quote the request
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(PacelineError):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {
            "error": {
                "message": _printable(str(self)),
                "type": _TYPES.get(self.status, kind),
                "param": self.param and _printable(self.param),
                "code": self.code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def bad_field(name: str, message: str) -> ApiError:
    return ApiError(400, message, param=name)


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), param=_refused_field(error.__context__))
    if isinstance(error, PacelineError):
        return ApiError(500, str(error))
    if isinstance(error, HTTPException):
        message = f"{error.detail}. The API is under /v1, as in POST /v1/chat/completions."
        return ApiError(error.status_code, message, headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The connection closed before the request's end. Send it again.")
    message = f"The server failed ({type(error).__name__}). Its log has the details."
    return ApiError(500, message)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    return as_api_error(error).response()


def _printable(text: str) -> str:
    """Clients print it. A template or a grammar may quote escape codes, or half a character."""
    return printable(text[:_LONGEST_MESSAGE])


def _refused_field(cause: BaseException | None) -> str | None:
    location = cause.errors()[0]["loc"] if isinstance(cause, ValidationError) else ()
    return str(location[0]) if location else None
