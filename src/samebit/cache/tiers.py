"""One kind of cache: a pool of blocks, with the swap space and the disk tier behind it."""

from collections.abc import Sequence
from functools import partial

from samebit.cache.disk import DiskTier
from samebit.cache.keys import BlockKey
from samebit.cache.pool import BlockPool
from samebit.cache.swap import SwapTier
from samebit.step import CacheKind, Transfer

MIN_SNAPSHOTS = 64


class TieredCache:
    """Finds cached blocks in any tier, and plans the copies that bring them back."""

    def __init__(
        self, kind: CacheKind, blocks: int, swap_pages: int, disk: DiskTier | None
    ) -> None:
        self.kind, self._disk = kind, disk
        self.swap = SwapTier(swap_pages, kind)
        # States are large, so snapshots alone must not fill a pool that is sized for a full batch.
        max_idle = max(MIN_SNAPSHOTS, blocks // 3) if kind is CacheKind.STATE else blocks
        write = partial(disk.plan_write, kind) if disk else None
        self.pool = BlockPool(blocks, self.swap.plan_spill, max_idle, write)

    def has(self, key: BlockKey) -> bool:
        if self.pool.find(key) is not None or self.swap.pages.find(key) is not None:
            return True
        return self._disk is not None and self._disk.has(self.kind, key)

    def fits(self, keys: Sequence[BlockKey], fresh: int) -> bool:
        """Returns whether `acquire` would succeed with these arguments."""
        found = [block for block in map(self.pool.find, keys) if block is not None]
        return self.pool.fits(found, fresh + len(keys) - len(found))

    def acquire(self, keys: Sequence[BlockKey], fresh: int) -> tuple[list[int], list[Transfer]]:
        """Holds a block for each of `keys`, which must be cached, and then `fresh` more.

        Also returns the copies from lower tiers that must succeed before those blocks are read.
        """
        found = list(map(self.pool.find, keys))
        missing = [key for key, block in zip(keys, found, strict=True) if block is None]
        # The pages are held first, or the evictions that make room for them could take them.
        pages = [*map(self._hold_page, missing)]
        present = [block for block in found if block is not None]
        if self.kind is not CacheKind.FULL:  # these pools are small, and most of it is never read
            self.pool.favor(present)
        new = self.pool.acquire(present, len(missing) + fresh)[len(present) :]
        restores = [Transfer(*pair, self.kind) for pair in zip(new, pages, strict=False)]
        unused = iter(new)
        return [*(next(unused) if block is None else block for block in found), *unused], restores

    def release(self, restore: Transfer) -> None:
        if isinstance(restore.page, int):
            self.swap.pages.release([restore.page])

    def withdraw(self, restore: Transfer) -> None:
        """Stops finding the page or the file of a restore that failed."""
        if isinstance(restore.page, int):
            self.swap.pages.withdraw(restore.page)
        elif self._disk:
            self._disk.withdraw(restore.page)

    def forget(self) -> None:
        """Empties the pool and the swap space. Other engines may rely on the disk tier."""
        self.pool.forget()
        self.swap.pages.forget()

    def _hold_page(self, key: BlockKey) -> int | str:
        if found := self.swap.pages.lookup([key]):
            return self.swap.pages.acquire(found, 0)[0]
        assert self._disk
        return self._disk.name(self.kind, key)
