"""Builds the FastAPI application: its routes, middleware and error handlers."""

import asyncio
import os
from functools import cache, partial

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from samebit.entrypoints.server import openapi
from samebit.entrypoints.server.anthropic.routes import add_messages_routes
from samebit.entrypoints.server.budgets import Capacity
from samebit.entrypoints.server.errors import ServerFullError, failure_of
from samebit.entrypoints.server.guards import CheckOrigin, RequireKey, cache_salt, route_path
from samebit.entrypoints.server.index import render_index
from samebit.entrypoints.server.metrics import Metrics
from samebit.entrypoints.server.openai import tokenization
from samebit.entrypoints.server.openai.api import Api, work_kind
from samebit.entrypoints.server.openai.responses.routes import add_responses_routes
from samebit.entrypoints.server.openai.schemas import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    LoadAdapterBody,
    TokenizeBody,
    UnloadAdapterBody,
)
from samebit.entrypoints.server.options import HttpOptions
from samebit.entrypoints.server.pooling.routes import add_pooling_routes
from samebit.entrypoints.server.recording.recorder import Recorder
from samebit.entrypoints.server.request_context import (
    BodyRoute,
    Context,
    RequestContext,
    SharedResources,
)
from samebit.entrypoints.server.streaming import json_response
from samebit.entrypoints.server.training.routes import add_training_routes
from samebit.errors import InvalidRequestError, SamebitError, brief, did_you_mean
from samebit.policy.absent import route_remedy
from samebit.version import __version__

_EXPECTED = (SamebitError, ValidationError, HTTPException)


def create_app(api: Api, options: HttpOptions, recorder: Recorder | None = None) -> FastAPI:
    app = FastAPI(
        title="samebit",
        version=__version__,
        root_path=options.root_path,
        openapi_url="/openapi.json" if options.docs else None,
        docs_url=None,
        redoc_url=None,
        responses=openapi.FAILURES,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.router.route_class = BodyRoute
    app.state.resources = SharedResources(options, api.thread_pools, recorder)
    for kind in (*_EXPECTED, Exception):
        app.add_exception_handler(kind, _error_response)
    if options.api_keys:
        app.add_middleware(RequireKey, keys=options.api_keys)
    if options.allowed_origins:  # runs before the key check, since a CORS preflight has no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )
    app.add_middleware(CheckOrigin, allowed=options.allowed_origins)
    capacity = Capacity(api.engine.args.total_num_seqs + options.max_queued_seqs)
    _add_text_routes(app, api, capacity)
    add_responses_routes(app, api, capacity, options)
    add_messages_routes(app, api, capacity)
    add_pooling_routes(app, api, capacity)
    _add_server_routes(app, api)
    if recorder:
        _add_record_routes(app, recorder)
    if _is_on("VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        _add_adapter_routes(app, api)
    if _is_on("VLLM_SERVER_DEV_MODE"):
        add_training_routes(app, api, capacity)
    if options.docs:
        _add_index(app)
    return app


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true")


def _add_index(app: FastAPI) -> None:
    page = cache(lambda: render_index(app.openapi(), app.root_path))

    @app.get("/", include_in_schema=False)
    @app.get("/docs", include_in_schema=False)
    def index() -> Response:
        return HTMLResponse(page())


def _add_text_routes(app: FastAPI, api: Api, capacity: Capacity) -> None:
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}

    async def generate(body: ChatBody | CompletionBody, context: RequestContext) -> None:
        with capacity.take(body.sequences()):
            body.cache_salt = cache_salt(context.scope, body.cache_salt)
            async with api.admitted(body.model) as own:
                reply = await own.reply_to(body, size=context.size)
                context.lease.add(reply.size)
                await context.writer.send_reply(reply, context.begin_record(own, reply.entry))

    @app.post("/v1/chat/completions", openapi_extra=openapi.generation(chat))
    async def chat_completions(body: ChatBody, context: Context) -> None:
        """Answers a chat, whole or as a stream."""
        await generate(body, context)

    @app.post("/v1/completions", openapi_extra=openapi.generation({"prompt": "The tide"}))
    async def completions(body: CompletionBody, context: Context) -> None:
        """Continues or scores one or more prompts."""
        await generate(body, context)

    @app.post("/tokenize")
    async def tokenize(body: TokenizeBody, context: Context) -> None:
        """Returns the token ids of a prompt or a chat."""
        served, entry = api.find(body.model)
        work = partial(tokenization.tokenize, served.engine.model, body, entry.adapter)
        kind = work_kind(served.engine.model, body)
        await context.writer.send_json(*await api.thread_pools.run(kind, context.size, work))

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeBody, context: Context) -> None:
        """Returns the text of token ids."""
        served, _ = api.find(body.model)
        work = partial(tokenization.detokenize, served.engine.model, body)
        await context.writer.send_json(*await api.thread_pools.run("prompt", context.size, work))


