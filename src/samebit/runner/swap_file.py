"""Where the swap tier's pages live on a CPU: a temporary file that has no name."""

import hashlib
import logging
import os
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np

from samebit.backends.base import KVLayer
from samebit.errors import ConfigError
from samebit.step import Transfer

logger = logging.getLogger(__name__)


class SwapFile:
    """It grows as pages are written. A transfer that fails says so, and costs only a recompute."""

    def __init__(self, caches: Sequence[KVLayer], block_size: int, block_bytes: int) -> None:
        try:
            self._file = tempfile.TemporaryFile(prefix="samebit-swap-", buffering=0)  # noqa: SIM115
        except OSError as error:
            raise ConfigError(
                f"--swap-space needs a temporary file: {error}. Set TMPDIR."
            ) from error
        weakref.finalize(self, self._file.close)
        self._caches = caches
        self._block_size = block_size
        self._page = np.empty((len(caches), block_bytes // len(caches)), np.uint8)
        self._checksums: dict[int, bytes] = {}  # in memory, out of the disk's reach
        self._reported: set[str] = set()

    def spill(self, transfer: Transfer) -> bool:
        self._checksums.pop(transfer.page, None)
        for cache, part in zip(self._caches, self._page, strict=True):
            cache.save(transfer.block * self._block_size, part)
        try:
            written = os.pwrite(self._file.fileno(), self._page.data, self._offset(transfer))
        except OSError as error:
            return self._failed(f"writing failed: {error.strerror}")
        if written < self._page.size:
            return self._failed("a write was cut short")
        self._checksums[transfer.page] = hashlib.sha256(self._page.data).digest()
        return True

    def restore(self, transfer: Transfer) -> bool:
        try:
            data = os.pread(self._file.fileno(), self._page.size, self._offset(transfer))
        except OSError as error:
            return self._failed(f"reading failed: {error.strerror}")
        if hashlib.sha256(data).digest() != self._checksums.get(transfer.page):
            return self._failed("a block came back changed")
        parts = np.frombuffer(data, np.uint8).reshape(self._page.shape)
        for cache, part in zip(self._caches, parts, strict=True):
            cache.restore(transfer.block * self._block_size, part)
        return True

    def _offset(self, transfer: Transfer) -> int:
        return transfer.page * self._page.size

    def _failed(self, cause: str) -> bool:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("Swap: %s. Such blocks are computed again when needed.", cause)
        return False
