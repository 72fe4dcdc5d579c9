"""Decides who may use the server, before any of a request's body is read."""

import ipaddress
import re
import secrets

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.server.errors import ApiError
from paceline.server.settings import Settings

# A browser runs only our own files, and shows them in nobody's frame.
_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
SECURITY_HEADERS = [
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "same-origin"),
    ("Cache-Control", "no-cache"),
]

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+))(?::\d+)?")


class Guards:
    def __init__(self, app: ASGIApp, settings: Settings, loopback: bool) -> None:
        self._app, self._key = app, settings.api_key
        self._origins = settings.allowed_origins
        self._names = {n.lower() for n in ("localhost", settings.host, *settings.allowed_hosts)}
        # A server on the network has names that it cannot know, and its key protects it.
        self._any_host = bool(self._key) and not loopback and not settings.allowed_hosts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope["path"], Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if not (self._any_host or self._is_ours(host)):
            message = f"This server does not answer to the name {host!r}. Add --allowed-host."
            return ApiError(403, message, "host_not_allowed")
        if origin not in (None, f"http://{host}", f"https://{host}", *self._origins):
            message = f"Pages from {origin!r} may not use this server. Add --allowed-origin."
            return ApiError(403, message, "origin_not_allowed")
        if not (_is_public(path) or self._has_key(headers.get("authorization", ""))):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            return ApiError(401, message, "invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        return None

    def _is_ours(self, host: str) -> bool:
        """A page elsewhere can point its own name at us, but cannot come from our address."""
        if not (match := _HOST.fullmatch(host)):
            return False
        name = match[1] or match[2]
        return name in self._names or _is_address(name)

    def _has_key(self, authorization: str) -> bool:
        if self._key is None:
            return True
        scheme, _, given = authorization.partition(" ")
        matches = secrets.compare_digest(given.strip().encode(), self._key.encode())
        return scheme.lower() == "bearer" and matches


def _is_public(path: str) -> bool:
    return path in ("/", "/health") or path.startswith("/static/")


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
