"""The routes."""

import asyncio
import time
from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from samebit.engine.background import BackgroundEngine
from samebit.errors import SamebitError, brief
from samebit.server.chat import ChatReply
from samebit.server.completions import CompletionReply
from samebit.server.errors import UnknownModelError, failure_of
from samebit.server.metrics import Metrics
from samebit.server.reply import Json
from samebit.server.responses import ReplyResponse, json_response
from samebit.server.schemas import ChatBody, CompletionBody
from samebit.version import __version__


def create_app(engine: BackgroundEngine, model_names: Sequence[str]) -> FastAPI:
    """The model answers to each of `model_names`. Metrics are labelled with the first."""
    app = FastAPI(
        title="samebit",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for kind in (SamebitError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    engine.stats.observer = metrics = Metrics(engine.stats, model_names[0])
    started = int(time.time())

    def served_name(asked: str | None) -> str:
        engine.check_health()
        if asked and asked not in model_names:
            served = ", ".join(map(repr, model_names))
            message = f"The model {brief(asked)} does not exist. This server has {served}."
            raise UnknownModelError(message, "model")
        return asked or model_names[0]

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "samebit",
            "max_model_len": engine.model.max_model_len,
            "system_fingerprint": engine.model.fingerprint,
        }

    # Templates and tokenizing take time in proportion to the request, so they leave the loop.
    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        name = served_name(body.model)
        return ReplyResponse(await asyncio.to_thread(ChatReply, engine, body, name))

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        name = served_name(body.model)
        return ReplyResponse(await asyncio.to_thread(CompletionReply, engine, body, name))

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card(name) for name in model_names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(card(served_name(name)))

    @app.get("/health")
    async def health() -> Response:
        engine.check_health()
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    return app


async def _error_response(_: Request, error: Exception) -> Response:
    failure = failure_of(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(failure.body(), failure.status, headers)
