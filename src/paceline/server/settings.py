"""What the operator chooses about a server."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from paceline.errors import OptionError

_KEY = re.compile(r"[!-~]+")
_HOST_NAME = re.compile(r"[\w.-]+", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s*A-Z]+")


@dataclass(frozen=True)
class Settings:
    model_names: Sequence[str]
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    max_queued: int = 256
    shutdown_timeout: int = 30

    def __post_init__(self) -> None:
        if self.api_key is not None and not _KEY.fullmatch(self.api_key):
            raise OptionError(
                "The API key is empty, or has characters that a header cannot carry. "
                "Use ASCII letters, digits and punctuation."
            )
        for name in self.allowed_hosts:
            if not _HOST_NAME.fullmatch(name):
                raise OptionError(
                    f"--allowed-host is {name!r}, but should be a name such as llm.example.com, "
                    "with no scheme, port or wildcard."
                )
        for origin in self.allowed_origins:
            if not _ORIGIN.fullmatch(origin):
                raise OptionError(
                    f"--allowed-origin is {origin!r}, but should be like http://localhost:3000: "
                    "in lower case, with no path or wildcard."
                )

    def check_exposure(self, loopback: bool) -> None:
        if not (loopback or self.api_key or self.allow_unauthenticated):
            raise OptionError(
                f"--host {self.host} lets other machines use the model. Set a key with --api-key "
                "or PACELINE_API_KEY, or give --allow-unauthenticated."
            )
