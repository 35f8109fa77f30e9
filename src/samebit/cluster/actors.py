"""Runs tensor-parallel ranks as Ray actors, which may be on different machines."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from samebit.cluster.placement import RankPlacement, Reservation, actor_options
from samebit.cluster.rank import Rank
from samebit.engine.args import EngineArgs
from samebit.errors import EngineDeadError, SamebitError


class RankActor(Rank):
    """A `Rank` as a Ray actor, with a blocking call that lets its owner detect its death."""

    def wait_forever(self) -> None:
        """Never returns, so a call to it ends only when the actor dies."""
        threading.Event().wait()


_Remote = ray.remote(concurrency_groups={"liveness": 1})(RankActor)


class RankActors:
    """Starts one model's ranks as Ray actors, and calls their methods. It implements `Ranks`."""

    def __init__(
        self, rank_placements: Sequence[RankPlacement], cleanup: ExitStack | None = None
    ) -> None:
        self._cleanup = cleanup or ExitStack()
        self._actors = [
            _Remote.options(**actor_options(group, bundle)).remote(bundle, assignment, host)
            for group, bundle, assignment, host in rank_placements
        ]
        for actor in self._actors:
            self._cleanup.callback(ray.kill, actor)
        self._liveness_calls = [
            actor.wait_forever.options(concurrency_group="liveness").remote().future()
            for actor in self._actors
        ]

    def call(self, method: str, *arguments: object) -> list[Any]:
        calls = [getattr(actor, method).remote(*arguments) for actor in self._actors]
        try:
            results: list[Any] = ray.get(calls)  # which raises as soon as any has failed
        except RayError as error:
            raise from_ray_error(error, "A rank") from error
        return results

    def check_health(self) -> None:
        for number, call in enumerate(self._liveness_calls):
            if call.done():
                raise EngineDeadError(f"Rank {number} has died.")

    def close(self) -> None:
        self._cleanup.close()


def start_rank_actors(args: EngineArgs, reservation: Reservation) -> RankActors:
    with ExitStack() as stack:
        rank_placements = stack.enter_context(reservation.held(args)).rank_placements(0)
        return RankActors(rank_placements, stack.pop_all())


def from_ray_error(error: RayError, subject: str) -> SamebitError:
    """Returns the `SamebitError` that an actor raised, or else Ray's error as one line."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, SamebitError):
        return cause
    lines = str(cause).strip().splitlines() or [""]
    return EngineDeadError(f"{subject} failed with {type(cause).__name__}: {lines[-1].strip()}")
