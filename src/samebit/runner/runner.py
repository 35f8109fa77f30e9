"""Executes step plans on one back end, and confines a failure to the chunk that caused it."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import NamedTuple, Protocol, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from samebit.backends.base import Adapter, Backend, Forward, Ops, Tensor
from samebit.loading.weight_cache import CachedMatrices
from samebit.models.base import Model
from samebit.runner.caches import LayerCaches
from samebit.step import (
    CacheKind,
    Chunk,
    ChunkResult,
    LogitsRequest,
    MemoryPlan,
    StepPlan,
    StepResult,
    Transfer,
)

logger = logging.getLogger(__name__)

Compiler: TypeAlias = Callable[[Callable[[Ops], Tensor], int], Forward]

NOT_FINITE = "The model produced a NaN or an infinity for this request."


class FailedTransfers(NamedTuple):
    """The transfers of one step that failed."""

    spills: frozenset[Transfer] = frozenset()
    restores: frozenset[Transfer] = frozenset()


class Executor(Protocol):
    """What the engine executes steps on: one `Runner`, or a group of tensor-parallel ranks."""

    adapters: WeakValueDictionary[str, Adapter]
    keeps_hidden: bool

    def execute(self, plan: StepPlan) -> StepResult: ...

    def discard(self, blocks: Mapping[CacheKind, Sequence[range]]) -> None:
        """Between steps, returns these blocks' memory and all swap space to the system."""

    def check_health(self) -> None:
        """Raises `EngineDeadError` if no more steps can run. It is quick and thread-safe."""

    def close(self) -> None: ...


class Runner:
    """Runs a model's forward pass and sampling for each `StepPlan`, and owns its KV cache."""

    def __init__(
        self,
        model: Model,
        backend: Backend,
        memory_plan: MemoryPlan,
        *,
        caches: LayerCaches | None = None,
        compiler: Compiler | None = None,
        cached_weights: CachedMatrices | None = None,
    ) -> None:
        """A tensor-parallel rank gives its own `caches` and `compiler`."""
        self.memory_plan = memory_plan
        self.caches = caches or LayerCaches(model.cache_specs, backend, memory_plan)
        self._backend, self._cached_weights = backend, cached_weights
        # LoRA adapters by digest. Each stays for as long as a request or a served name refers to
        # it.
        self.adapters: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self.keeps_hidden = False
        compiler = compiler or partial(backend.compile, requested_rows_only=True)
        self._forward = compiler(lambda ops: model(ops, self.caches.layers), memory_plan.max_rows)
        self._head, self._logit_cap = model.lm_head, model.logit_cap

    def execute(self, plan: StepPlan) -> StepResult:
        """Runs one step. A chunk that fails gets an error, and the other chunks are unaffected."""
        return self.compute(plan, self.transfer(plan))

    def transfer(self, plan: StepPlan) -> FailedTransfers:
        """Copies the plan's blocks to and from lower tiers. Returns the copies that failed."""
        restores = (t for chunk in plan.chunks for t in chunk.restores)
        failed = FailedTransfers(
            frozenset(t for t in plan.spills if not self.caches.spill(t)),
            frozenset(t for t in restores if not self.caches.restore(t)),
        )
        if plan.used_files and self.caches.files:
            self.caches.files.touch(plan.used_files)
        return failed

    def compute(
        self, plan: StepPlan, failed_transfers: FailedTransfers, *, isolate_failures: bool = True
    ) -> StepResult:
        """Runs the chunks whose blocks were restored.

        After an exception, `isolate_failures` runs each chunk again alone. Without it, the
        exception propagates and nothing runs twice.
        """
        results = {}
        for chunk in plan.chunks:
            if lost := tuple(t for t in chunk.restores if t in failed_transfers.restores):
                results[chunk.sequence_id] = ChunkResult(failed_restores=lost)
        ready = [chunk for chunk in plan.chunks if chunk.sequence_id not in results]
        ready.sort(key=lambda chunk: chunk.input.adapter or "")  # one matmul for each adapter
        started, run = (
            time.perf_counter(),
            self._isolate_failures if isolate_failures else self._run,
        )
        for chunk, result in zip(ready, run(ready) if ready else (), strict=True):
            results[chunk.sequence_id] = result
        if self._cached_weights:
            self._cached_weights.check_unchanged()
        in_order = tuple(results[chunk.sequence_id] for chunk in plan.chunks)
        unsaved = tuple(t for t in plan.spills if t in failed_transfers.spills)
        return StepResult(in_order, unsaved, time.perf_counter() - started)

    def discard(self, blocks: Mapping[CacheKind, Sequence[range]]) -> None:
        self.caches.discard(blocks)

    def check_health(self) -> None:
        """Does nothing: a local runner cannot fail between steps."""

    def close(self) -> None:
        """Lets the caches on disk finish writing."""
        if self.caches.files:
            self.caches.files.flush()
        if self._cached_weights:
            self._cached_weights.close()

    def _isolate_failures(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        try:
            return self._run(chunks)
        except Exception as error:
            self._backend.check_health()
            if len(chunks) == 1 and not chunks[0].drafts:
                logger.exception("A step failed for sequence %d.", chunks[0].sequence_id)
                return [ChunkResult(error=f"A step failed with {type(error).__name__}: {error}")]
        # A chunk has the same bits alone as in a batch, so running it again costs only time.
        return [self._isolate_failures([chunk.without_drafts()])[0] for chunk in chunks]

    def _run(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        non_finite_rows = self._forward.run(chunks, self.memory_plan.block_size, self.adapters)
        edges = [0, *accumulate(len(chunk.input.token_ids) for chunk in chunks)]
        requests = [
            LogitsRequest(first_row + row, token, num_logprobs)
            for chunk, first_row in zip(chunks, edges, strict=False)
            for row, token, num_logprobs in chunk.logits_requests
        ]
        if self._head is None:
            return self._pooled(chunks, edges, non_finite_rows)
        samples = self._forward.sample(self._head, requests, cap=self._logit_cap)
        outputs = zip(requests, samples, strict=True)
        results = []
        for chunk, begin, end in zip(chunks, edges, edges[1:], strict=False):
            own = list(islice(outputs, len(chunk.logits_requests)))
            failed = [request.row for request, sample in own if sample is None]
            finite_end = min(
                [end, *failed, *(row for row in non_finite_rows if begin <= row < end)]
            )
            if finite_end < end - chunk.drafts:
                results.append(ChunkResult(error=NOT_FINITE))
                continue
            finite = [
                (request.row, sample)
                for request, sample in own
                if sample and request.row < finite_end
            ]
            hidden = self._forward.output([row for row, _ in finite]) if self.keeps_hidden else None
            results.append(ChunkResult(tuple(sample for _, sample in finite), hidden=hidden))
        return results

    def _pooled(
        self, chunks: Sequence[Chunk], edges: Sequence[int], non_finite_rows: Sequence[int]
    ) -> list[ChunkResult]:
        results = []
        for chunk, (begin, end) in zip(chunks, pairwise(edges), strict=True):
            rows = self._forward.output([begin + request.row for request in chunk.logits_requests])
            is_spoilt = any(begin <= row < end for row in non_finite_rows)
            is_finite = not is_spoilt and np.isfinite(rows).all()
            results.append(ChunkResult(hidden=rows) if is_finite else ChunkResult(error=NOT_FINITE))
        return results
