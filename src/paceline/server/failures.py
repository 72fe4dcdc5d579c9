"""Logs where the server failed, but not an exception's text, which may quote a prompt."""

import logging
import traceback

from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.errors import PacelineError, RequestError

logger = logging.getLogger("paceline.server")


def log_failure(error: BaseException) -> None:
    if not isinstance(error, PacelineError):
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        logger.error("A request failed with %s, at:\n%s", type(error).__name__, frames)
    elif not isinstance(error, RequestError):  # it speaks of the model or the machine
        logger.error("A request failed: %s", error)


def logging_failures(app: ASGIApp) -> ASGIApp:
    """Starlette answers a bug with a 500 and raises it again, and uvicorn would log its text."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await app(scope, receive, send)
        except Exception as error:  # noqa: BLE001 (the client has been told)
            log_failure(error)

    return logged
