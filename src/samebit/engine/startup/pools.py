"""Divides the KV pool's memory among the kinds of cache that a model has."""

from bisect import bisect_right
from dataclasses import dataclass

from samebit.cache.pool import blocks_for
from samebit.cache.tiers import MIN_SNAPSHOTS
from samebit.scheduler.caches.attention import KEPT_TOKENS, window_span
from samebit.scheduler.caches.recurrent import SLOTS_PER_SEQUENCE
from samebit.step import PerKind

MAX_POOL_TOKENS = 2**30  # the kernels number slots in 32 bits

_MIN_STATES = 16
_MIN_SHARE = 3  # windows and states each get at least the full blocks' bytes, divided by this
# The length of a sequence, for deciding how many a pool should serve. Recurrent states make short
# sequences costly, so such a model's pool is planned for longer ones.
_SEQUENCE_TOKENS, _RECURRENT_SEQUENCE_TOKENS = 256, 2048


@dataclass(frozen=True)
class PoolLayout:
    """Derives the size of each kind's pool from one number: the blocks for full attention.

    One whole context needs only a window and a few states. The blocks beyond it serve more
    sequences, which may be short, so they come with as many windowed blocks and with states. A
    long context may leave no such blocks, so these kinds also have a share of its memory.
    """

    sizes: PerKind  # of a block, in bytes
    window: int | None
    context: int
    block_size: int
    max_rows: int
    max_sequences: int

    @property
    def frees_windows(self) -> bool:
        """A window that is nearly the context saves nothing, so it shares the full blocks."""
        return self.window is not None and self._span < self.context_blocks

    @property
    def block_bytes(self) -> PerKind:
        full, window, state = self.sizes
        return self.sizes if self.frees_windows else PerKind(full + window, 0, state)

    @property
    def context_blocks(self) -> int:
        return blocks_for(self.context, self.block_size)

    @property
    def sequence_blocks(self) -> int:
        tokens = _RECURRENT_SEQUENCE_TOKENS if self.sizes.state else _SEQUENCE_TOKENS
        return blocks_for(min(self.context, tokens), self.block_size)

    def capacities(self, blocks: int) -> PerKind:
        surplus, window_blocks, states = max(0, blocks - self.context_blocks), 0, 0
        share = blocks * self.block_bytes.full // _MIN_SHARE
        if self.frees_windows:
            kept = self._span + blocks_for(KEPT_TOKENS, self.block_size)
            window_blocks = min(blocks, max(kept + surplus, share // self.sizes.window))
        if self.sizes.state:
            sequences = surplus // self.sequence_blocks
            most = SLOTS_PER_SEQUENCE * self.max_sequences + MIN_SNAPSHOTS
            states = min(
                most, max(_MIN_STATES + SLOTS_PER_SEQUENCE * sequences, share // self.sizes.state)
            )
        return PerKind(blocks, window_blocks, states)

    def pool_bytes(self, blocks: int) -> int:
        pairs = zip(self.capacities(blocks), self.block_bytes, strict=True)
        return sum(count * size for count, size in pairs)

    def blocks_within(self, budget_bytes: int) -> int:
        counts = range(1, MAX_POOL_TOKENS // self.block_size + 1)
        return bisect_right(counts, budget_bytes, key=self.pool_bytes)

    def swap_pages(self, budget_bytes: int) -> PerKind:
        """Each kind gets an equal share. Blocks of no bytes get as many pages as the windows."""
        sizes = self.block_bytes
        share = budget_bytes // sum(map(bool, sizes))
        pages = PerKind(*(size and share // size for size in sizes))
        return pages if sizes.full else pages._replace(full=max(pages))

    @property
    def _span(self) -> int:
        return window_span(self.window or self.context, self.max_rows, self.block_size)
