"""The code that runs in each data-parallel replica's Ray actor."""

import copy
import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import ray

from samebit.cluster.actors import RankActors
from samebit.cluster.placement import RankPlacement
from samebit.cluster.rank_group import build_on_ranks
from samebit.cluster.settings import require_version
from samebit.engine.args import EngineArgs
from samebit.engine.background import BackgroundEngine
from samebit.engine.core import Delta, EngineLoad
from samebit.engine.inputs.processor import Request
from samebit.engine.outputs.output_queue import OutputQueue
from samebit.engine.startup.build import build_engine
from samebit.engine.startup.worker import LoadResult
from samebit.errors import EngineDeadError
from samebit.step import MemoryPlan

HEARTBEAT_SECONDS = 0.5


class ReplicaInfo(NamedTuple):
    """What a replica reports after it has loaded its model."""

    fingerprint: str
    plan: MemoryPlan
    loaded: LoadResult
    summary: str


class ReplicaRequest(NamedTuple):
    """A request in the form that is sent to a replica.

    Its id is a dispatch id, which is new each time that the request is sent. Objects that belong to
    one process, the grammar and the adapter, travel beside it as data.
    """

    request: Request
    grammar: tuple[str, bytes] | None  # its source and its first mask
    adapter_data: Any  # a reference into Ray's object store, if it has an adapter


class ReplicaOutputs(NamedTuple):
    """The deltas that a replica has produced since the last poll, and its current load."""

    deltas: Sequence[tuple[int, tuple[Any, ...]]]  # a dispatch id, and a `Delta`'s other fields
    load: EngineLoad


class _ForwardingQueue(OutputQueue):
    """An output queue that keeps deltas unprocessed, for the front end to poll."""

    def __init__(self, requests: Sequence[Request], replica: "_ReplicaState") -> None:
        self.requests = requests
        self._replica = replica

    def put(self, item: Delta | EngineDeadError) -> None:
        if isinstance(item, Delta):
            self._replica.deltas.append(item)
        self._replica.has_outputs.set()


class _ReplicaState:
    def __init__(self, engine: BackgroundEngine) -> None:
        self.engine = engine
        self.requests: dict[object, Request] = {}  # by dispatch id
        self.deltas: deque[Delta] = deque()
        self.has_outputs = threading.Event()


class Replica:
    """One data-parallel replica: a Ray actor that runs a whole engine for the front end.

    It has no engine until `start` is called, which is needed again after Ray restarts it. Its calls
    may run out of order.
    """

    def __init__(self) -> None:
        self._state: _ReplicaState | None = None

    def start(
        self, version: str, args: EngineArgs, rank_placements: Sequence[RankPlacement]
    ) -> ReplicaInfo:
        require_version(version)
        self.stop()
        assignment, ranks = rank_placements[0].assignment, args.tensor_parallel_size
        args = replace(args, disable_log_stats=True, disable_log_requests=True)
        if len(rank_placements) > 1:
            assignment.apply(args.threads)
            built = build_on_ranks(args, partial(RankActors, rank_placements))
        else:
            threads = assignment.apply(args.threads and args.threads * ranks)
            args = replace(args, threads=max(1, threads // ranks))
            built = (build_on_ranks if ranks > 1 else build_engine)(
                args, sharers=assignment.sharers
            )
        self._state = _ReplicaState(BackgroundEngine(args, built.input_processor, built.engine))
        return ReplicaInfo(
            built.input_processor.model.fingerprint, built.plan, built.loaded, built.summary
        )

    def submit(self, dispatched: Sequence[ReplicaRequest], fair: bool) -> None:
        state = self._require_state()
        requests = [_unpack_request(state.engine, packed) for packed in dispatched]
        state.requests.update((request.id, request) for request in requests)
        state.engine.submit(_ForwardingQueue(requests, state), fair=fair)

    def abort(self, dispatch_ids: Sequence[int]) -> None:
        """Aborts requests, and ignores unknown ids.

        Such a request has ended or has not yet arrived. If it arrives later, its deltas make the
        front end abort it again.
        """
        state = self._require_state()
        state.engine.abort(filter(None, map(state.requests.get, dispatch_ids)))

    def reset_prefix_cache(self) -> None:
        self._require_state().engine.reset_prefix_cache().result()

    def poll(self) -> ReplicaOutputs:
        """Returns the new outputs, after waiting up to one heartbeat for some."""
        state = self._require_state()
        state.has_outputs.wait(HEARTBEAT_SECONDS)
        state.has_outputs.clear()
        state.engine.check_health()
        deltas = [state.deltas.popleft() for _ in range(len(state.deltas))]
        for delta in deltas:
            if (delta.finish or delta.error) and not state.engine.engine.is_live(delta.request):
                state.requests.pop(delta.request.id, None)
        dispatch_ids: list[Any] = [delta.request.id for delta in deltas]
        return ReplicaOutputs(
            [*zip(dispatch_ids, (d[1:] for d in deltas), strict=True)], state.engine.stats.load()
        )

    def stop(self) -> None:
        """Closes the engine, which finishes its writes to the caches on disk."""
        state, self._state = self._state, None
        if state:
            state.engine.close()

    def _require_state(self) -> _ReplicaState:
        if self._state is None:
            raise EngineDeadError("Its process has been restarted.")
        return self._state


def pack_request(request: Request, adapter_data: object, **changes: Any) -> ReplicaRequest:
    """Prepares a request to be sent to a replica, with `changes` to its fields."""
    grammar, constraints = request.constraints.grammar, request.constraints._replace(grammar=None)
    params = copy.copy(request.params)  # `replace` would check every id in it again
    params.structured_outputs = params.guided_decoding = None
    request = replace(
        request, prompt=None, adapter=None, constraints=constraints, params=params, **changes
    )
    return ReplicaRequest(
        request, (grammar.source, grammar.first_mask) if grammar else None, adapter_data
    )


def _unpack_request(engine: BackgroundEngine, packed: ReplicaRequest) -> Request:
    request, compiled, data = packed
    grammar = adapter = None
    if compiled:
        grammar = engine.model.grammars.adopt(*compiled, request.cache_salt)
    if digest := request.input.adapter:
        adapter = engine.input_processor.adapters.adopt(digest, lambda: ray.get(data))
    return replace(
        request, adapter=adapter, constraints=request.constraints._replace(grammar=grammar)
    )


ReplicaActor = ray.remote(max_restarts=-1, max_concurrency=8, concurrency_groups={"poll": 1})(
    Replica
)
