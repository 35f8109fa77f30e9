"""Sends replies to the client in blocks, as one JSON body or as server-sent events."""

from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Mapping
from contextlib import aclosing
from functools import partial

from sse_starlette.sse import AppStatus, EventSourceResponse
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from samebit.entrypoints.server.budgets import Lease
from samebit.entrypoints.server.encoding import encode, pieces, read_block
from samebit.entrypoints.server.errors import failure_of
from samebit.entrypoints.server.openai.reply import Json, Keep, Reply
from samebit.entrypoints.server.thread_pools import ThreadPools
from samebit.errors import SamebitError

_BLOCK_BYTES = 2**17
_INLINE_BYTES = 2**13  # output up to this size is encoded on the event loop, in a few milliseconds
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]

# By default sse-starlette cuts every stream off at SIGTERM. Ours run until --shutdown-timeout.
AppStatus.disable_automatic_graceful_drain()  # type: ignore[no-untyped-call]


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    """Encodes `body` at once, so use it only for short bodies."""
    return Response(encode(body), status, headers, "application/json")


class ResponseWriter:
    """Sends one HTTP response, encoding each block only when the client has read the last."""

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, thread_pools: ThreadPools, lease: Lease
    ) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._thread_pools = thread_pools
        self.lease = lease  # counts the output that has not been sent

    async def send_reply(self, reply: Reply, keep: Keep | None) -> None:
        """Runs the reply and sends it. An error before the first byte is raised to the caller."""
        if reply.streamed:
            await self._send_stream(self._chunk_blocks(reply, keep))
        else:
            await self._send_json(*await reply.lazy_whole(self.lease, keep))

    async def send_events(self, groups: AsyncGenerator[tuple[Iterable[Json], int]]) -> None:
        """Sends groups of events, each named by its `type`. A group comes with its bytes."""

        async def blocks() -> AsyncIterator[bytes]:
            async with aclosing(groups):
                async for events, size in groups:
                    async for block in self._blocks(_named_events(events), size):
                        yield block

        await self._send_stream(blocks())

    async def send_json(self, body: Json, size: int) -> None:
        """Sends `body`, which holds `size` bytes of memory."""
        self.lease.add(size)
        await self._send_json(body, size)

    async def send_whole(self, body: Json, repeated: int) -> None:
        """Sends the output that `lease` holds, with up to `repeated` bytes of its request."""
        await self._send_json(body, self.lease.held + repeated)

    async def _send_json(self, body: Json, size: int) -> None:
        block = await self._next_block(text := pieces(body), size)
        is_last = len(block) < _BLOCK_BYTES
        length = [(b"content-length", b"%d" % len(block))] if is_last else []
        headers = [*_JSON_HEADERS, *length]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        while len(block) >= _BLOCK_BYTES:
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
            block = await self._next_block(text, size)
        await self._send({"type": "http.response.body", "body": block})

    async def _send_stream(self, blocks: AsyncIterator[bytes]) -> None:
        response = EventSourceResponse(blocks, ping=0)
        response.raw_headers = list(_STREAM_HEADERS)
        await response(self._scope, self._receive, self._send)

    async def _chunk_blocks(self, reply: Reply, keep: Keep | None) -> AsyncIterator[bytes]:
        """Yields the stream's bytes. sse-starlette would need each event whole to frame it."""
        error_events: list[Json] = []
        try:
            async with aclosing(reply.chunks(self.lease, keep)) as groups:
                async for chunks, size in groups:
                    async for block in self._blocks(_events(chunks), size):
                        yield block
        except SamebitError as error:  # the status has been sent, so the error becomes an event
            error_events = [failure_of(error).body()]
        yield "".join([*_events(error_events), "data: [DONE]\n\n"]).encode()

    async def _blocks(self, text: Iterator[str], size: int) -> AsyncIterator[bytes]:
        while block := await self._next_block(text, size):
            yield block
            if len(block) < _BLOCK_BYTES:
                return

    async def _next_block(self, text: Iterator[str], size: int) -> bytes:
        if size <= _INLINE_BYTES:
            return read_block(text, _BLOCK_BYTES)
        return await self._thread_pools.run("reply", size, partial(read_block, text, _BLOCK_BYTES))


def _named_events(events: Iterable[Json]) -> Iterator[str]:
    for event in events:
        yield f"event: {event['type']}\n"
        yield from _events([event])


def _events(chunks: Iterable[Json]) -> Iterator[str]:
    for chunk in chunks:
        yield "data: "
        yield from pieces(chunk)
        yield "\n\n"
