"""The front end of data parallelism, which routes requests to replicas and fails them over."""

import itertools
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import ray
from ray.exceptions import RayError

from samebit.cluster.actors import from_ray_error
from samebit.cluster.placement import Reservation
from samebit.cluster.replica import ReplicaInfo, ReplicaOutputs, ReplicaRequest, pack_request
from samebit.cluster.routing import Router, prefix_keys
from samebit.cluster.settings import portable
from samebit.cluster.supervisor import (
    HEARTBEAT_TIMEOUT_SECONDS,
    Event,
    ReplicaSupervisor,
    require_fingerprint,
)
from samebit.engine.args import EngineArgs
from samebit.engine.core import Delta, EngineLoad
from samebit.engine.inputs.processor import InputProcessor, Request, ResumeState
from samebit.engine.startup.metadata import ModelMetadata
from samebit.engine.startup.speculation import speculative_config
from samebit.errors import EngineDeadError, GenerationError, SamebitError
from samebit.loading.adapter_data import AdapterData
from samebit.scheduler.scheduler import SchedulerCounts
from samebit.scheduler.sequence import Finish

logger = logging.getLogger(__name__)

MAX_RETRIES = 3  # after more replica failures a request fails, because it may cause them
NO_REPLICA_UP = "No replica is up. They are being restarted."
_IDLE = EngineLoad(0, 0, 0.0, SchedulerCounts())


@dataclass(eq=False)
class _Job:
    """A request in flight, with the output so far from which it can be resumed."""

    request: Request
    unfinished: dict[int, ResumeState]
    fair: bool
    replica_failures: int = 0
    assignment: tuple[ReplicaSupervisor, int] | None = None  # its replica and dispatch id


