"""`samebit serve`."""

import logging
from typing import Annotated, Literal

import typer

from samebit.cli.engine_flags import with_engine_flags
from samebit.cli.logs import log_to_stderr
from samebit.engine.args import EngineArgs


@with_engine_flags
def serve(
    args: EngineArgs,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    served_model_name: Annotated[
        list[str] | None, typer.Option(help="One or more names for the model. Default: MODEL.")
    ] = None,
    lora_modules: Annotated[
        list[str] | None, typer.Option(help="One or more adapters to serve, as name=path.")
    ] = None,
    uvicorn_log_level: Annotated[
        Literal["trace", "debug", "info", "warning", "error", "critical"],
        typer.Option(help="The level of the HTTP server's own log."),
    ] = "info",
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    from samebit.server import listener  # the other commands need not wait for FastAPI to load

    log_to_stderr(logging.INFO)
    listener.serve(
        args,
        host=host,
        port=port,
        model_names=served_model_name or (),
        lora_modules=lora_modules or (),
        log_level=uvicorn_log_level,
    )
