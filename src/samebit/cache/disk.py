"""The prefix cache's last tier, which keeps blocks in a folder that outlasts the engine."""

import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from samebit.cache.keys import BlockKey
from samebit.step import CacheKind, Transfer

RETRY_SECONDS = 30.0  # a planned file that is still missing after this is written again


class DiskTier:
    """Names the blocks' files, and plans a write for each block as it is published.

    It keeps no index, since other processes add and evict files too. So a read may fail, and the
    block is then computed. `layout` has all that decides a file's bytes besides the block's key.
    """

    def __init__(self, layout: str, exists: Callable[[str], bool], max_failures: int) -> None:
        """`max_failures` must cover the blocks of one sequence, or it would retry them forever."""
        self._layout, self._exists, self._max_failures = layout.encode(), exists, max_failures
        self._failed: dict[str, None] = {}  # files that are not tried again, oldest first
        self._planned: OrderedDict[str, float] = OrderedDict()  # when, oldest first
        self.writes: list[Transfer] = []  # to be done before anything overwrites their blocks
        self.used: list[str] = []  # files to mark as used, the most valuable first

    def name(self, kind: CacheKind, key: BlockKey) -> str:
        return hashlib.sha256(key + bytes([kind]) + self._layout).hexdigest()

    def has(self, kind: CacheKind, key: BlockKey) -> bool:
        name = self.name(kind, key)
        return name not in self._failed and self._exists(name)

    def plan_write(self, kind: CacheKind, block: int, key: BlockKey) -> None:
        if not self.has(kind, key):
            self.writes.append(Transfer(block, name := self.name(kind, key), kind))
            self._failed.pop(name, None)
            self._planned.pop(name, None)
            self._planned[name] = time.monotonic()
            if len(self._planned) > self._max_failures:
                self._planned.popitem(last=False)

    def refill(self, kind: CacheKind, block: int, key: BlockKey) -> None:
        """Writes a block that is still in memory, if its file was evicted or never written."""
        planned = self._planned.get(self.name(kind, key))
        if planned is None or time.monotonic() - planned >= RETRY_SECONDS:
            self.plan_write(kind, block, key)

    def mark_used(self, kinds: Sequence[CacheKind], keys: Iterable[BlockKey]) -> None:
        """Takes a sequence's keys in order, since a block is useless without the earlier ones."""
        self.used += (self.name(kind, key) for key in keys for kind in kinds)

    def withdraw(self, name: str) -> None:
        self._failed[name] = None
        if len(self._failed) > self._max_failures:
            del self._failed[next(iter(self._failed))]

    def clear_plans(self) -> None:
        self.writes, self.used = [], []
