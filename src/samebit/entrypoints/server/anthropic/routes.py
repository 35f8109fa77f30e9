"""The routes /v1/messages and /v1/messages/count_tokens."""

from functools import partial

from fastapi import FastAPI, Response

from samebit.entrypoints.server import openapi
from samebit.entrypoints.server.anthropic.request import MessagesTranslation
from samebit.entrypoints.server.anthropic.schemas import MessagesBody
from samebit.entrypoints.server.budgets import Capacity
from samebit.entrypoints.server.guards import cache_salt
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.request_context import Context, RequestContext
from samebit.entrypoints.server.streaming import json_response

_EXAMPLE = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16}


def add_messages_routes(app: FastAPI, api: Api, capacity: Capacity) -> None:
    post = partial(app.post, responses=openapi.ANTHROPIC_FAILURES)

    async def translate(body: MessagesBody, context: RequestContext) -> MessagesTranslation:
        context.lease.add(context.size)  # for the chat
        return await api.thread_pools.run("body", context.size, partial(MessagesTranslation, body))

    @post("/v1/messages", openapi_extra=openapi.generation(_EXAMPLE))
    async def messages(body: MessagesBody, context: Context) -> None:
        """Answers a chat in Anthropic's protocol, whole or as a stream."""
        with capacity.take(1):
            async with api.admitted(body.model) as own:
                await answer(own, body, context)

    async def answer(api: Api, body: MessagesBody, context: RequestContext) -> None:
        writer = context.writer
        body.cache_salt = cache_salt(context.scope, body.cache_salt)
        encoder = await (await translate(body, context)).prepare(api, size=context.size)
        context.lease.add(encoder.reply.size)
        keep = context.begin_record(api, encoder.reply.entry)

        async def record() -> None:
            await encoder.record(keep, writer.lease.held)

        if body.stream:
            await writer.send_events(encoder.stream(writer.lease, context.size, record))
        else:
            await encoder.run(writer.lease)
            await record()
            await writer.send_whole(encoder.whole(), context.size)

    @post("/v1/messages/count_tokens")
    async def count_tokens(body: MessagesBody, context: Context) -> Response:
        """Returns the length of the prompt that a Messages request would have."""
        translation = await translate(body, context)
        with translation.own_errors():
            count = await api.count_tokens(translation.chat, size=context.size)
        return json_response({"input_tokens": count})
