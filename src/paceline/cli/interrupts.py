"""Keeps Ctrl-C out of imports.

PyTorch swallows a `KeyboardInterrupt` while it imports NumPy, and the command then goes on with
half a module.
"""

import os
import signal
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_RETRY_SECONDS = 0.05


@contextmanager
def interrupting_between_imports() -> Iterator[None]:
    """A Ctrl-C that comes during an import takes effect after it."""
    previous = signal.getsignal(signal.SIGINT)
    if previous is not signal.SIG_IGN:  # a background job must go on ignoring it
        signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _interrupt(number: int, frame: FrameType | None) -> None:
    modules = (caller.f_globals.get("__name__") for caller, _ in traceback.walk_stack(frame))
    if "importlib._bootstrap" not in modules:
        raise KeyboardInterrupt
    again = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), number))
    again.daemon = True
    again.start()
