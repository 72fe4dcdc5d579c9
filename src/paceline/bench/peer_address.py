"""Parses `--peer [NAME=]URL[#MODEL]`."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import httpx2

from paceline.bench.errors import PeerError

# A name has no colon or slash, so an equals sign inside a URL does not end one.
_NAMED = re.compile(r"([^=:/]+)=(.*)")


@dataclass(frozen=True)
class PeerAddress:
    """Where a peer is, and what to call it."""

    name: str
    url: str  # the API's root, to which `/chat/completions` is added
    model: str | None = None


def parse_peers(options: Sequence[str], reserved_names: Collection[str]) -> list[PeerAddress]:
    addresses = [_parse_peer(option) for option in options]
    taken = set(reserved_names)
    for address in addresses:
        if address.name in taken:
            raise PeerError(
                f"The name {address.name!r} is taken. Choose another with --peer NAME=URL."
            )
        taken.add(address.name)
    return addresses


def _parse_peer(option: str) -> PeerAddress:
    named = _NAMED.fullmatch(option)
    remedy = "Write it like http://localhost:8080 or NAME=http://localhost:8080/v1."
    try:
        url = httpx2.URL(named[2] if named else option)
    except httpx2.InvalidURL as error:
        raise PeerError(f"--peer {option!r} is not a URL ({error}). {remedy}") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise PeerError(f"--peer {option!r} is not an HTTP URL. {remedy}")
    if url.userinfo or url.query:
        raise PeerError(
            "A --peer URL is saved with the result, so it may have no password or query. "
            "Give a key with --peer-api-key."
        )
    host = url.netloc.decode()
    root = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
    return PeerAddress(
        name=named[1] if named else host,
        url=f"{url.scheme}://{host}{root}",
        model=url.fragment or None,
    )
