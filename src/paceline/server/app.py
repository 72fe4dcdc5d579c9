"""Joins the endpoints, the page and the guards into one ASGI application."""

from pathlib import Path

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse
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

    api = FastAPI(openapi_url=None)  # its documentation pages load scripts from other hosts
    api.post("/v1/chat/completions")(endpoints.chat_completions)
    api.post("/v1/completions")(endpoints.completions)
    api.get("/v1/models")(endpoints.models)
    api.get("/v1/models/")(endpoints.models)  # or it would ask for a model with no name
    api.get("/v1/models/{name:path}")(endpoints.model)
    api.post("/tokenize")(endpoints.tokenize)
    api.post("/detokenize")(endpoints.detokenize)
    api.api_route("/health", methods=["GET", "HEAD"])(endpoints.health)
    api.get("/metrics")(endpoints.metrics)
    api.api_route("/", methods=["GET", "HEAD"])(_page)
    api.mount("/static", StaticFiles(directory=_STATIC))
    for kind in (PacelineError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, error_response)

    app: ASGIApp = Guards(logging_failures(api), settings, loopback)
    if settings.allowed_origins:  # outside the guards: a browser's preflight carries no key
        app = CORSMiddleware(
            app, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"]
        )
    return metrics.counting_responses(app)


async def _page() -> FileResponse:
    return FileResponse(_STATIC / "index.html")
