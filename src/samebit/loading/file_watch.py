"""Detects model files that change while they are read, so that two versions are never mixed."""

import os
import time
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

from samebit.errors import ModelError, SamebitError

# File times advance in ticks. Some file systems store whole seconds, and FAT stores even ones.
_TICK_SECONDS, _COARSE_TICK_SECONDS = 0.02, 2.0


class _Stamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int
    changed_ns: int  # unlike the modification time, no program can set this back


class FileWatch:
    """A context manager that raises `ModelError` on exit if any of some files has changed.

    Creating or deleting a file counts as a change. The error replaces any `SamebitError` from the
    block, because the change may have caused it.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stamps = {path: _stamp(path) for path in paths}
        # A second write in the same tick would leave the stamp unchanged, so wait for the next
        # tick.
        for stamp in filter(None, self._stamps.values()):
            tick = _TICK_SECONDS if stamp.changed_ns % 10**9 else _COARSE_TICK_SECONDS
            if 0 <= (age := time.time() - stamp.changed_ns / 1e9) < tick:
                time.sleep(tick - age)

    @property
    def has_files(self) -> bool:
        return bool(self._stamps)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, SamebitError):
            return
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise ModelError(
                    f"{path} changed while it was being loaded. Try again once it is written."
                )


class OpenFile(FileWatch):
    """A watched file that any thread can read at an offset. Leaving a `with` block closes it."""

    def __init__(self, path: Path) -> None:
        super().__init__([path])
        self.path = path
        self.descriptor = os.open(path, os.O_RDONLY)
        # Differs for any other file, and for this one after any write.
        self.version = self._stamps[path]
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
        super().__exit__(kind, error, traceback)

    def read_into(self, buffer: memoryview, offset: int) -> bool:
        """Fills `buffer` from `offset`. Returns False if the file ends first."""
        assert self.close.alive
        try:
            while buffer and (count := os.preadv(self.descriptor, [buffer], offset)):
                buffer, offset = buffer[count:], offset + count
        except OSError as error:
            raise ModelError(f"Cannot read {self.path}: {error.strerror}.") from error
        return not buffer


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
