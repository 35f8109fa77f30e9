"""The routes under /v1/responses: creating, retrieving and deleting a response."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable
from functools import partial

from fastapi import FastAPI, Request, Response

from samebit.entrypoints.server import openapi
from samebit.entrypoints.server.bodies import cost_of
from samebit.entrypoints.server.budgets import Capacity
from samebit.entrypoints.server.encoding import pieces, read_block
from samebit.entrypoints.server.errors import failure_of
from samebit.entrypoints.server.guards import cache_salt
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Keep
from samebit.entrypoints.server.openai.responses.encoder import ResponseEncoder, refusal_events
from samebit.entrypoints.server.openai.responses.request import ResponsesTranslation
from samebit.entrypoints.server.openai.responses.schemas import ResponsesBody
from samebit.entrypoints.server.openai.responses.store import STORE_BYTES, ResponseStore, Stored
from samebit.entrypoints.server.options import HttpOptions
from samebit.entrypoints.server.request_context import Context, RequestContext
from samebit.entrypoints.server.streaming import json_response
from samebit.entrypoints.server.translation.fields import Json
from samebit.errors import ContextLengthError, InvalidRequestError

_EXAMPLE = {"input": "Hello", "max_output_tokens": 16}


def add_responses_routes(app: FastAPI, api: Api, capacity: Capacity, options: HttpOptions) -> None:
    share = STORE_BYTES // max(1, len({*options.api_keys}))
    stores: defaultdict[str, ResponseStore] = defaultdict(partial(ResponseStore, share))

    @app.post("/v1/responses", openapi_extra=openapi.generation(_EXAMPLE))
    async def responses(body: ResponsesBody, context: Context) -> None:
        """Answers a chat in the Responses protocol, whole or as a stream."""
        with capacity.take(1):
            store = stores[cache_salt(context.scope, None)]
            async with api.admitted(body.model) as own:
                await _Turn(own, store, body, context).answer(options.parse_bytes)

    @app.get("/v1/responses/{response_id}")
    async def retrieve_response(response_id: str, request: Request) -> Response:
        """Returns a stored response."""
        if request.query_params.get("stream", "false").lower() != "false":
            raise InvalidRequestError("A stored response cannot be streamed again.", "stream")
        stored = stores[cache_salt(request.scope, None)].find(response_id)
        return Response(stored.response, media_type="application/json")

    @app.delete("/v1/responses/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Response:
        """Deletes a stored response."""
        stores[cache_salt(request.scope, None)].delete(response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


class _Turn:
    """Answers one request: reads its history from the store, runs it, and stores the result."""

    def __init__(
        self, api: Api, store: ResponseStore, body: ResponsesBody, context: RequestContext
    ) -> None:
        self._api, self._store, self._body, self._context = api, store, body, context

    async def answer(self, parse_bytes: int) -> None:
        body, context, writer = self._body, self._context, self._context.writer
        body.cache_salt = cache_salt(context.scope, body.cache_salt)
        turns = self._store.resume(body.previous_response_id) if body.previous_response_id else []
        size = context.size + sum(map(len, turns))
        context.lease.add(size)  # for the chat
        translate = partial(self._translate, turns, parse_bytes)
        translation, history_bytes = await self._api.thread_pools.run("body", size, translate)
        context.lease.add(history_bytes)
        try:
            encoder = await translation.prepare(self._api, size=size)
        except ContextLengthError as error:
            if not body.stream:
                raise
            # Codex shortens its history only if the stream itself reports this.
            return await writer.send_events(_group(refusal_events(body, failure_of(error)), size))
        context.lease.add(encoder.reply.size)
        keep = partial(
            self._keep, encoder, context.begin_record(self._api, encoder.reply.entry, turns)
        )
        if body.stream:
            return await writer.send_events(encoder.stream(writer.lease, context.size, keep))
        await encoder.run(writer.lease)
        await keep()
        return await writer.send_whole(encoder.whole(), context.size)

    def _translate(self, turns: list[bytes], parse_bytes: int) -> tuple[ResponsesTranslation, int]:
        """Returns the translation, and the bytes of memory that its history takes."""
        data = bytearray(b"[%b]" % b",".join(turns))
        if sum(cost := cost_of(data, parse_bytes)) > parse_bytes:
            message = (
                f"The history of previous_response_id is too large to parse in {parse_bytes >> 20} "
                "MiB. Start a new conversation."
            )
            raise InvalidRequestError(message, "previous_response_id")
        return ResponsesTranslation(self._body, json.loads(data)), cost.values

    async def _keep(self, encoder: ResponseEncoder, record: Keep | None) -> None:
        """Records and stores the response before the client sees its end, and may ask for it."""
        size = self._context.size + self._context.writer.lease.held
        await encoder.record(record, size)
        if self._body.store:
            turn = await self._api.thread_pools.run("reply", size, partial(self._encode, encoder))
            if turn.size <= self._store.max_turn_bytes:
                self._store.add(encoder.id, turn)
            else:
                encoder.head["store"] = False

    def _encode(self, encoder: ResponseEncoder) -> Stored:
        """Stops early where the result is too large to store."""
        most, body = self._store.max_turn_bytes, self._body
        items = read_block(pieces([*body.items, *encoder.as_input()]), most)[1:-1]
        return Stored(body.previous_response_id, items, read_block(pieces(encoder.whole()), most))


async def _group(events: Iterable[Json], size: int) -> AsyncGenerator[tuple[Iterable[Json], int]]:
    yield events, size
