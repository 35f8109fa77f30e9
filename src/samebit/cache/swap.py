"""The prefix cache's second tier, which keeps evicted KV blocks in swap space."""

from collections.abc import Collection

from samebit.cache.keys import BlockKey
from samebit.cache.pool import BlockPool
from samebit.step import CacheKind, Transfer


class SwapTier:
    """Tracks which swap page holds which evicted block, and plans the copies to swap.

    Pages live in a `BlockPool`: a page is held while a transfer is planned, and idle after it. A
    page is published only after it has been written, and stays published after it has been read.
    """

    def __init__(self, capacity: int, kind: CacheKind) -> None:
        self._kind = kind
        self.pages = BlockPool(capacity)
        self._spills: dict[Transfer, tuple[int, BlockKey]] = {}  # with their pages

    @property
    def spills(self) -> tuple[Transfer, ...]:
        """The blocks that the next step must copy to swap."""
        return tuple(self._spills)

    def plan_spill(self, block: int, key: BlockKey) -> None:
        """Plans to save an evicted block, unless swap already has it or has no free page."""
        if found := self.pages.lookup([key]):
            self.pages.release(self.pages.acquire(found, 0))  # now the most recently used
        elif self.pages.fits((), 1):
            (page,) = self.pages.acquire((), 1)
            self._spills[Transfer(block, page, self._kind)] = (page, key)

    def commit_spills(self, failed: Collection[Transfer]) -> None:
        """Publishes the pages of `spills` that were written, and frees those that `failed`."""
        for spill, (page, key) in self._spills.items():
            self.pages.release([page if spill in failed else self.pages.publish(page, key)])
        self._spills.clear()
