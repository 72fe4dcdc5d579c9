"""Sends a reply, whole or as server-sent events, and cancels it if the client leaves."""

import asyncio
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from paceline.outputs import Chunk
from paceline.server.errors import ApiError
from paceline.server.metrics import Metrics
from paceline.server.replies import Reply
from paceline.server.runner import Job, Runner

KEEP_ALIVE_SECONDS = 15  # a proxy drops a stream that is silent through a long prompt

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # nginx would hold events back
]
# ASCII only: some clients split lines at U+2028 too.
_encode = partial(to_json, ensure_ascii=True)


class Delivery(Response):
    """The job lives exactly as long as the call that sends it."""

    def __init__(self, reply: Reply, runner: Runner, metrics: Metrics, received: float) -> None:
        super().__init__()
        self._reply, self._runner, self._metrics = reply, runner, metrics
        self._job = Job(reply.order.sequences, reply.fields.stream, received)
        self._unfinished = len(reply.order.sequences)
        self._outcome = "abort"  # of the choices that do not finish

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._runner.submit(self._job)
        watcher = asyncio.create_task(self._watch(receive))
        try:
            if self._job.streamed:
                await self._stream(send)
            else:
                response = await self._whole()
                await response(scope, receive, send)
        finally:
            watcher.cancel()
            self._runner.cancel(self._job)
            self._metrics.count_unfinished(self._outcome, self._unfinished)

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._runner.cancel(self._job)
        self._job.news.put_nowait(None)

    async def _arrivals(self) -> AsyncIterator[dict[int, Chunk]]:
        """Ends when every choice has, or the client has gone. Empty after a long silence."""
        while self._unfinished:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    news = await self._job.news.get()
            except TimeoutError:
                news = {}
            if news is None:
                return
            if isinstance(news, ApiError):
                self._outcome = "error"
                raise news
            for index, chunk in news.items():
                if chunk.completion:
                    self._unfinished -= 1
                    self._metrics.observe(self._job.sequences[index])
            yield news

    async def _whole(self) -> Response:
        chunks: dict[int, Chunk] = {}
        async for news in self._arrivals():
            chunks |= news
        if self._unfinished:
            return Response(status_code=499)  # nginx's "client closed request", for the metrics
        reply = self._reply
        if reply.fields.alternatives is None:
            body = _encode(reply.whole(chunks))
        else:  # may be many megabytes
            body = await asyncio.to_thread(lambda: _encode(reply.whole(chunks)))
        return Response(body, media_type="application/json")

    async def _stream(self, send: Send) -> None:
        reply = self._reply
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # It waits for the first token, so that no client times it as that.
        opening, last = _framed(*reply.opening_events()), b""
        try:
            async for news in self._arrivals():
                events = b"".join(_framed(*reply.events(*each)) for each in news.items())
                if events:
                    events, opening = opening + events, b""
                if self._unfinished:
                    body = events or b": keep-alive\n\n"
                    await send({"type": "http.response.body", "body": body, "more_body": True})
                else:
                    usage = reply.fields.stream_options.include_usage
                    last = events + (_framed(reply.usage_event()) if usage else b"")
        except ApiError as error:
            last = _framed(error.body())
        await send({"type": "http.response.body", "body": last + b"data: [DONE]\n\n"})


def _framed(*events: dict[str, Any]) -> bytes:
    return b"".join(b"data: %b\n\n" % _encode(event) for event in events)
