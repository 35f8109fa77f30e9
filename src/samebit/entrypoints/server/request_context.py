"""Runs a request that has a JSON body: receives it, calls the route, and cancels on disconnect."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeAlias

from fastapi import Depends, Request, Response
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from samebit.entrypoints.server.bodies import parse_body, receive_body
from samebit.entrypoints.server.budgets import Lease, MemoryBudget
from samebit.entrypoints.server.guards import route_path
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.reply import Keep
from samebit.entrypoints.server.openai.schemas import Body
from samebit.entrypoints.server.options import HttpOptions
from samebit.entrypoints.server.recording.recorder import Recorder
from samebit.entrypoints.server.streaming import ResponseWriter
from samebit.entrypoints.server.thread_pools import ThreadPools

_REQUEST_BYTES, _HEADER_BYTES = 2**13, 2**8  # memory overhead per request, and per header
_INLINE_BYTES = 2**13  # a body up to this size is parsed on the event loop


class SharedResources:
    """The options, thread pools and memory budgets that all HTTP requests share."""

    def __init__(
        self, options: HttpOptions, thread_pools: ThreadPools, recorder: Recorder | None
    ) -> None:
        self.options = options
        self.recorder = recorder
        self.thread_pools = thread_pools
        self.requests = MemoryBudget("bodies and prompts", options.budget_bytes)
        self.replies = MemoryBudget("unsent replies", options.budget_bytes)


class RequestContext(NamedTuple):
    """The per-request state that a route receives along with its parsed body."""

    scope: Scope
    size: int  # of the body, in bytes
    lease: Lease  # counts the memory of the body and of its prompts
    writer: ResponseWriter
    recorder: Recorder | None
    data: bytes  # the body as it was sent, if there is a recorder

    def begin_record(
        self, api: Api, entry: ModelEntry, history: Sequence[bytes] = (), url: str | None = None
    ) -> Keep | None:
        """Returns the function that records the response, if the server keeps records."""
        url = url or route_path(self.scope)
        return self.recorder.begin(api, url, self.data, entry, history) if self.recorder else None


# The annotation of a route's `context`. `BodyRoute` supplies it, and OpenAPI leaves it out.
Context: TypeAlias = Annotated[RequestContext, Depends(lambda: None)]
Endpoint: TypeAlias = Callable[[Any, RequestContext], Awaitable[Response | None]]


class BodyRoute(APIRoute):
    """A route that parses its JSON body within the server's limits, off the event loop if large.

    It calls `endpoint(body, context)`, which returns a response or sends one with `context.writer`.
    FastAPI would parse a body of any size on the event loop, so it only documents these routes. It
    still serves the routes that have no `body` parameter.
    """

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not (body := inspect.signature(self.endpoint).parameters.get("body")):
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            return _EndpointCall(self.endpoint, body.annotation, request.app.state.resources)

        return handle


@dataclass
class _EndpointCall(Response):
    """Receives the body and runs the endpoint, and cancels it if the client disconnects."""

    endpoint: Endpoint
    schema: type[Body]
    resources: SharedResources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        resources = self.resources
        with resources.requests.lease() as lease, resources.replies.lease() as unsent:
            headers = sum(_HEADER_BYTES + len(name + value) for name, value in scope["headers"])
            lease.add(_REQUEST_BYTES + headers + len(scope["query_string"]))
            data = await receive_body(
                Request(scope, receive), resources.options.max_body_mib, lease
            )
            writer = ResponseWriter(scope, receive, send, resources.thread_pools, unsent)
            lease.add(len(sent := bytes(data) if resources.recorder else b""))
            context = RequestContext(scope, len(data), lease, writer, resources.recorder, sent)
            await _until_disconnect(self._answer(data, context, receive, send), receive)

    async def _answer(
        self, data: bytearray, context: RequestContext, receive: Receive, send: Send
    ) -> None:
        parse = partial(parse_body, data, self.schema, self.resources.options.parse_bytes)
        if context.size <= _INLINE_BYTES:
            body, held = parse()
        else:
            body, held = await self.resources.thread_pools.run("body", context.size, parse)
        context.lease.add(held - context.size)
        if response := await self.endpoint(body, context):
            await response(context.scope, receive, send)


async def _until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    tasks = [asyncio.create_task(work), asyncio.create_task(disconnect())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not tasks[0].cancelled():
        tasks[0].result()
