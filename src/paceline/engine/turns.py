"""Lets several threads share one engine."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Turns:
    def __init__(self) -> None:
        self._door, self._lock = threading.Lock(), threading.Lock()
        self._errands: deque[Callable[[], object]] = deque()

    @contextmanager
    def take(self) -> Iterator[None]:
        """Waits for the engine. Not reentrant."""
        # Whoever is next holds the door. With a bare lock, a thread in a loop keeps every turn.
        with self._door:
            self._lock.acquire()
        try:
            self._run_errands()
            yield
        finally:
            self._lock.release()
            self._run_errands_if_free()

    def between(self, errand: Callable[[], object]) -> None:
        """Runs the errand now, or else once the turn under way has ended. It never waits.

        The garbage collector may close a stream at any moment, even in the middle of a step.
        """
        self._errands.append(errand)
        self._run_errands_if_free()

    def _run_errands_if_free(self) -> None:
        while self._errands and self._lock.acquire(blocking=False):
            try:
                self._run_errands()
            finally:
                self._lock.release()

    def _run_errands(self) -> None:
        while self._errands:
            self._errands.popleft()()
