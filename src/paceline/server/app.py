"""Joins the endpoints, the page and the guards into one ASGI application."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from paceline.errors import PacelineError
from paceline.llm import LLM
from paceline.server.endpoints import Endpoints
from paceline.server.errors import error_response
from paceline.server.failures import logging_failures
from paceline.server.guards import Guards
from paceline.server.metrics import Metrics
from paceline.server.runner import Runner
from paceline.server.settings import Settings

_STATIC = Path(__file__).parent / "static"


def create_app(llm: LLM, runner: Runner, settings: Settings, loopback: bool) -> ASGIApp:
    metrics = Metrics(llm.engine, settings.model_names[0])
    endpoints = Endpoints(llm, runner, metrics, settings)

    routes = [
        Route("/v1/chat/completions", endpoints.chat_completions, methods=["POST"]),
        Route("/v1/completions", endpoints.completions, methods=["POST"]),
        Route("/v1/models", endpoints.models),
        Route("/v1/models/", endpoints.models),  # or it would ask for a model with no name
        Route("/v1/models/{name:path}", endpoints.model),
        Route("/tokenize", endpoints.tokenize, methods=["POST"]),
        Route("/detokenize", endpoints.detokenize, methods=["POST"]),
        Route("/health", endpoints.health),
        Route("/metrics", endpoints.metrics),
        Route("/", _page),
        Mount("/static", StaticFiles(directory=_STATIC)),
    ]
    errors = PacelineError, HTTPException, ClientDisconnect, Exception
    api = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, error_response))

    app: ASGIApp = Guards(logging_failures(api), settings, loopback)
    if settings.allowed_origins:  # outside the guards: a browser's preflight carries no key
        app = CORSMiddleware(
            app, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return metrics.counting_responses(app)


async def _page(request: Request) -> FileResponse:
    return FileResponse(_STATIC / "index.html")
