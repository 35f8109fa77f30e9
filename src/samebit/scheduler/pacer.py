"""Keeps one caller with many sequences from crowding out the others."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from samebit.scheduler.scheduler import Scheduler
from samebit.scheduler.sequence import Sequence

MOST_QUEUED = 8


@dataclass
class _Group:
    held: deque[Sequence]
    released: list[int] = field(default_factory=list)  # the ids of those that may be unfinished


class Pacer:
    """Hands a caller's sequences to the scheduler a few at a time.

    The scheduler serves first come, first served. A newcomer finds no more than `MOST_QUEUED` of
    each other caller's sequences ahead of it, and no caller in more than half of the places.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._share = -(-scheduler.limits.max_sequences // 2)
        self._groups: list[_Group] = []
        self._held: set[Sequence] = set()

    @property
    def held(self) -> int:
        return len(self._held)

    def add(self, sequences: Collection[Sequence]) -> None:
        self._held.update(sequences)
        self._release(group := _Group(deque(sequences)))
        if group.held:
            self._groups.append(group)

    def remove(self, sequences: Collection[Sequence]) -> None:
        """Wherever they are."""
        self._held.difference_update(sequences)
        for sequence in sequences:
            self._scheduler.remove(sequence)
        self.release()

    def release(self) -> None:
        """After each step. While it holds anything, the scheduler then has work."""
        for group in self._groups:
            self._release(group)
        self._groups = [group for group in self._groups if group.held]

    def _release(self, group: _Group) -> None:
        running = [key for key in group.released if key in self._scheduler.running]
        waiting = [key for key in group.released if key in self._scheduler.waiting]
        while group.held and len(waiting) < min(MOST_QUEUED, self._share - len(running)):
            if (sequence := group.held.popleft()) in self._held:
                self._held.remove(sequence)
                self._scheduler.add(sequence)
                waiting.append(sequence.id)
        group.released = running + waiting
