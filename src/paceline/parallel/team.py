"""Rank 0's hold on the other ranks: it gives them orders, and finds out when one stops.

An order is a name and its arguments. Its number names whatever it makes, until that is dropped.
"""

import logging
import os
import signal
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import Any, Self

from paceline import errors
from paceline.parallel.errors import LinkError, RankError
from paceline.parallel.link import Link, file_store
from paceline.parallel.rank import Rank
from paceline.parallel.workers import Workers

logger = logging.getLogger("paceline")

_MOMENT = timedelta(seconds=5)


class Team:
    """The ranks leave when it is dropped, when the program ends, and when any of them stops."""

    def __init__(self, link: Link, workers: Workers | None = None) -> None:
        self.link, self.workers = link, workers
        self._watch = _Watch(link, workers)
        self._lock = threading.Lock()  # engines in different threads share the connections
        self._numbers = count()
        self._dropped: deque[int] = deque()
        weakref.finalize(self, self._watch.close)

    @classmethod
    def start(cls, module: str, size: int) -> Self:
        """With workers of its own, which run `module`."""
        workers = Workers(module, size)
        try:
            store = file_store(workers.store_file)
            return cls(Link(Rank(0, size, 0, size), store, workers.check), workers)
        except BaseException:
            workers.end()
            raise

    def end_workers(self) -> None:
        """Those that it started. torchrun's stay, for the next model."""
        if self.workers:
            self._watch.close()

    @property
    def healthy(self) -> bool:
        return self._watch.failure is None

    def check(self) -> None:
        if self._watch.failure:
            self._watch.stopped.wait(_MOMENT.seconds)  # so that no worker outlives the error
            raise RankError(f"{self._watch.failure}. The ranks have stopped: load the model again.")

    def ask(self, name: str, *arguments: object) -> int:
        """Has each other rank do something by itself. Returns the number for `answers`."""
        with self.together(name, *arguments) as number:
            return number

    def check_answers(self, number: int) -> None:
        """Raises an error that a rank has answered with. The ranks are still in step."""
        with self._in_touch():
            for rank in self.link.rank.others:
                if "error" in (answer := self.link.notice(f"answer/{number}", rank) or {}):
                    kind = getattr(errors, answer["kind"], RankError)
                    raise kind(f"On rank {rank}: {answer['error']}")

    def answers(self, number: int) -> list[Any]:
        with self._in_touch():
            answers = self.link.collect(f"answer/{number}", lambda: self.check_answers(number))
        self.check_answers(number)
        return [answer["value"] for answer in answers]

    @contextmanager
    def together(self, name: str, *arguments: object) -> Iterator[int]:
        """Gives an order whose exchanges the body takes part in. Ctrl-C waits until it ends."""
        with _uninterrupted(), self._lock, self._in_touch():
            number, dropped = next(self._numbers), []
            while self._dropped:
                dropped.append(self._dropped.popleft())
            try:
                self.link.send([number, dropped, name, arguments])
                yield number
            except LinkError:
                raise
            except BaseException as error:
                self._watch.stop(f"Rank 0 broke off in the middle of a step ({error!r})")
                raise

    def drop_with(self, owner: object, number: int) -> None:
        """Once `owner` is gone, the next order has the others drop what order `number` made."""
        weakref.finalize(owner, self._dropped.append, number)

    @contextmanager
    def _in_touch(self) -> Iterator[None]:
        """A rank's end breaks the link. This turns that into an error that names the rank."""
        self.check()
        try:
            yield
        except LinkError as error:
            self._watch.stopped.wait(_MOMENT.seconds)  # a lifeline tells which rank it was
            self._watch.stop(f"The ranks lost touch ({error})")
        self.check()


class _Watch:
    """Holds the lifelines. It is apart from the team, which its threads would keep alive."""

    def __init__(self, link: Link, workers: Workers | None) -> None:
        self._link, self._workers, self._process = link, workers, os.getpid()
        self.failure: str | None = None
        self.stopped = threading.Event()
        self._first = threading.Lock()  # never released
        self._threads = [
            threading.Thread(target=self._hold, args=[rank], name="paceline-rank", daemon=True)
            for rank in link.rank.others
        ]
        for thread in self._threads:
            thread.start()

    def stop(self, cause: str) -> bool:
        """Sends every rank away. Only the first cause counts: the rest follow from it."""
        if not self._first.acquire(blocking=False):
            self.stopped.wait(_MOMENT.seconds)
            return False
        self.failure = cause
        self._link.abort()
        if self._workers:
            self._workers.kill()
        else:
            self._link.say_goodbye(_MOMENT)
        self.stopped.set()
        return True

    def close(self) -> None:
        if os.getpid() == self._process:  # a fork must leave its parent's ranks alone
            self.stop("Rank 0 has sent the others away")
            for thread in set(self._threads) - {threading.current_thread()}:
                thread.join(_MOMENT.seconds)  # one that woke during Python's exit would crash it
            if self._workers:
                self._workers.end()

    def _hold(self, rank: int) -> None:
        self._link.hold_lifeline(rank)
        if not self.failure and self.stop(self._cause(rank)):
            logger.error("%s.", self.failure)

    def _cause(self, rank: int) -> str:
        with suppress(LinkError):  # the store may have gone with it
            if last_words := self._link.notice("failure", rank):
                return f"Rank {rank} failed ({last_words})"
        return f"Rank {rank} {self._workers.fate(rank) if self._workers else 'has gone'}"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    interrupted = threading.Event()
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if interrupted.is_set():
            signal.raise_signal(signal.SIGINT)
