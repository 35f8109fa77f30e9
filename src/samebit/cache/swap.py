"""The second tier of the prefix cache: which evicted blocks are in which pages of swap."""

from collections.abc import Collection

from samebit.cache.keys import BlockKey
from samebit.cache.pool import BlockPool
from samebit.step import Transfer


class SwapTier:
    """Pages are kept as blocks are, in a pool: held while a transfer is planned, and then idle.

    A page is published only once it has been written, and stays so after it has been read back.
    """

    def __init__(self, capacity: int) -> None:
        self.pages = BlockPool(capacity)
        self._spills: dict[Transfer, BlockKey] = {}

    @property
    def spills(self) -> tuple[Transfer, ...]:
        """What the next step must save."""
        return tuple(self._spills)

    def catch(self, block: int, key: BlockKey) -> None:
        """Plans to save a block that is being evicted, unless it is here already or cannot be."""
        if found := self.pages.lookup([key]):
            self.pages.release(self.pages.acquire(found, 0))  # now the most recently used
        elif self.pages.fits((), 1):
            self._spills[Transfer(block, *self.pages.acquire((), 1))] = key

    def settle(self, lost_pages: Collection[int]) -> None:
        """Takes in the outcome of `spills`."""
        for (_, page), key in self._spills.items():
            self.pages.release([page if page in lost_pages else self.pages.publish(page, key)])
        self._spills.clear()
