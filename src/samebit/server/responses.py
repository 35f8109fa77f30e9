"""Sends replies, and stops working on those whose client has gone."""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, aclosing

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebit.errors import SamebitError
from samebit.server.errors import failure_of
from samebit.server.reply import Json, Reply

logger = logging.getLogger(__name__)

# A stream whose reader has taken nothing for this long is dropped, or its backlog would grow.
STALL_SECONDS = 60.0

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

    def __init__(
        self, place: AbstractContextManager[None], prepare: Callable[[], Awaitable[Reply]]
    ) -> None:
        super().__init__()
        self._place = place
        self._prepare = prepare
        self._sending_since: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._place:
            tasks = [
                *map(asyncio.create_task, (self._answer(scope, receive, send), _gone(receive)))
            ]
            try:
                while not any(task.done() for task in tasks) and not self._has_stalled():
                    await asyncio.wait(
                        tasks, timeout=STALL_SECONDS / 4, return_when=asyncio.FIRST_COMPLETED
                    )
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
        for task in tasks:
            if not task.cancelled():
                task.result()

    def _has_stalled(self) -> bool:
        if self._sending_since is None or time.monotonic() - self._sending_since < STALL_SECONDS:
            return False
        logger.warning("Dropping a stream whose client has read nothing for %g s.", STALL_SECONDS)
        return True

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """An error before the first byte goes to the application's handlers."""
        reply = await self._prepare()
        if reply.streamed:
            await self._stream(reply, send)
        else:
            text = await asyncio.to_thread(_encode_whole, await reply.whole())
            await Response(text, media_type="application/json")(scope, receive, send)

    async def _stream(self, reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        ending = b""
        try:
            async with aclosing(reply.chunks()) as groups:
                async for chunks in groups:
                    await self._send(send, b"".join(map(_event, chunks)), more=True)
        except SamebitError as error:  # the status has gone out, so the error travels as an event
            ending = _event(failure_of(error).body())
        await self._send(send, ending + b"data: [DONE]\n\n", more=False)

    async def _send(self, send: Send, body: bytes, *, more: bool) -> None:
        self._sending_since = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": more})
        self._sending_since = None


def _encode_whole(reply: Json) -> str:
    """A choice at a time, because the encoder holds the GIL."""
    choices = ",".join(map(_encode, reply.pop("choices")))
    return f'{_encode(reply).removesuffix("}")},"choices":[{choices}]}}'


def _event(chunk: object) -> bytes:
    return f"data: {_encode(chunk)}\n\n".encode()


async def _gone(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
