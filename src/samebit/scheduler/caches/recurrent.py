"""Manages the states of recurrent layers, and their snapshots in the prefix cache."""

from collections import abc
from collections.abc import Collection
from dataclasses import dataclass, field

from samebit.cache.keys import BlockKey
from samebit.cache.tiers import TieredCache
from samebit.scheduler.caches.base import CacheManager
from samebit.scheduler.sequence import Sequence
from samebit.step import Chunk, StateSlots, StateWrite, Transfer

SLOTS_PER_SEQUENCE = 3  # the state that a chunk reads, the one it writes, and the last snapshot
MAX_DRAFTS = 16  # each needs a slot, to which a rejection of the next goes back
# A prompt gets snapshots at these distances from its end. The first clears a template's opening of
# the reply, which the next turn may spell differently. The others serve a new question about the
# same text.
SNAPSHOT_DISTANCES = (8, 128, 2048, 32768)


@dataclass
class _States:
    """The slots that one sequence holds."""

    current: int | None  # after its computed tokens, unless there are none
    spare: list[int]  # for its next chunk
    writes: list[StateWrite] = field(default_factory=list)  # of the chunk that is running
    latest: StateWrite | None = None  # the last one at a block's edge, unless that is published

    @property
    def slots(self) -> list[int]:
        written = [write.slot for write in (*self.writes, self.latest) if write]
        return [*self.spare, *written, *([] if self.current is None else [self.current])]


class RecurrentStateManager(CacheManager):
    """Gives each chunk a state to read and others to write. No state is ever changed in place.

    A state is as large as thousands of tokens' keys and values, so few are kept. A snapshot is a
    state at the end of a block, published under that block's key.
    """

    def __init__(self, cache: TieredCache, block_size: int, *, caching: bool) -> None:
        super().__init__(cache, block_size, caching=caching)
        self._states: dict[Sequence, _States] = {}

    def hits(self, keys: abc.Sequence[BlockKey]) -> Collection[int]:
        return {0, *(count for count, key in enumerate(keys, 1) if self.cache.has(key))}

    def can_attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> bool:
        """It leaves each sequence room for all its slots, or they would soon preempt each other."""
        is_spacious = SLOTS_PER_SEQUENCE * (len(self._states) + 1) <= self.pool.capacity
        return is_spacious and self.cache.fits(keys[-1:], 1)

    def attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> list[Transfer]:
        (*read, spare), restores = self.cache.acquire(keys[-1:], 1)
        self._states[sequence] = _States(read[0] if read else None, [spare])
        sequence.checkpoints.update(sequence.prompt.end - back for back in SNAPSHOT_DISTANCES)
        return restores

    def can_extend(self, sequence: Sequence, tokens: int) -> bool:
        has_few_drafts = tokens - sequence.num_tokens <= MAX_DRAFTS
        return has_few_drafts and self.pool.fits((), self._missing(sequence, tokens))

    def extend(self, sequence: Sequence, tokens: int) -> None:
        self._states[sequence].spare += self.pool.acquire((), self._missing(sequence, tokens))

    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """The snapshots within the chunk get slots only if some are left."""
        states, start = self._states[sequence], chunk.input.start
        end = chunk.input.end - chunk.drafts
        edges = self._checkpoints(sequence, start, end - 1)
        if self.caching and end != sequence.prompt.end:
            edges |= {end - end % self.block_size} - {end}
        writes = [StateWrite(end + count, states.spare.pop()) for count in range(chunk.drafts + 1)]
        for edge in sorted(edges, reverse=True):
            if edge > start and self.pool.fits((), 1):
                writes.append(StateWrite(edge, *self.pool.acquire((), 1)))
        states.writes = sorted(writes)
        return chunk._replace(states=StateSlots(states.current, tuple(states.writes)))

    def lend(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        states, first = self._states[sequence], sequence.num_computed_tokens
        start, end = chunk.input.start - first, chunk.input.end - first
        read = states.spare[start - 1] if start else states.current
        writes = (StateWrite(first + row + 1, states.spare[row]) for row in range(start, end))
        return chunk._replace(states=StateSlots(read, (*writes,)))

    def advance(self, sequence: Sequence, computed: int) -> None:
        states, start = self._states[sequence], sequence.num_computed_tokens
        if states.current is not None and sequence.restores:
            states.current = self._publish(sequence, StateWrite(start, states.current))
        finished = [] if states.current is None else [states.current]
        checkpoints = self._checkpoints(sequence, start, computed)
        for position, slot in states.writes:
            write = StateWrite(position, slot)
            if position in checkpoints:
                write = StateWrite(position, self._publish(sequence, write))
            if self.caching and position <= computed and position % self.block_size == 0:
                finished += [states.latest.slot] if states.latest else []
                states.latest = None
                if position not in checkpoints:
                    states.latest = StateWrite(position, *self.pool.acquire([slot], 0))
            if position == computed:
                states.current = write.slot
            else:
                finished.append(write.slot)
        self.pool.release([*finished, *states.spare])
        states.writes, states.spare = [], []

    def detach(self, sequence: Sequence) -> None:
        """Publishes the latest snapshot, from which the sequence or a chat's next turn resumes."""
        if states := self._states.pop(sequence, None):
            if latest := states.latest:
                states.latest = latest._replace(slot=self._publish(sequence, latest))
            self.pool.release(states.slots)

    def holdings(self) -> dict[Sequence, list[int]]:
        return {sequence: states.slots for sequence, states in self._states.items()}

    def _missing(self, sequence: Sequence, tokens: int) -> int:
        return max(0, 1 + tokens - sequence.num_tokens - len(self._states[sequence].spare))

    def _publish(self, sequence: Sequence, state: StateWrite) -> int:
        count = state.position // self.block_size
        return self.pool.publish(state.slot, *sequence.keys(count - 1, count, self.block_size))
