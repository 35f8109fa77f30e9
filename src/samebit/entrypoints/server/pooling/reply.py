"""Runs a request for embeddings, scores or a ranking, and builds its JSON."""

import base64
import time
import uuid
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial

from samebit.backends.base import Floats
from samebit.engine.background import BackgroundEngine
from samebit.engine.inputs.pooling import PoolingInputs
from samebit.engine.outputs.pooling import PooledOutput, embedding, score
from samebit.entrypoints.server.budgets import Lease, unlimited_lease
from samebit.entrypoints.server.encoding import LazyList, as_data, lazy_map, lazy_text
from samebit.entrypoints.server.limits import check_pooled_tokens
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.reply import Json, Keep
from samebit.entrypoints.server.pooling.schemas import (
    EmbeddingBody,
    PairsBody,
    PoolingBody,
    RerankBody,
)
from samebit.entrypoints.server.thread_pools import ThreadPools
from samebit.loading.pooling import vector_size
from samebit.version import REVISION

_REQUEST_BYTES, _TOKEN_BYTES = 2**12, 56  # of memory, while a request runs
_NUMBER_BYTES = 24  # of JSON


class PoolingReply:
    """The response to one pooling request. Constructing it validates but runs nothing."""

    def __init__(
        self,
        engine: BackgroundEngine,
        body: PoolingBody,
        entry: ModelEntry,
        thread_pools: ThreadPools,
    ) -> None:
        body.check_values()
        prefix = (
            "rerank" if isinstance(body, RerankBody) else {"embed": "embd"}.get(body.task, "score")
        )
        self.id = f"{prefix}-{body.request_id or uuid.uuid4().hex}"
        self._engine, self._body, self.entry, self._thread_pools = engine, body, entry, thread_pools
        self._inputs = inputs = PoolingInputs(
            engine.input_processor,
            body.params(),
            request_id=self.id,
            cache_salt=body.cache_salt,
            priority=body.priority,
        )
        if isinstance(body, PairsBody):
            found = inputs.score(*body.pairs)
        else:
            assert isinstance(body, EmbeddingBody)
            found = inputs.embed(body.inputs)
        self._places: list[tuple[int, ...]] = []  # the requests of each result
        self.prompt_tokens = 0
        for place in found:
            self._places.append(place)
            self.prompt_tokens += sum(inputs.requests[index].input.end for index in place)
            check_pooled_tokens(body.count_field, self.prompt_tokens)

    @property
    def longest(self) -> int:
        """The tokens of the longest input."""
        return max((own.input.end for own in self._inputs.requests), default=0)

    @property
    def size(self) -> int:
        """An upper estimate of the memory that the engine requests hold, in bytes."""
        return sum(_REQUEST_BYTES + _TOKEN_BYTES * own.input.end for own in self._inputs.requests)

    async def whole(self) -> Json:
        """Runs the requests and returns the reply as plain data, with no memory limit."""
        with unlimited_lease() as lease:
            reply, _ = await self.lazy_whole(lease)
        return as_data(reply)

    async def lazy_whole(self, lease: Lease, keep: Keep | None = None) -> tuple[Json, int]:
        """Runs the requests. Returns the reply for `pieces` to encode, and about its bytes."""
        rows: dict[int, Floats] = {}
        async with aclosing(self._engine.batches(self._inputs.requests, lease.add)) as batches:
            async for batch in batches:
                rows |= {i: output.row for i, output in batch if isinstance(output, PooledOutput)}
        each = [[rows[index] for index in place] for place in self._places]
        size = len(each) * vector_size(self._inputs.pooling, self._engine.model.hidden_size)
        echoed = sum(map(len, self._body.pairs[1])) if isinstance(self._body, RerankBody) else 0
        make, created = partial(self._thread_pools.run, "reply", size), int(time.time())
        if keep:
            await keep(
                await make(lambda: self._whole(each, created)), _NUMBER_BYTES * size + echoed
            )
        return await make(lambda: self._whole(each, created)), _NUMBER_BYTES * size + echoed

    def _whole(self, each: Sequence[Sequence[Floats]], created: int) -> Json:
        return {
            "id": self.id,
            "object": "list",
            "created": created,
            "model": self.entry.name,
            "system_fingerprint": self._engine.model.fingerprint,
            "samebit_revision": REVISION,
            **self._results(each),
            "usage": dict.fromkeys(("prompt_tokens", "total_tokens"), self.prompt_tokens),
        }

    def _results(self, each: Sequence[Sequence[Floats]]) -> Json:
        body, inputs = self._body, self._inputs
        if isinstance(body, EmbeddingBody):
            vectors = (embedding(row, inputs.pooling, inputs.params) for (row,) in each)
            data = (
                {"index": index, "object": "embedding", "embedding": _encoded(vector, body)}
                for index, vector in enumerate(vectors)
            )
            return {"data": LazyList(data, 4)}
        scores = [score(rows, inputs.pooling, inputs.params) for rows in each]
        if not isinstance(body, RerankBody):
            return {
                "data": [{"index": i, "object": "score", "score": x} for i, x in enumerate(scores)]
            }
        _, documents = body.pairs

        def result(index: int) -> Json:
            shown = (
                {"document": {"text": lazy_text(documents[index])}} if body.return_documents else {}
            )
            return {"index": index, **shown, "relevance_score": scores[index]}

        ranked = sorted(range(len(scores)), key=lambda index: -scores[index])  # ties stay in order
        return {"results": lazy_map(result, ranked[: body.top_n or None])}


def _encoded(vector: Floats, body: EmbeddingBody) -> object:
    if body.encoding_format == "base64":
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return vector.tolist()
