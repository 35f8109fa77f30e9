"""Keeps packed matrices on disk, so that a later start maps them instead of packing them."""

import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128

from samebit.backends.base import Matrix
from samebit.backends.cpu import _native
from samebit.backends.cpu.recorder import native_matrix
from samebit.disk.entry import Bytes, Entry
from samebit.disk.folder import CacheFolder
from samebit.errors import EngineDeadError
from samebit.loading.sharding import ShardedMatrix
from samebit.version import IMPORTED_NS

MIN_BYTES = 2**24  # smaller models load as quickly without the cache
_CLOSE_SECONDS = 10.0  # how long closing waits for an entry that is being written


class WeightCache(NamedTuple):
    """The weight cache's folder, and how an engine uses it."""

    folder: CacheFolder
    kernel_set: str
    copies: bool  # into the process's own memory, where NUMA placement applies
    rehashes: bool  # the checkpoint is read and hashed even if its entry is there


class _AbandonedError(Exception):
    """The engine closed while its entry was being written."""


class CachedMatrices:
    """One entry of the weight cache: some matrices by name, with JSON facts about them.

    `identity` is all that decides how the matrices are made from their source, and names the entry.
    `source` tells one version of the source from another, whose entry is replaced.
    """

    def __init__(self, weight_cache: WeightCache, title: str, identity: object, source: object):
        self.cache, self._folder = weight_cache, weight_cache.folder
        named = [_code_digest(), weight_cache.kernel_set, identity]
        self.name = hashlib.sha256(json.dumps(named).encode()).hexdigest()
        self.title = title
        self._facts = {"title": f"{title}, for {weight_cache.kernel_set}", "source": source}
        self._parent: str | None = None  # an entry that this one must not evict
        self._entry: Entry | None = None
        self._checking: tuple[Bytes, list[Future[None]]] | None = None
        self._is_mapped = False
        self._writer: threading.Thread | None = None
        self._is_abandoned = False

    def derived(self, what: str, identity: object) -> "CachedMatrices":
        """Returns the entry of other matrices that are made from the same source."""
        named = [self.name, what, identity]
        own = CachedMatrices(self.cache, f"{what} of {self.title}", named, self._facts["source"])
        own._parent = self.name
        return own

    def begin(self, threads: int) -> None:
        """Starts to check the entry on other threads, if there is one for this source."""
        entry = None if self.cache.rehashes else self._folder.open(self.name)
        if entry and entry.facts["source"] == json.loads(json.dumps(self._facts["source"])):
            self._entry, executor = entry, ThreadPoolExecutor(threads, "samebit-check")
            with suppress(OSError):  # it may not fit under a limit on address space
                self._checking = entry.map(executor)
            executor.shutdown(wait=False)

    def load(
        self, matrices: Mapping[str, Matrix], agrees: Callable[[Any], bool] = lambda _: True
    ) -> dict[str, Any] | None:
        """Fills and finalizes all `matrices`, and returns the stored facts, or else None.

        `agrees` may refuse the entry by those facts.
        """
        checking, self._checking = self._checking, None
        if not (self._entry and checking and agrees(self._entry.facts["own"])):
            return None
        payload, checks = checking
        try:
            for check in checks:
                check.result()
        except OSError as error:
            self._folder.reject(self.name, error)
            self._entry = None
            return None
        places = self._entry.facts["places"]
        for name, matrix in matrices.items():
            _native_of(matrix).adopt(payload[slice(*places[name])], self.cache.copies)
        self._is_mapped = not self.cache.copies
        self._folder.touch([self.name])
        return dict(self._entry.facts["own"])

    def store(self, matrices: Mapping[str, Matrix], facts: Mapping[str, Any]) -> None:
        """Writes finalized matrices on another thread."""
        self._entry = None
        self._writer = threading.Thread(
            target=self._write, args=(matrices, facts), name="samebit-cache", daemon=True
        )
        self._writer.start()

    def check_unchanged(self) -> None:
        if self._is_mapped and self._entry and self._entry.has_changed:
            raise EngineDeadError(
                "Something wrote to a file of the weight cache that is in use. Start again."
            )

    def close(self) -> None:
        if self._checking:
            for check in self._checking[1]:
                check.cancel()
        if self._writer:
            self._writer.join(_CLOSE_SECONDS)
            self._is_abandoned = True
            self._writer.join(_CLOSE_SECONDS)

    def _write(self, matrices: Mapping[str, Matrix], own: Mapping[str, Any]) -> None:
        pieces, places, size = list[Bytes](), {}, 0
        for name, matrix in matrices.items():
            (head, parts), start = _native_of(matrix).image(), size
            for part in (np.frombuffer(head, np.uint8), *parts):
                pieces += (part, np.zeros(-len(part) % _native.IMAGE_ALIGNMENT, np.uint8))
                size += len(part) + len(pieces[-1])
            places[name] = (start, size)
        facts = self._facts | {"places": places, "own": own}
        with suppress(_AbandonedError):
            self._folder.write(self.name, self._while_open(pieces), size, facts, self._parent)

    def _while_open(self, pieces: list[Bytes]) -> Iterator[Bytes]:
        for piece in pieces:
            if self._is_abandoned:
                raise _AbandonedError
            yield piece


def _native_of(matrix: Matrix) -> _native.Matrix:
    return native_matrix(matrix.own if isinstance(matrix, ShardedMatrix) else matrix)


def has_been_upgraded() -> bool:
    """Whether the code on disk is newer than what runs, which its digest would then misname."""
    with suppress(OSError):
        return any(IMPORTED_NS < own.stat().st_ctime_ns <= time.time_ns() for own in _code_files())
    return True


def _code_files() -> list[Path]:
    package, folders = Path(__file__).parents[1], ("backends", "loading", "models")
    sources = sorted(path for own in folders for path in (package / own).rglob("*.py"))
    return [Path(_native.__file__), package / "version.py", *sources]


@cache
def _code_digest() -> str:
    """Covers the code that makes matrices, so that no other build reads this one's entries."""
    hasher = xxh3_128()
    for path in _code_files():
        with suppress(OSError):
            hasher.update(path.read_bytes())
    return hasher.hexdigest()
