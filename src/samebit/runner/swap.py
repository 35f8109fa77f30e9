"""Copies KV blocks to and from swap space."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from samebit.backends.base import CacheLayer, PageStore
from samebit.step import Transfer

logger = logging.getLogger(__name__)


class SwappedLayer(NamedTuple):
    """A layer's cache, with the slots and the bytes of one block of it."""

    layer: CacheLayer
    block_slots: int
    block_bytes: int


class BlockSwapper:
    """Copies KV blocks to swap pages and back, and verifies them by checksum.

    A transfer that fails returns False, and the block is then recomputed.
    """

    def __init__(self, layers: Sequence[SwappedLayer], store: PageStore) -> None:
        self.store = store
        self._layers = layers
        self._edges = list(accumulate(layer.block_bytes for layer in layers[:-1]))
        # Kept in memory, where a disk fault cannot alter them.
        self._checksums: dict[int, bytes] = {}
        self._reported: set[str] = set()

    def spill(self, transfer: Transfer) -> bool:
        self._checksums.pop(transfer.page, None)
        try:
            page = self.store.buffer(transfer.page)
            for own, part in zip(self._layers, np.split(page, self._edges), strict=True):
                own.layer.save(transfer.block * own.block_slots, part)
            self.store.keep(transfer.page)
        except OSError as error:
            return self._failed(f"writing failed: {error.strerror}")
        self._checksums[transfer.page] = hashlib.sha256(page.data).digest()
        return True

    def restore(self, transfer: Transfer) -> bool:
        try:
            page = self.store.read(transfer.page)
        except OSError as error:
            return self._failed(f"reading failed: {error.strerror}")
        if hashlib.sha256(page.data).digest() != self._checksums.get(transfer.page):
            return self._failed("a block came back changed")
        for own, part in zip(self._layers, np.split(page, self._edges), strict=True):
            own.layer.restore(transfer.block * own.block_slots, part)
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
