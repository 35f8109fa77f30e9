"""Sends replies, and stops working on those whose client has gone."""

import asyncio
import json
from collections.abc import Mapping
from contextlib import aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebit.errors import SamebitError
from samebit.server.errors import failure_of
from samebit.server.reply import Reply

# ASCII only: some clients split a stream at every Unicode line break, U+2028 among them.
_encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(_encode(body), status, headers, "application/json")


class ReplyResponse(Response):
    """Watches for a disconnect all the while, so that a queued or unstreamed request ends too."""

    def __init__(self, reply: Reply) -> None:
        super().__init__()
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._stream(send) if self._reply.streamed else self._whole(scope, receive, send)
        tasks = [asyncio.create_task(answer), asyncio.create_task(_disconnect(receive))]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        for task in done:
            task.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            response = json_response(await self._reply.whole())
        except SamebitError as error:
            failure = failure_of(error)
            response = json_response(failure.body(), failure.status)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async with aclosing(self._reply.chunks()) as groups:
                async for chunks in groups:
                    body = b"".join(map(_event, chunks))
                    await send({"type": "http.response.body", "body": body, "more_body": True})
        except SamebitError as error:  # the status has gone out, so the error travels as an event
            ending = _event(failure_of(error).body())
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})


def _event(chunk: object) -> bytes:
    return f"data: {_encode(chunk)}\n\n".encode()


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
