"""The engine's thread. It steps, and hands what is new to the event loop without waiting."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TypeAlias

from paceline.engine.engine import Engine
from paceline.engine.sequence import Sequence
from paceline.outputs import Chunk
from paceline.server.errors import ApiError, as_api_error
from paceline.server.failures import log_failure

# An event takes a core from the kernels for 0.1 ms, and they all wait. So streams are flushed
# together, and the more events a flush makes, the later the next one comes.
FLUSH_SECONDS, _LONGEST_FLUSH_SECONDS = 0.05, 0.25
_EVENTS_PER_SECOND = 128
_FAILURES_WHEN_UNHEALTHY = 3  # requests in a row

# Chunks by the index of their choice, or the error that ends the job.
News: TypeAlias = dict[int, Chunk] | ApiError


class Job:
    """One request's sequences. The loop reads `news`; the rest is the engine thread's."""

    def __init__(self, sequences: Items[Sequence], streamed: bool, received: float) -> None:
        self.sequences, self.streamed, self.received = sequences, streamed, received
        self.news: asyncio.Queue[News | None] = asyncio.Queue()  # None: the client has gone


@dataclass
class _Choice:
    job: Job
    index: int
    begun: bool = False  # whether any of its text has been sent


class Runner:
    """Its public methods belong to the event loop, and none of them but `stop` waits."""

    def __init__(self, engine: Engine, max_queued: int) -> None:
        self._engine = engine
        self._capacity = engine.scheduler.most_running + max_queued
        self._seats: dict[Job, int] = {}  # the loop's count of each job's unfinished sequences
        self._preparing = 0  # requests that are not yet jobs
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="paceline-engine", daemon=True)
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()

        # The engine thread's own.
        self._unfinished: dict[Sequence, _Choice] = {}
        self._flush_at = 0.0
        self._stopped = False

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and self._engine.failures < _FAILURES_WHEN_UNHEALTHY

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self.close()
        self._errands.put(lambda: setattr(self, "_stopped", True))
        self._thread.join()

    def close(self) -> None:
        """Ends every job with an error, and takes no more."""
        self._closed = True
        for job in list(self._seats):
            job.news.put_nowait(_shutting_down())
            self.cancel(job)

    def check_open(self) -> None:
        """Any thread may ask."""
        if self._closed:
            raise _shutting_down()

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Holds a place in the queue for a request that waits to be tokenized or compiled."""
        self._check_room()
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    def submit(self, job: Job) -> None:
        self._check_room()
        self._seats[job] = len(job.sequences)
        self._errands.put(lambda: self._add(job))

    def cancel(self, job: Job) -> None:
        """Frees the job's pages before the next step."""
        if self._seats.pop(job, 0):
            self._errands.put(lambda: self._drop(job))

    def _check_room(self) -> None:
        self.check_open()
        if self._preparing + sum(self._seats.values()) >= self._capacity:
            message = "The queue is full. Try again shortly, or raise --max-queued."
            raise ApiError(429, message, "queue_full", headers={"Retry-After": "1"})

    def _deliver(self, outbox: dict[Job, News]) -> None:
        for job, news in outbox.items():
            if job not in self._seats:
                continue
            job.news.put_nowait(news)
            if isinstance(news, ApiError):
                self._seats[job] = 0
            else:
                self._seats[job] -= sum(chunk.completion is not None for chunk in news.values())

    def _run(self) -> None:
        try:
            while not self._stopped:
                self._take_turn()
        except Exception as error:  # noqa: BLE001 (`healthy` tells of it)
            log_failure(error)
        finally:  # should this thread die, no client is left waiting
            self._loop.call_soon_threadsafe(self.close)

    def _take_turn(self) -> None:
        if self._unfinished and self._errands.empty():
            with self._engine.turns.take():
                outbox = self._collect(self._engine.guarded_step())
            if outbox:
                self._loop.call_soon_threadsafe(self._deliver, outbox)
        else:
            errand = self._errands.get()
            with self._engine.turns.take():
                errand()

    def _add(self, job: Job) -> None:
        for index, sequence in enumerate(job.sequences):
            self._unfinished[sequence] = _Choice(job, index)
            self._engine.add(sequence, job.received)

    def _drop(self, job: Job) -> None:
        for sequence in job.sequences:
            self._unfinished.pop(sequence, None)
            self._engine.cancel(sequence)

    def _collect(self, advanced: list[Sequence]) -> dict[Job, News]:
        """A stream's first text and every end are due at once, and the rest at a flush."""
        now = self._loop.time()
        flush = now >= self._flush_at
        chunks: dict[Job, dict[int, Chunk]] = {}
        errors: dict[Job, ApiError] = {}
        for sequence in list(self._unfinished) if flush else advanced:
            if not (choice := self._unfinished.get(sequence)):
                continue
            job = choice.job
            due = job.streamed and (flush or not choice.begun)
            if sequence.finished or (due and sequence.has_news):
                try:
                    chunks.setdefault(job, {})[choice.index] = self._read(sequence, choice)
                except Exception as error:  # noqa: BLE001 (the client is told)
                    log_failure(error)
                    self._drop(job)
                    errors[job] = as_api_error(error)
        if flush:
            pause = sum(map(len, chunks.values())) / _EVENTS_PER_SECOND
            self._flush_at = now + max(FLUSH_SECONDS, min(pause, _LONGEST_FLUSH_SECONDS))
        return {**chunks, **errors}

    def _read(self, sequence: Sequence, choice: _Choice) -> Chunk:
        chunk = sequence.read()
        choice.begun |= bool(chunk.content or chunk.reasoning or chunk.tool_calls)
        if chunk.completion:
            del self._unfinished[sequence]
        return chunk


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", "shutting_down")
