"""The engine's thread. It steps, and hands what is new to the event loop without waiting."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from collections.abc import Sequence as Items
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeAlias

from paceline.engine.engine import Engine
from paceline.engine.sequence import Sequence
from paceline.outputs import Chunk
from paceline.server.errors import ApiError, as_api_error
from paceline.server.failures import log_failure

logger = logging.getLogger("paceline.server")

# Each waking of the loop takes a core from the kernels, so quick rounds are sent together.
FLUSH_SECONDS = 0.05
_FAILED_STEPS_WHEN_UNHEALTHY = 6  # in a row: two for each of three requests

# Chunks by the index of their choice, or the error that ends the job.
News: TypeAlias = dict[int, Chunk] | ApiError


class Job:
    """One request's sequences. The loop reads `news`; the rest is the engine thread's."""

    def __init__(self, sequences: Items[Sequence], streamed: bool) -> None:
        self.sequences, self.streamed = sequences, streamed
        self.news: asyncio.Queue[News | None] = asyncio.Queue()  # None: the client has gone
        self._tokens_read = dict.fromkeys(range(len(sequences)), 0)  # of the unfinished
        self._begun: set[int] = set()

    @property
    def unfinished(self) -> int:
        return len(self._tokens_read)

    def read(self, flush: bool) -> dict[int, Chunk]:
        """A stream's first text and every end are due at once, and the rest at a flush."""
        chunks = {}
        for index, read in list(self._tokens_read.items()):
            sequence = self.sequences[index]
            due = self.streamed and (flush or index not in self._begun)
            if sequence.finished or (due and sequence.generated > read):
                chunks[index] = chunk = sequence.read()
                self._tokens_read[index] = sequence.generated
                if chunk.content or chunk.reasoning or chunk.tool_calls:
                    self._begun.add(index)
                if sequence.finished:
                    del self._tokens_read[index]
        return chunks


class Runner:
    """Its public methods belong to the event loop, and none of them but `stop` waits."""

    def __init__(self, engine: Engine, max_queued: int) -> None:
        self._engine = engine
        self._most_running = engine.scheduler.most_running
        self._capacity = self._most_running + max_queued
        self._seats: dict[Job, int] = {}  # the loop's count of each job's unfinished sequences
        self._preparing = 0  # requests that are not yet jobs
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="paceline-engine", daemon=True)
        self._errands: SimpleQueue[Callable[[], object]] = SimpleQueue()

        # The engine thread's own.
        self._jobs: list[Job] = []
        self._suspects: list[Job] = []
        self._outbox: list[tuple[Job, News]] = []
        self._flushed_at = 0.0
        self._failed_steps = 0
        self._stopped = False

    @property
    def healthy(self) -> bool:
        return self._thread.is_alive() and self._failed_steps < _FAILED_STEPS_WHEN_UNHEALTHY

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

    def _deliver(self, outbox: list[tuple[Job, News]]) -> None:
        for job, news in outbox:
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
        if self._jobs and self._errands.empty():
            with self._engine.turns.take():
                self._step()
                self._collect()
        else:
            errand = self._errands.get()
            with self._engine.turns.take():
                errand()
        if self._outbox:
            outbox, self._outbox = self._outbox, []
            self._loop.call_soon_threadsafe(self._deliver, outbox)

    def _add(self, job: Job) -> None:
        self._jobs.append(job)
        try:
            for sequence in job.sequences:
                self._engine.add(sequence)
        except Exception as error:  # noqa: BLE001 (the client is told)
            self._fail([job], error)

    def _drop(self, job: Job) -> None:
        if job in self._jobs:
            self._jobs.remove(job)
        for sequence in job.sequences:
            self._engine.cancel(sequence)

    def _step(self) -> None:
        """After a step fails, its sequences start over one at a time, to find whose fault it is."""
        scheduler = self._engine.scheduler
        self._suspects = [job for job in self._suspects if job in self._jobs]
        scheduler.most_running = 1 if self._suspects else self._most_running
        try:
            self._engine.step()
            self._failed_steps = 0
        except Exception as error:  # noqa: BLE001 (the client is told)
            self._failed_steps += 1
            if self._suspects:
                alone = [*scheduler.running, *scheduler.waiting][:1]
                owners = [job for job in self._jobs if set(alone) & set(job.sequences)]
                self._fail(owners or self._jobs[:1], error)
                self._suspects = []
            else:
                logger.warning("A step failed (%s), and is tried again.", type(error).__name__)
                self._suspects = list(self._jobs)

    def _collect(self) -> None:
        now = self._loop.time()
        if flush := now - self._flushed_at >= FLUSH_SECONDS:
            self._flushed_at = now
        for job in list(self._jobs):
            try:
                chunks = job.read(flush)
            except Exception as error:  # noqa: BLE001 (the client is told)
                self._fail([job], error)
                continue
            if chunks:
                self._outbox.append((job, chunks))
                if not job.unfinished:
                    self._jobs.remove(job)

    def _fail(self, jobs: list[Job], error: Exception) -> None:
        log_failure(error)
        for job in jobs:
            self._drop(job)
            self._outbox.append((job, as_api_error(error)))


def _shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down. Send the request again.", "shutting_down")
