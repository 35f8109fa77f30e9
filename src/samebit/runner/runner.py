"""Executes step plans."""

import logging
from collections.abc import Sequence
from itertools import accumulate, islice

from samebit.backends.base import Backend
from samebit.models.decoder import Decoder
from samebit.step import Chunk, ChunkResult, Query, StepPlan, StepResult

logger = logging.getLogger(__name__)

NOT_FINITE = "The model produced a NaN or an infinity for this request."


def kv_block_bytes(model: Decoder, backend: Backend, block_size: int) -> int:
    return len(model.layers) * backend.kv_slot_bytes(model.kv_shape) * block_size


class Runner:
    def __init__(
        self, model: Decoder, backend: Backend, *, blocks: int, block_size: int, max_rows: int
    ) -> None:
        self.caches = [backend.kv_layer(model.kv_shape, blocks * block_size) for _ in model.layers]
        self._forward = backend.compile(lambda ops: model(ops, self.caches), max_rows)
        self._head = model.lm_head
        self._block_size = block_size

    def execute(self, plan: StepPlan) -> StepResult:
        """Never raises: a chunk that cannot be computed gets an error, and no other does."""
        return StepResult(tuple(self._isolate_failures(plan.chunks)))

    def _isolate_failures(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        try:
            return self._run(chunks)
        except Exception as error:
            if len(chunks) == 1:
                logger.exception("A step failed for sequence %d.", chunks[0].sequence_id)
                return [ChunkResult(error=f"A step failed with {type(error).__name__}: {error}")]
        # A chunk has the same bits alone as in a batch, so the innocent ones lose only time.
        return [self._isolate_failures([chunk])[0] for chunk in chunks]

    def _run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        broken_rows = self._forward.run(chunks, self._block_size)
        edges = [0, *accumulate(len(chunk.input.token_ids) for chunk in chunks)]
        queries = [
            Query(first_row + row, token, top_count)
            for chunk, first_row in zip(chunks, edges, strict=False)
            for row, token, top_count in chunk.queries
        ]
        answers = iter(self._forward.pick(self._head, queries))
        results = []
        for chunk, begin, end in zip(chunks, edges, edges[1:], strict=False):
            picks = tuple(pick for pick in islice(answers, len(chunk.queries)) if pick is not None)
            broken = any(begin <= row < end for row in broken_rows)
            failed = broken or len(picks) < len(chunk.queries)
            results.append(ChunkResult(error=NOT_FINITE) if failed else ChunkResult(picks))
        return results