class ReplicaPool:
    """An `EngineCore` that spreads requests over data-parallel replicas.

    If a replica dies, its requests resume on another from their last token. The supervisors'
    threads only queue events. Everything else runs on the engine's thread.
    """

    def __init__(
        self,
        args: EngineArgs,
        supervisors: dict[ReplicaSupervisor, ReplicaInfo],
        cleanup: ExitStack,
    ) -> None:
        self.supervisors = list(supervisors)
        self._args, self._infos, self._cleanup = args, supervisors, cleanup
        self.blocks = min(info.plan.blocks for info in supervisors.values())
        pool_tokens = self.blocks * args.block_size
        self._router = Router[ReplicaSupervisor](pool_tokens if args.enable_prefix_caching else 0)
        self._events: deque[tuple[ReplicaSupervisor, Event]] = deque()
        self._deltas: list[Delta] = []
        self._jobs: dict[Request, _Job] = {}
        self._by_dispatch_id: dict[int, _Job] = {}
        self._dispatch_ids = itertools.count()
        # The number of unfinished sequences on each replica that is up.
        self._num_sequences = dict.fromkeys(supervisors, 0)
        # The counts of replicas that have died, and each replica's latest load. They are one tuple
        # so that `load` reads a consistent pair from any thread.
        self._loads = (_IDLE.counts, dict.fromkeys(supervisors, _IDLE))
        self._resumed = 0
        self._adapter_refs: WeakKeyDictionary[AdapterData, object] = WeakKeyDictionary()

    @property
    def has_work(self) -> bool:
        return bool(self._events or self._deltas)

    def start(self, wake: Callable[[], None]) -> None:
        def on_event(supervisor: ReplicaSupervisor, event: Event) -> None:
            self._events.append((supervisor, event))
            wake()

        for supervisor, info in self._infos.items():
            supervisor.monitor(self._args, info, on_event)

    def step(self) -> list[Delta]:
        for _ in range(len(self._events)):
            match self._events.popleft():
                case supervisor, ReplicaOutputs() as outputs:
                    self._receive(supervisor, outputs)
                case supervisor, "up":
                    self._num_sequences[supervisor] = 0
                case supervisor, "down":
                    self._fail_over(supervisor)
        deltas, self._deltas = self._deltas, []
        return deltas

    def add(self, *requests: Request, fair: bool = False) -> None:
        for request in requests:
            choices = {number: ResumeState() for number in range(request.params.n)}
            self._jobs[request] = _Job(request, choices, fair)
        self._send([self._jobs[request] for request in requests])

    def abort(self, request: Request) -> list[Delta]:
        if (job := self._jobs.get(request)) is None:
            return []
        if job.assignment:
            job.assignment[0].call("abort", [job.assignment[1]])
        self._end(job)
        return [
            Delta(request, number, cached_tokens=state.cached_tokens or 0, finish=Finish("abort"))
            for number, state in job.unfinished.items()
        ]

    def reset_prefix_cache(self) -> None:
        wait(
            [supervisor.call("reset_prefix_cache") for supervisor in self._num_sequences],
            HEARTBEAT_TIMEOUT_SECONDS,
        )
        for supervisor in self._num_sequences:
            self._router.forget(supervisor)

    def is_live(self, request: Request) -> bool:
        return request in self._jobs

    def load(self) -> EngineLoad:
        retired, living = self._loads
        loads = list(living.values())
        return EngineLoad(
            running=sum(load.running for load in loads),
            waiting=sum(load.waiting for load in loads),
            kv_usage=sum(load.kv_usage for load in loads) / max(1, len(self._num_sequences)),
            counts=SchedulerCounts.total([retired, *(load.counts for load in loads)]),
            replicas=len(self._num_sequences),
            resumed_requests=self._resumed,
        )

    def check_health(self) -> None:
        if not any(supervisor.is_up for supervisor in self.supervisors):
            raise EngineDeadError(NO_REPLICA_UP)

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, jobs: Sequence[_Job]) -> None:
        batches = defaultdict[tuple[ReplicaSupervisor, bool], list[ReplicaRequest]](list)
        for job in jobs:
            if not self._num_sequences:
                self._fail(job, EngineDeadError(NO_REPLICA_UP))
                continue
            try:
                data = self._adapter_ref(job.request)
            except RayError as error:
                self._fail(job, GenerationError(str(from_ray_error(error, "Storing its adapter"))))
                continue
            supervisor = self._router.route(
                prefix_keys(job.request, len(jobs)), self._num_sequences
            )
            job.assignment = (supervisor, dispatch_id := next(self._dispatch_ids))
            self._by_dispatch_id[dispatch_id] = job
            self._num_sequences[supervisor] += len(job.unfinished)
            batches[supervisor, job.fair].append(
                pack_request(job.request, data, id=dispatch_id, resumed=job.unfinished)
            )
        for (supervisor, fair), batch in batches.items():
            supervisor.call("submit", batch, fair)

    def _adapter_ref(self, request: Request) -> object:
        if request.adapter is None:
            return None
        if (data := request.adapter.weights) not in self._adapter_refs:
            self._adapter_refs[data] = ray.put(data)
        return self._adapter_refs[data]

    def _receive(self, supervisor: ReplicaSupervisor, outputs: ReplicaOutputs) -> None:
        self._loads[1][supervisor], unknown_ids = outputs.load, set()
        for dispatch_id, fields in outputs.deltas:
            job = self._by_dispatch_id.get(dispatch_id)
            if job:
                self._record_delta(job, supervisor, Delta(job.request, *fields))
            else:
                unknown_ids.add(dispatch_id)
        if unknown_ids:
            supervisor.call("abort", list(unknown_ids))

    def _record_delta(self, job: _Job, supervisor: ReplicaSupervisor, delta: Delta) -> None:
        self._deltas.append(delta)
        state = job.unfinished[delta.choice]
        state.output_ids += (sample.token_id for sample in delta.samples)
        state.scored += len(delta.prompt_samples)
        if delta.samples:
            state.cached_tokens = delta.cached_tokens
        if delta.finish:
            del job.unfinished[delta.choice]
            self._num_sequences[supervisor] -= 1
        if delta.error or not job.unfinished:
            self._end(job)

    def _fail_over(self, supervisor: ReplicaSupervisor) -> None:
        interrupted = [
            job for job in self._jobs.values() if job.assignment and job.assignment[0] is supervisor
        ]
        for job in interrupted:
            self._unassign(job)
            job.replica_failures += 1
            if job.replica_failures > MAX_RETRIES:
                message = f"{job.replica_failures} replicas died while running this request."
                self._fail(job, GenerationError(message))
        retired, living = self._loads
        self._loads = (
            SchedulerCounts.total([retired, living[supervisor].counts]),
            living | {supervisor: _IDLE},
        )
        del self._num_sequences[supervisor]
        self._router.forget(supervisor)
        self._send([job for job in interrupted if self.is_live(job.request)])
        self._resumed += sum(self.is_live(job.request) for job in interrupted)

    def _fail(self, job: _Job, error: SamebitError) -> None:
        self._deltas.append(Delta(job.request, min(job.unfinished), error=error))
        self._end(job)

    def _end(self, job: _Job) -> None:
        self._unassign(job)
        del self._jobs[job.request]

    def _unassign(self, job: _Job) -> None:
        if job.assignment:
            (supervisor, dispatch_id), job.assignment = job.assignment, None
            self._num_sequences[supervisor] -= len(job.unfinished)
            del self._by_dispatch_id[dispatch_id]


def open_replica_pool(
    given: EngineArgs, reservation: Reservation
) -> tuple[InputProcessor, ReplicaPool]:
    """Starts the replicas on Ray. This process reads all of the model except its weights."""
    speculative_config(given)  # rejects bad settings before Ray starts
    metadata, args = ModelMetadata(given), portable(given)
    with ExitStack() as stack:
        placement, supervisors = stack.enter_context(reservation.held(args)), []
        for number in range(args.data_parallel_size):
            supervisors.append(ReplicaSupervisor(number, placement))
            stack.callback(supervisors[-1].close)
        try:
            # All processes exist before any loads, so that all see the same free memory.
            ray.get([supervisor.ready() for supervisor in supervisors])
            infos: list[ReplicaInfo] = ray.get(
                [supervisor.start(args) for supervisor in supervisors]
            )
        except RayError as error:
            raise from_ray_error(error, "A replica") from error
        shortest = min(infos, key=lambda replica: replica.plan.max_model_len)
        input_processor = metadata.input_processor(
            shortest.loaded, shortest.plan.max_model_len, prepare=lambda data: data
        )
        stack.callback(input_processor.model.grammars.close)
        for number, replica in enumerate(infos):
            require_fingerprint(input_processor.model.fingerprint, replica)
            logger.info("Replica %d: %s", number, replica.summary)
        return input_processor, ReplicaPool(
            args, dict(zip(supervisors, infos, strict=True)), stack.pop_all()
        )
