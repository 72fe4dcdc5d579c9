"""Waits on a condition, so that no test depends on how fast the machine is."""

import time


def wait_until(condition):
    """The deadline only keeps a failing test from hanging."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.005)
