"""Opens the port. This comes before the model loads, so that a mistake costs no wait."""

import ipaddress
import os
import socket

from paceline.errors import OptionError
from paceline.server.settings import Settings


def listen(settings: Settings) -> socket.socket:
    host, port = settings.host, settings.port
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OptionError(f"--host {host!r} is not an address ({error}). Try 127.0.0.1.") from None
    family, *_, address = min(found, key=lambda entry: entry[0])  # IPv4, if the name has both
    settings.check_exposure(is_loopback(str(address[0])))
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {os.strerror(error.errno or 0)}. "
            "Choose another --port or --host."
        ) from None
    # Connections inherit this. Without it a short write can wait 40 ms for the one before.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
