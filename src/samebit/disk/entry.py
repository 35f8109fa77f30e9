"""The file of one cache entry: its payload, a JSON trailer, and a footer of fixed size.

The trailer has the entry's name and the payload's checksums. The footer has the trailer's length
and checksum, and the format's version.
"""

import json
import mmap
import os
import stat
import struct
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

Bytes: TypeAlias = NDArray[np.uint8]

_MADV_HUGEPAGE = 14  # which conda's Python does not name
_MAGIC = b"samebit cache 1\n"
_FOOTER = struct.Struct(f"<Q16s{len(_MAGIC)}s")
_MAX_TRAILER_BYTES = 2**28
_SPAN_BYTES = 2**27  # each span of the payload has a checksum, so that threads can share the work
_WRITE_BYTES = 2**23  # whole, aligned huge pages let Linux cache the file in huge pages
REMEDY = "If you trust it, make it yours with chown -R and chmod -R go-w"

_mappings = weakref.WeakSet[mmap.mmap]()


class BadEntryError(OSError):
    """A file is not a whole entry, or not the one that its name says."""

    def __init__(self, problem: str) -> None:
        super().__init__(0, f"a file {problem}")


def mapped_bytes() -> int:
    """The size of the entries that this process maps. Linux counts their pages as free."""
    return sum(map(len, _mappings))


def write_entry(
    file: BinaryIO, name: str, pieces: Iterable[Bytes], facts: Mapping[str, Any]
) -> None:
    """Writes `pieces` as one payload. `facts` is JSON that a reader gets back."""
    hashers, size = [], 0
    for run in _even_runs(pieces):
        if size % _SPAN_BYTES == 0:
            hashers.append(xxh3_128())
        hashers[-1].update(run.data)
        size += file.write(run.data)
    checksums = [hasher.hexdigest() for hasher in hashers]
    trailer = json.dumps({"name": name, "checksums": checksums, "facts": facts}).encode()
    file.write(trailer + _FOOTER.pack(len(trailer), xxh3_128(trailer).digest(), _MAGIC))


def _even_runs(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    run, filled = np.empty(_WRITE_BYTES, np.uint8), 0
    for piece in pieces:
        while count := min(len(piece), len(run) - filled):
            run[filled : filled + count], piece = piece[:count], piece[count:]
            if (filled := (filled + count) % len(run)) == 0:
                yield run
    if filled:
        yield run[:filled]


class Entry:
    """An open entry whose trailer has been checked. Every method may raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A FIFO must not block. Only `CacheFolder.touch` marks a file as used, if it is ours.
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOATIME * (path.stat().st_uid == os.geteuid())
        self._descriptor = os.open(path, flags)
        weakref.finalize(self, os.close, self._descriptor)
        self._status = status = os.fstat(self._descriptor)
        is_private = status.st_uid in (0, os.geteuid()) and not status.st_mode & 0o022
        if not is_private:
            raise PermissionError(0, f"a file could have been written by another user. {REMEDY}")
        if (end := status.st_size - _FOOTER.size) < 0 or not stat.S_ISREG(status.st_mode):
            raise BadEntryError("is cut short")
        footer = os.pread(self._descriptor, _FOOTER.size, end).ljust(_FOOTER.size)
        length, checksum, magic = _FOOTER.unpack(footer)
        if magic != _MAGIC or length > min(end, _MAX_TRAILER_BYTES):
            raise BadEntryError("is cut short, or has another format")
        self.size = end - length
        if xxh3_128(text := os.pread(self._descriptor, length, self.size)).digest() != checksum:
            raise BadEntryError("is damaged")
        trailer = json.loads(text)
        self._checksums: list[str] = trailer["checksums"]
        self.facts: dict[str, Any] = trailer["facts"]
        if trailer["name"] != path.name or len(self._checksums) != -(-self.size // _SPAN_BYTES):
            raise BadEntryError("belongs to another entry")

    def read(self) -> Bytes:
        """Returns a checked copy of the payload."""
        payload = np.frombuffer(os.pread(self._descriptor, self.size, 0), np.uint8)
        for index in range(len(self._checksums)):
            self._check(payload, index)
        return payload

    def map(self, executor: Executor) -> tuple[Bytes, list[Future[None]]]:
        """Maps the payload, and starts the checks that must all succeed before it is used."""
        _mappings.add(mapped := mmap.mmap(self._descriptor, 0, prot=mmap.PROT_READ))
        with suppress(OSError):
            mapped.madvise(_MADV_HUGEPAGE)
        payload = np.frombuffer(mapped, np.uint8)[: self.size]
        spans = range(len(self._checksums))
        return payload, [executor.submit(self._check, payload, index) for index in spans]

    @property
    def has_changed(self) -> bool:
        """Whether something has written to the file. Replacing or deleting it does not count."""
        now, then = os.fstat(self._descriptor), self._status
        return (now.st_size, now.st_mtime_ns) != (then.st_size, then.st_mtime_ns)

    def _check(self, payload: Bytes, index: int) -> None:
        hasher = xxh3_128()
        hasher.update(payload[index * _SPAN_BYTES :][:_SPAN_BYTES].data)  # releases the GIL
        if hasher.hexdigest() != self._checksums[index]:
            raise BadEntryError("is damaged")
