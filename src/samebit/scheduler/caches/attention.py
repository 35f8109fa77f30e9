"""Manages the KV blocks of attention layers, with and without a sliding window."""

from collections import abc
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import takewhile

from samebit.cache.keys import BlockKey
from samebit.cache.pool import blocks_for
from samebit.cache.tiers import TieredCache
from samebit.scheduler.caches.base import CacheManager
from samebit.scheduler.sequence import Sequence
from samebit.step import Chunk, Transfer, WindowBlocks

# A later prompt hits if it parts from this one within so many tokens of its start or of its end.
KEPT_TOKENS = 512


@dataclass
class _Table:
    """A sequence's blocks, from its block number `first` on."""

    first: int
    blocks: list[int]


class FullAttentionManager(CacheManager):
    """Holds a block for every position of a sequence, and publishes each one when it is full."""

    def __init__(self, cache: TieredCache, block_size: int, *, caching: bool) -> None:
        super().__init__(cache, block_size, caching=caching)
        self._tables: dict[Sequence, _Table] = {}

    def hits(self, keys: abc.Sequence[BlockKey]) -> Collection[int]:
        return range(len(list(takewhile(self.cache.has, keys))) + 1)

    def can_attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> bool:
        return self.cache.fits(*self._wanted(sequence, keys))

    def attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> list[Transfer]:
        blocks, restores = self.cache.acquire(*self._wanted(sequence, keys))
        self._tables[sequence] = _Table(self._first(len(keys)), blocks)
        return restores

    def can_extend(self, sequence: Sequence, tokens: int) -> bool:
        return self.pool.fits((), self._missing(sequence, tokens))

    def extend(self, sequence: Sequence, tokens: int) -> None:
        if missing := self._missing(sequence, tokens):
            self._tables[sequence].blocks += self.pool.acquire((), missing)

    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        return chunk._replace(blocks=tuple(self._tables[sequence].blocks))

    def advance(self, sequence: Sequence, computed: int) -> None:
        table, size = self._tables[sequence], self.block_size
        start, end = sequence.num_computed_tokens // size, computed // size
        if sequence.restores:
            self._publish(sequence, range(table.first, start))
        if start < end:
            self._publish(sequence, self._worth_keeping(sequence, start, end))
        kept = blocks_for(sequence.num_tokens, size) - table.first  # the rest held rejected drafts
        behind = self._first(end) - table.first
        self.pool.release(table.blocks[:behind] + table.blocks[kept:])
        del table.blocks[kept:], table.blocks[:behind]
        table.first += behind

    def detach(self, sequence: Sequence) -> None:
        if table := self._tables.pop(sequence, None):
            self.pool.release(table.blocks)

    def holdings(self) -> dict[Sequence, list[int]]:
        return {sequence: table.blocks for sequence, table in self._tables.items()}

    def _first(self, count: int) -> int:
        """Returns the first block that the position after `count` blocks attends to."""
        return 0

    def _end(self, start: int, tokens: int) -> int:
        """Returns how many blocks a table must reach for a chunk at `start`."""
        return blocks_for(tokens, self.block_size)

    def _worth_keeping(self, sequence: Sequence, start: int, end: int) -> Iterable[int]:
        """Returns the blocks to publish, now that blocks [start, end) have become full."""
        return range(start, end)

    def _wanted(
        self, sequence: Sequence, keys: abc.Sequence[BlockKey]
    ) -> tuple[abc.Sequence[BlockKey], int]:
        end = self._end(len(keys) * self.block_size, sequence.num_tokens)
        return keys[self._first(len(keys)) :], end - len(keys)

    def _missing(self, sequence: Sequence, tokens: int) -> int:
        table = self._tables[sequence]
        end = self._end(sequence.num_computed_tokens, tokens)
        return max(0, end - table.first - len(table.blocks))

    def _publish(self, sequence: Sequence, numbers: Iterable[int]) -> None:
        table = self._tables[sequence]
        for number in numbers if self.caching else ():
            (key,) = sequence.keys(number, number + 1, self.block_size)
            index = number - table.first
            table.blocks[index] = self.pool.publish(table.blocks[index], key)


class SlidingWindowManager(FullAttentionManager):
    """Holds only the blocks that a sequence's window still covers.

    A hit needs the whole window before it. Blocks that are left behind stay cached only where a
    later prompt is likely to part from this one, so a long sequence touches little memory.
    """

    def __init__(
        self, cache: TieredCache, block_size: int, *, caching: bool, window: int, max_rows: int
    ) -> None:
        super().__init__(cache, block_size, caching=caching)
        self._window, self._max_rows = window, max_rows

    def hits(self, keys: abc.Sequence[BlockKey]) -> Collection[int]:
        hits, first_cached = {0}, 0
        for count, key in enumerate(keys, 1):
            if not self.cache.has(key):
                first_cached = count
            if first_cached <= self._first(count):
                hits.add(count)
        return hits

    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        table = self._tables[sequence]
        return chunk._replace(window=WindowBlocks(table.first, tuple(table.blocks)))

    def detach(self, sequence: Sequence) -> None:
        """Publishes the last window, from which the sequence or a chat's next turn can resume."""
        if (table := self._tables.get(sequence)) and not sequence.restores:
            end = sequence.num_computed_tokens // self.block_size
            self._publish(sequence, range(table.first, end))
        super().detach(sequence)

    def _first(self, count: int) -> int:
        return max(0, count * self.block_size + 1 - self._window) // self.block_size

    def _end(self, start: int, tokens: int) -> int:
        return blocks_for(min(tokens, start + self._max_rows), self.block_size)

    def _worth_keeping(self, sequence: Sequence, start: int, end: int) -> Iterable[int]:
        size, prompt_end = self.block_size, sequence.prompt.end
        tail = range(self._first((prompt_end - KEPT_TOKENS) // size), prompt_end // size)
        kept = {n for n in range(start, end) if n * size < KEPT_TOKENS or n in tail}
        for edge in self._checkpoints(sequence, start * size, end * size):
            kept.update(range(self._first(edge // size), edge // size))
        return sorted(kept)


def window_span(window: int, max_rows: int, block_size: int) -> int:
    """Returns the most blocks that one sequence holds in windowed layers."""
    return blocks_for(window - 1, block_size) + blocks_for(block_size - 1 + max_rows, block_size)
