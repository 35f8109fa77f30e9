"""Monitors one replica from the front end, and reloads its model after Ray restarts it."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import ray
from ray.exceptions import GetTimeoutError, RayError

from samebit.cluster.actors import from_ray_error
from samebit.cluster.placement import Placement, actor_options
from samebit.cluster.replica import ReplicaActor, ReplicaInfo, ReplicaOutputs
from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError, EngineDeadError, SamebitError
from samebit.version import __version__

logger = logging.getLogger(__name__)

HEARTBEAT_TIMEOUT_SECONDS = 10  # a replica that is silent for this long counts as dead
_RETRY_SECONDS, _SLOW_RETRY_SECONDS = 0.5, 30
_STOP_SECONDS = 30  # for its writes to the caches on disk

Event: TypeAlias = ReplicaOutputs | Literal["up", "down"]


class ReplicaSupervisor:
    """The front end's handle on one replica: sends it calls, polls it and restarts it."""

    def __init__(self, number: int, placement: Placement) -> None:
        self.number = number
        self.is_up = True
        self._placement = placement
        self._actor = ReplicaActor.options(**actor_options(placement.groups[number], 0)).remote()
        self._calls: deque[Future[None]] = deque()  # whose results have not been checked
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None

    def ready(self) -> Any:
        return self._actor.__ray_ready__.remote()

    def start(self, args: EngineArgs, *, is_restart: bool = False) -> Any:
        """Starts loading the model. Returns a Ray reference to the `ReplicaInfo`.

        On a restart the other replicas already have their memory, so the free memory is not
        divided.
        """
        if not (rank_placements := self._placement.rank_placements(self.number)):
            raise EngineDeadError("Ray has no node with room for it.")
        if is_restart:
            rank_placements = [
                rank._replace(assignment=rank.assignment._replace(sharers=1))
                for rank in rank_placements
            ]
        return self._actor.start.remote(__version__, args, rank_placements)

    def monitor(
        self,
        args: EngineArgs,
        first: ReplicaInfo,
        on_event: Callable[["ReplicaSupervisor", Event], None],
    ) -> None:
        """Starts a thread that sends the replica's outputs and status to `on_event`, in order.

        A restarted replica must have the fingerprint and the block count of `first`.
        """
        args = replace(args, num_gpu_blocks_override=first.plan.blocks)
        name = f"samebit-replica-{self.number}"
        self._thread = threading.Thread(None, self._run, name, (args, first, on_event), daemon=True)
        self._thread.start()

    def call(self, method: str, *arguments: object) -> Future[None]:
        """Calls a replica's method without waiting.

        If the call fails, the replica counts as dead, because its state is then unknown.
        """
        self._calls.append(future := getattr(self._actor, method).remote(*arguments).future())
        return future  # type: ignore[no-any-return]

    def close(self) -> None:
        self._closed.set()
        if self.is_up:
            ray.wait([self._actor.stop.remote()], timeout=_STOP_SECONDS)
        ray.kill(self._actor)
        if self._thread:
            self._thread.join()

    def _run(
        self,
        args: EngineArgs,
        first: ReplicaInfo,
        on_event: Callable[["ReplicaSupervisor", Event], None],
    ) -> None:
        reported = None
        while not self._closed.is_set():
            try:
                if not self.is_up:
                    info = self._wait(self.start(args, is_restart=True))
                    require_fingerprint(first.fingerprint, info)
                    self._calls.clear()
                    on_event(self, "up")
                    self.is_up, reported = True, None
                    logger.info("Replica %d is back.", self.number)
                on_event(self, self._poll())
            except (RayError, SamebitError) as error:
                cause = from_ray_error(error, "It") if isinstance(error, RayError) else error
                if self.is_up:
                    self.is_up = False
                    on_event(self, "down")
                if type(cause) is not reported and not self._closed.is_set():
                    logger.warning("Replica %d is down. %s", self.number, cause)
                reported = type(cause)
                self._closed.wait(
                    _RETRY_SECONDS if reported is EngineDeadError else _SLOW_RETRY_SECONDS
                )

    def _wait(self, start: Any) -> ReplicaInfo:
        """Waits for a replica to load, with no time limit, unless the supervisor is closed."""
        while not ray.wait([start], timeout=_RETRY_SECONDS)[0]:
            if self._closed.is_set():
                raise EngineDeadError("It was closed.")
        return ray.get(start)  # type: ignore[no-any-return]

    def _poll(self) -> ReplicaOutputs:
        while self._calls and self._calls[0].done():
            self._calls.popleft().result()
        outputs = self._actor.poll.options(concurrency_group="poll").remote()
        try:
            return ray.get(outputs, timeout=HEARTBEAT_TIMEOUT_SECONDS)  # type: ignore[no-any-return]
        except GetTimeoutError as error:
            ray.kill(self._actor, no_restart=False)
            raise EngineDeadError(
                f"It has been silent for {HEARTBEAT_TIMEOUT_SECONDS} s."
            ) from error


def require_fingerprint(wanted: str, info: ReplicaInfo) -> None:
    if info.fingerprint != wanted:
        raise ConfigError(
            f"A replica has the fingerprint {info.fingerprint}, and the front end {wanted}. "
            "Give every machine the same files, or name a commit with --revision."
        )
