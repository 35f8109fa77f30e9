"""Copies KV blocks to and from swap space."""

import hashlib
import logging
from contextlib import suppress

from samebit.backends.base import CacheLayer, PageStore
from samebit.disk.entry import Bytes

logger = logging.getLogger(__name__)


class BlockCodec:
    """Converts a block of one kind, over all its layers, to bytes that are the same on any CPU."""

    def __init__(self) -> None:
        self.layers: list[tuple[CacheLayer, int, slice]] = []  # with a block's slots and its bytes
        self.size_bytes = 0

    def add(self, layer: CacheLayer, block_slots: int, block_bytes: int) -> None:
        self.layers.append(
            (layer, block_slots, slice(self.size_bytes, self.size_bytes + block_bytes))
        )
        self.size_bytes += block_bytes

    def save(self, block: int, page: Bytes) -> Bytes:
        for layer, slots, part in self.layers:
            layer.save(block * slots, page[part])
        return page

    def restore(self, block: int, page: Bytes) -> None:
        for layer, slots, part in self.layers:
            layer.restore(block * slots, page[part])


class BlockSwapper:
    """Copies KV blocks to swap pages and back, and verifies them by checksum.

    A transfer that fails returns False, and the block is then recomputed.
    """

    def __init__(self, codec: BlockCodec, store: PageStore) -> None:
        self.store, self._codec = store, codec
        # Kept in memory, where a disk fault cannot alter them.
        self._checksums: dict[int, bytes] = {}
        self._reported: set[str] = set()

    def spill(self, block: int, page: int) -> bool:
        self._checksums.pop(page, None)
        try:
            data = self._codec.save(block, self.store.buffer(page))
            self.store.keep(page)
        except OSError as error:
            return self._failed(f"writing failed: {error.strerror}")
        self._checksums[page] = hashlib.sha256(data.data).digest()
        return True

    def restore(self, block: int, page: int) -> bool:
        try:
            data = self.store.read(page)
        except OSError as error:
            return self._failed(f"reading failed: {error.strerror}")
        if hashlib.sha256(data.data).digest() != self._checksums.get(page):
            return self._failed("a block came back changed")
        self._codec.restore(block, data)
        return True

    def clear(self) -> None:
        self._checksums.clear()
        with suppress(OSError):  # the pages are forgotten either way
            self.store.clear()

    def _failed(self, cause: str) -> bool:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("Swap: %s. Such blocks are computed again when needed.", cause)
        return False
