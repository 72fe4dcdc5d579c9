"""`paceline serve`: an OpenAI-compatible server with a chat page."""

import gc
from typing import Annotated

import typer

from paceline.cli.options import ModelOptions
from paceline.server.listener import listen
from paceline.server.settings import Settings


def serve(
    model: ModelOptions,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a key.")
    ] = Settings.host,
    port: Annotated[
        int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")
    ] = Settings.port,
    api_key: Annotated[
        str | None,
        typer.Option(metavar="KEY", envvar="PACELINE_API_KEY", help="Ask clients for this key."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve the network without a key.")
    ] = False,
    allowed_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Also answer to this host name. Repeatable."),
    ] = None,
    allowed_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Let web pages from here call the API. Repeatable."),
    ] = None,
    served_model_name: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="The model's name in the API. Default: MODEL."),
    ] = None,
    max_queued: Annotated[
        int, typer.Option(min=0, metavar="N", help="Answer 429 once this many replies wait.")
    ] = Settings.max_queued,
    shutdown_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="Time to finish replies after SIGTERM.")
    ] = Settings.shutdown_timeout,
) -> None:
    """Serve OpenAI's API, and a chat page."""
    settings = Settings(
        model_names=served_model_name or [model.model],
        host=host,
        port=port,
        api_key=api_key,
        allow_unauthenticated=allow_unauthenticated,
        allowed_hosts=allowed_host or (),
        allowed_origins=allowed_origin or (),
        max_queued=max_queued,
        shutdown_timeout=shutdown_timeout,
    )
    with listen(settings) as listener:
        llm = model.load()
        from paceline.server.server import Server

        server = Server(llm, settings, listener)
        gc.freeze()  # or each full collection would walk PyTorch's objects while streams wait
        server.serve_until_stopped()
