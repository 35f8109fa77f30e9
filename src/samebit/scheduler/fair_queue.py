"""Keeps one caller with many sequences from crowding out the others."""

from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.sequence import Sequence

MAX_QUEUED = 8

Choice = TypeVar("Choice", bound=Hashable)


@dataclass
class _Group(Generic[Choice]):
    held: deque[Choice]
    released: list[int] = field(default_factory=list)  # ids of sequences that may be unfinished


class FairQueue(Generic[Choice]):
    """Feeds each caller's sequences to the scheduler a few at a time, so that none starves.

    The scheduler is first come, first served. With this queue in front, a new request finds at most
    `MAX_QUEUED` of each other caller's sequences ahead of it, and no caller has more than half of
    the running slots. Texts to pool are over in a step, so they go on until they fill one.
    A choice gets its `Sequence` only when it is released.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        create_sequence: Callable[[Choice], Sequence],
        *,
        pools: bool = False,
    ) -> None:
        self._pools = pools
        self._scheduler = scheduler
        self._create_sequence = create_sequence
        self._max_per_caller = -(-scheduler.limits.max_sequences // 2)
        self._groups: list[_Group[Choice]] = []
        self._held: set[Choice] = set()

    @property
    def held(self) -> int:
        """The number of choices that have not been released to the scheduler."""
        return len(self._held)

    def add(self, choices: Collection[Choice]) -> None:
        self._held.update(choices)
        self._release(group := _Group(deque(choices)))
        if group.held:
            self._groups.append(group)

    def discard(self, choice: Choice) -> None:
        self._held.discard(choice)
        if not self._held:
            self._groups = []

    def release(self) -> None:
        """Gives the scheduler as many choices as the limits allow. Call it before each step."""
        for group in self._groups:
            self._release(group)
        self._groups = [group for group in self._groups if group.held]

    def _release(self, group: _Group[Choice]) -> None:
        running = [key for key in group.released if key in self._scheduler.running]
        waiting = [key for key in group.released if key in self._scheduler.waiting]
        rows = sum(self._scheduler.waiting[key].num_tokens for key in waiting)
        while group.held and len(waiting) + len(running) < self._max_per_caller:
            has_spare_rows = self._pools and rows < self._scheduler.limits.max_step_tokens
            if len(waiting) >= MAX_QUEUED and not has_spare_rows:
                break
            if (choice := group.held.popleft()) in self._held:
                self._held.remove(choice)
                self._scheduler.add(sequence := self._create_sequence(choice))
                waiting.append(sequence.id)
                rows += sequence.num_tokens
        group.released = running + waiting
