"""What each path of the API does."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from paceline.llm import LLM
from paceline.server.body import parse_object, read_body
from paceline.server.delivery import Delivery
from paceline.server.errors import ApiError, bad_field
from paceline.server.metrics import Metrics
from paceline.server.orders import chat_order, completion_order, encode_conversation
from paceline.server.replies import ChatReply, Reply, TextReply
from paceline.server.runner import Runner
from paceline.server.schemas import (
    ChatFields,
    CompletionFields,
    ConversationFields,
    DetokenizeFields,
    TokenizeFields,
)
from paceline.server.settings import Settings

_WORKERS = 4  # more would only take the GIL from the engine's thread

T = TypeVar("T")


class Endpoints:
    def __init__(self, llm: LLM, runner: Runner, metrics: Metrics, settings: Settings) -> None:
        self._llm, self._runner, self._metrics = llm, runner, metrics
        self._names = settings.model_names
        self._created = int(time.time())
        self._workers = ThreadPoolExecutor(_WORKERS, "paceline-request")

    async def chat_completions(self, request: Request) -> Response:
        def prepare(given: dict[str, Any]) -> Reply:
            fields = ChatFields.check(given)
            model = self._served(fields.model)
            return ChatReply(chat_order(self._llm, fields), model, self._llm.tokenizer)

        return await self._generate(request, prepare)

    async def completions(self, request: Request) -> Response:
        def prepare(given: dict[str, Any]) -> Reply:
            fields = CompletionFields.check(given)
            model = self._served(fields.model)
            return TextReply(completion_order(self._llm, fields), model, self._llm.tokenizer)

        return await self._generate(request, prepare)

    async def tokenize(self, request: Request) -> Response:
        def answer(given: dict[str, Any]) -> Response:
            llm = self._llm
            if "messages" in given:
                conversation = ConversationFields.check(given)
                self._served(conversation.model)
                tokens = encode_conversation(llm, conversation)
            else:
                text = TokenizeFields.check(given)
                self._served(text.model)
                tokens = llm.requests.encode(text.prompt)
            return JSONResponse(
                {"count": len(tokens), "max_model_len": llm.max_model_len, "tokens": tokens}
            )

        return await self._on_worker(request, answer)

    async def detokenize(self, request: Request) -> Response:
        def answer(given: dict[str, Any]) -> Response:
            fields = DetokenizeFields.check(given)
            self._served(fields.model)
            size = self._llm.requests.vocab_size
            if (largest := max(fields.tokens, default=0)) >= size:
                message = f"tokens has {largest}, but this model's are 0 to {size - 1}."
                raise bad_field("tokens", message)
            return JSONResponse({"prompt": self._llm.tokenizer.decode(fields.tokens, special=True)})

        return await self._on_worker(request, answer)

    async def models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card(name) for name in self._names]})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        return JSONResponse(self._card(self._served(name)))

    async def health(self, request: Request) -> Response:
        if not self._llm.loader.healthy:
            raise ApiError(503, "A tensor-parallel rank has stopped. Restart the server.")
        if not self._runner.healthy:
            raise ApiError(503, "The engine keeps failing. See the server's log, and restart it.")
        return JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _generate(
        self, request: Request, prepare: Callable[[dict[str, Any]], Reply]
    ) -> Response:
        received = self._llm.engine.clock()
        reply = await self._on_worker(request, prepare)
        return Delivery(reply, self._runner, self._metrics, received)

    async def _on_worker(self, request: Request, work: Callable[[dict[str, Any]], T]) -> T:
        body = await read_body(request)

        def run() -> T:
            self._runner.check_open()  # or a backlog would hold up the exit
            return work(parse_object(body))

        with self._runner.preparing():
            return await asyncio.get_running_loop().run_in_executor(self._workers, run)

    def _served(self, name: str | None) -> str:
        name = name or self._names[0]
        if name not in self._names:
            raise ApiError(
                404,
                f"The model {name[:200]!r} is not served here. Ask for {self._names[0]!r}, or "
                "start the server with --served-model-name.",
                "model_not_found",
                "model",
            )
        return name

    def _card(self, name: str) -> dict[str, Any]:
        description = self._llm.description
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "paceline",
            "max_model_len": self._llm.max_model_len,
            "draft": description.draft,
            "weight_format": description.weight_format,
            "device": description.device,
        }