def _add_server_routes(app: FastAPI, api: Api) -> None:
    metrics = Metrics({own.current.registry.default: own.totals for own in api.engines})

    @app.get("/v1/models")
    async def models() -> Response:
        """Lists the served names, with their limits and fingerprints."""
        return json_response({"object": "list", "data": api.cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        """Describes one served name."""
        served, entry = api.find(name)
        return json_response(served.registry.card(entry))

    @app.get("/manifest")
    async def manifest() -> Response:
        """Says which models and settings make this server's fingerprints."""
        return json_response(api.manifest().as_json())

    @app.get("/tokenizer_info")
    async def tokenizer_info() -> Response:
        """Returns the special tokens and the chat template."""
        return json_response(tokenization.tokenizer_info(api.engine.model))

    @app.get("/health")
    @app.api_route("/ping", methods=["GET", "POST"], include_in_schema=False)
    async def health() -> Response:
        """Answers 200 while requests can be served."""
        api.check_health()
        return Response()

    @app.get("/metrics")
    async def prometheus_metrics() -> Response:
        """Returns Prometheus metrics, under vLLM's names."""
        return Response(metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def version() -> Response:
        """Returns samebit's version."""
        return json_response({"version": __version__})

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        """Empties the prefix cache."""
        for engine in api.engines:
            await asyncio.to_thread(engine.reset_prefix_cache)
        return json_response({"success": True})


def _add_record_routes(app: FastAPI, recorder: Recorder) -> None:
    @app.get("/last_record")
    async def last_record() -> Response:
        """Returns the number and the hash of the newest record."""
        return json_response(recorder.chain.last._asdict())


def _add_adapter_routes(app: FastAPI, api: Api) -> None:
    """Adds the LoRA routes. They are opt-in, because they let a client name a path to open."""

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(body: LoadAdapterBody, _: Context) -> Response:
        """Loads a LoRA adapter under a name."""
        if any(body.lora_name in other.registry.names for other in api.models[1:]):
            raise InvalidRequestError(
                f"Another model is named {brief(body.lora_name)}.", "lora_name"
            )
        await asyncio.to_thread(api.load_adapter, body.lora_name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter {brief(body.lora_name)} added.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(body: UnloadAdapterBody, _: Context) -> Response:
        """Removes an adapter's name."""
        await asyncio.to_thread(api.unload_adapter, body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter {brief(body.lora_name)} removed.")


def _no_route(request: Request) -> str:
    if absent := route_remedy(path := route_path(request.scope)):
        return "This server has no {}. {}".format(*absent)
    known = (route.path for route in request.app.routes)
    return f"There is no such route.{did_you_mean(path, known)}"


async def _error_response(request: Request, error: Exception) -> Response:
    failure = failure_of(error)
    if isinstance(error, HTTPException) and error.status_code == 404:
        failure = failure._replace(message=_no_route(request))
    headers = error.headers if isinstance(error, HTTPException) else None
    if isinstance(error, ServerFullError):
        headers = {"Retry-After": "1"}
    if isinstance(error, _EXPECTED):  # its frames would keep the body alive in a reference cycle
        error.__traceback__ = error.__cause__ = error.__context__ = None
    return json_response(failure.body_for(route_path(request.scope)), failure.status, headers)
