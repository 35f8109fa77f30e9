"""The allocator of KV blocks, with the prefix cache's index and its LRU eviction."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from samebit.cache.keys import BlockKey

_MAX_CHANCES = 3


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


class BlockPool:
    """Allocates reference-counted KV blocks, and finds cached ones by key.

    A block is untouched (never used), empty, held by sequences, or idle. An idle block has no
    holder but is still published, which means that a lookup of its key finds it. Allocation takes
    empty blocks first, so that memory is touched only as the pool fills, then untouched ones, and
    evicts idle ones last. With `max_idle` idle blocks or more, it evicts before it touches another.
    """

    def __init__(
        self,
        capacity: int,
        on_evict: Callable[[int, BlockKey], None] | None = None,
        max_idle: float = math.inf,
        on_publish: Callable[[int, BlockKey], None] | None = None,
    ) -> None:
        self.capacity = capacity
        self._on_evict, self._on_publish = on_evict, on_publish
        self._max_idle = max_idle
        self._touched = 0
        self._empty: list[int] = []
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently released first
        self._block_of: dict[BlockKey, int] = {}
        self._key_of: dict[int, BlockKey] = {}
        self._chances = Counter[int]()  # how often eviction will yet pass over a block

    @property
    def held(self) -> int:
        """The number of blocks that sequences hold."""
        return len(self._ref_counts)

    def find(self, key: BlockKey) -> int | None:
        return self._block_of.get(key)

    def lookup(self, keys: Iterable[BlockKey]) -> list[int]:
        """Returns the blocks of the longest published prefix of `keys`. Changes nothing."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def fits(self, found: Sequence[int], fresh: int) -> bool:
        """Returns whether `acquire` would succeed with these arguments."""
        return self.held + sum(block in self._idle for block in found) + fresh <= self.capacity

    def acquire(self, found: Sequence[int], fresh: int) -> list[int]:
        """Holds the blocks that a lookup found, and `fresh` more. They must fit."""
        assert self.fits(found, fresh)
        for block in found:
            self._hold(block)
        return [*found, *(self._hold(self._take_free_block()) for _ in range(fresh))]

    def favor(self, blocks: Iterable[int]) -> None:
        """Makes eviction pass over each of these published blocks once more."""
        for block in blocks:
            self._chances[block] = min(_MAX_CHANCES, self._chances[block] + 1)

    def extend_table(self, table: list[int], length: int) -> bool:
        """Grows a block table to at least `length` blocks. Returns False if they do not fit."""
        if (missing := length - len(table)) <= 0:
            return True
        if fits := self.fits((), missing):
            table += self.acquire((), missing)
        return fits

    def release(self, blocks: Sequence[int]) -> None:
        """Drops one reference to each block of a table.

        Later blocks will be evicted first, because they are useless without the earlier ones.
        """
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] == 0:
                del self._ref_counts[block]
                if block in self._key_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def publish(self, block: int, key: BlockKey) -> int:
        """Adds a held, fully written block to the prefix cache. Returns the block to hold now.

        If the key is already published, the caller gets that block instead: both have the same
        bits.
        """
        published = self._block_of.setdefault(key, block)
        if published != block:
            self._hold(published)
            self.release([block])
        elif block not in self._key_of:
            self._key_of[block] = key
            if self._on_publish:
                self._on_publish(block, key)
        return published

    def publish_table(self, table: list[int], first: int, keys: Iterable[BlockKey]) -> None:
        """Publishes a block table's blocks from index `first` on, one for each key."""
        for index, key in enumerate(keys, first):
            table[index] = self.publish(table[index], key)

    def withdraw(self, block: int) -> None:
        """Removes a held block from the prefix cache, because its contents are invalid."""
        if (key := self._key_of.pop(block, None)) is not None:
            del self._block_of[key]

    def forget(self) -> None:
        """Empties the prefix cache. Sequences keep the blocks that they hold."""
        self._empty = sorted([*self._empty, *self._idle], reverse=True)  # to refill page by page
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()
        self._chances.clear()

    def vacant(self) -> list[range]:
        """Returns the ranges of empty and untouched blocks, whose memory may be discarded."""
        edges = pairwise([-1, *sorted([*self._ref_counts, *self._idle]), self.capacity])
        return [range(before + 1, after) for before, after in edges if before + 1 < after]

    def check_invariants(self, tables: Iterable[Sequence[int]]) -> None:
        """Asserts that the pool's state agrees with the block tables of all live sequences."""
        assert Counter(block for table in tables for block in table) == Counter(self._ref_counts)
        assert sorted([*self._empty, *self._ref_counts, *self._idle]) == list(range(self._touched))
        assert self._touched <= self.capacity
        assert {block: key for key, block in self._block_of.items()} == self._key_of
        assert (
            self._idle.keys() <= self._key_of.keys() <= self._idle.keys() | self._ref_counts.keys()
        )

    def _hold(self, block: int) -> int:
        self._idle.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        return block

    def _take_free_block(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self._touched < self.capacity and len(self._idle) < self._max_idle:
            self._touched += 1
            return self._touched - 1
        while self._chances[block := next(iter(self._idle))]:
            self._chances[block] -= 1
            self._idle.move_to_end(block)
        del self._idle[block]
        key = self._key_of.pop(block)
        del self._block_of[key]
        if self._on_evict:
            self._on_evict(block, key)
        return block
