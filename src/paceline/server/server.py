"""Runs the application on uvicorn, and drains it on a signal."""

import asyncio
import logging
import socket
import time
from types import FrameType

import uvicorn

from paceline.llm import LLM
from paceline.server.app import create_app
from paceline.server.guards import SECURITY_HEADERS
from paceline.server.listener import is_loopback, url_of
from paceline.server.runner import Runner
from paceline.server.settings import Settings

logger = logging.getLogger("paceline.server")

# Longer than clients and proxies keep an idle connection, so that none closes under a request.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 2  # for a client to take the error that ends its reply


class Server(uvicorn.Server):
    def __init__(self, llm: LLM, settings: Settings, listener: socket.socket) -> None:
        self.url = url_of(listener)
        self._listener, self._settings = listener, settings
        self._runner = Runner(llm.engine, settings.max_queued)
        self._hurried = False
        config = uvicorn.Config(
            create_app(llm, self._runner, settings, is_loopback(listener.getsockname()[0])),
            lifespan="off",
            http="h11",  # as tested, whatever else is installed
            ws="none",
            log_config=None,
            log_level=logging.ERROR,  # it warns at each request of a client that offers HTTP/2
            access_log=False,
            server_header=False,
            headers=SECURITY_HEADERS,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def serve_until_stopped(self) -> None:
        self.run([self._listener])

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self._runner.start()
        await super().startup(sockets)
        name = self._settings.model_names[0]
        logger.info("Serving %s at %s/v1, with a chat page at %s/", name, self.url, self.url)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal drains, and the second ends the replies that are left."""
        self._hurried, self.should_exit = self.should_exit, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if open_requests := len(self.server_state.tasks):
            logger.info("Finishing %d open request(s). Ctrl-C ends them now.", open_requests)
        ending = asyncio.create_task(self._end_stragglers())
        await super().shutdown(sockets)
        ending.cancel()
        self._runner.stop()

    async def _end_stragglers(self) -> None:
        deadline = time.monotonic() + self._settings.shutdown_timeout
        while time.monotonic() < deadline and not self._hurried:
            await asyncio.sleep(0.1)
        self._runner.close()
        await asyncio.sleep(_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
