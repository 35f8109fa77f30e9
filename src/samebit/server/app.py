"""The routes."""

import asyncio
import os

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from samebit.engine.background import BackgroundEngine
from samebit.errors import SamebitError, brief
from samebit.server.catalog import Catalog
from samebit.server.chat import ChatReply
from samebit.server.completions import CompletionReply
from samebit.server.errors import failure_of
from samebit.server.metrics import Metrics
from samebit.server.responses import ReplyResponse, json_response
from samebit.server.schemas import ChatBody, CompletionBody, LoadAdapterBody, UnloadAdapterBody
from samebit.version import __version__


def create_app(engine: BackgroundEngine, catalog: Catalog) -> FastAPI:
    app = FastAPI(
        title="samebit",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for kind in (SamebitError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    engine.stats.observer = metrics = Metrics(engine.stats, catalog.default)

    # Templates and tokenizing take time in proportion to the request, so they leave the loop.
    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        engine.check_health()
        served = catalog.find(body.model)
        return ReplyResponse(await asyncio.to_thread(ChatReply, engine, body, served))

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        engine.check_health()
        served = catalog.find(body.model)
        return ReplyResponse(await asyncio.to_thread(CompletionReply, engine, body, served))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": catalog.cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(catalog.card(catalog.find(name)))

    @app.get("/health")
    async def health() -> Response:
        engine.check_health()
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    if os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true"):
        _add_adapter_routes(app, catalog)
    return app


def _add_adapter_routes(app: FastAPI, catalog: Catalog) -> None:
    """These let a client name a path for the server to open, so they exist only on request."""

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadAdapterBody) -> Response:
        await asyncio.to_thread(catalog.load, body.lora_name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter {brief(body.lora_name)} added.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadAdapterBody) -> Response:
        catalog.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter {brief(body.lora_name)} removed.")


async def _error_response(_: Request, error: Exception) -> Response:
    failure = failure_of(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(failure.body(), failure.status, headers)
