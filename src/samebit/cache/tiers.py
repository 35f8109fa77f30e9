"""One kind of cache: a pool of blocks, with the swap space behind it."""

from collections.abc import Sequence

from samebit.cache.keys import BlockKey
from samebit.cache.pool import BlockPool
from samebit.cache.swap import SwapTier
from samebit.step import CacheKind, Transfer

MIN_SNAPSHOTS = 64


class TieredCache:
    """Finds cached blocks in memory or in swap, and plans the copies that bring them back."""

    def __init__(self, kind: CacheKind, blocks: int, swap_pages: int) -> None:
        self.kind = kind
        self.swap = SwapTier(swap_pages, kind)
        # States are large, so snapshots alone must not fill a pool that is sized for a full batch.
        max_idle = max(MIN_SNAPSHOTS, blocks // 3) if kind is CacheKind.STATE else blocks
        self.pool = BlockPool(blocks, self.swap.plan_spill, max_idle)

    def has(self, key: BlockKey) -> bool:
        return self.pool.find(key) is not None or self.swap.pages.find(key) is not None

    def fits(self, keys: Sequence[BlockKey], fresh: int) -> bool:
        """Returns whether `acquire` would succeed with these arguments."""
        found = [block for block in map(self.pool.find, keys) if block is not None]
        return self.pool.fits(found, fresh + len(keys) - len(found))

    def acquire(self, keys: Sequence[BlockKey], fresh: int) -> tuple[list[int], list[Transfer]]:
        """Holds a block for each of `keys`, which must be cached, and then `fresh` more.

        Also returns the copies from swap that must succeed before those blocks are read.
        """
        found = list(map(self.pool.find, keys))
        missing = [key for key, block in zip(keys, found, strict=True) if block is None]
        # The pages are held first, or the evictions that make room for them could take them.
        pages = self.swap.pages.acquire(self.swap.pages.lookup(missing), 0)
        present = [block for block in found if block is not None]
        if self.kind is not CacheKind.FULL:  # these pools are small, and most of it is never read
            self.pool.favor(present)
        new = self.pool.acquire(present, len(missing) + fresh)[len(present) :]
        restores = [Transfer(*pair, self.kind) for pair in zip(new, pages, strict=False)]
        unused = iter(new)
        return [*(next(unused) if block is None else block for block in found), *unused], restores

    def forget(self) -> None:
        self.pool.forget()
        self.swap.pages.forget()
