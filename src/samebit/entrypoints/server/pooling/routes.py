"""Adds the routes for embeddings, scores and rankings."""

from fastapi import FastAPI

from samebit.entrypoints.server import openapi
from samebit.entrypoints.server.budgets import Capacity
from samebit.entrypoints.server.guards import cache_salt
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.pooling.schemas import (
    EmbeddingBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from samebit.entrypoints.server.request_context import Context, RequestContext


def add_pooling_routes(app: FastAPI, api: Api, capacity: Capacity) -> None:
    texts = ["The moon pulls on the sea.", "Bread needs yeast."]
    ranking = openapi.example({"query": "What causes tides?", "documents": texts})
    scoring = openapi.example({"queries": "What causes tides?", "documents": texts})

    async def pool(body: PoolingBody, context: RequestContext) -> None:
        body.check_values()
        with capacity.take(body.count):
            body.cache_salt = cache_salt(context.scope, body.cache_salt)
            async with api.admitted(body.model) as own:
                reply = await own.pool(body, size=context.size)
                context.lease.add(reply.size)
                keep = context.begin_record(own, reply.entry)
                whole = await reply.lazy_whole(context.writer.lease, keep)
            await context.writer.send_whole(*whole)

    @app.post("/v1/embeddings", openapi_extra=openapi.example({"input": texts}))
    async def embeddings(body: EmbeddingBody, context: Context) -> None:
        """Returns a vector for each text."""
        await pool(body, context)

    @app.post("/v2/rerank", openapi_extra=ranking)
    @app.post("/v1/rerank", openapi_extra=ranking)
    @app.post("/rerank", include_in_schema=False)
    async def rerank(body: RerankBody, context: Context) -> None:
        """Sorts documents by their relevance to a query."""
        await pool(body, context)

    @app.post("/v1/score", openapi_extra=scoring)
    @app.post("/score", include_in_schema=False)
    async def score(body: ScoreBody, context: Context) -> None:
        """Scores pairs of a query and a document."""
        await pool(body, context)
