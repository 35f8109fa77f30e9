"""Reads and writes the files of the prefix cache's disk tier."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial

from samebit.disk.entry import BadEntryError, Bytes
from samebit.disk.folder import CacheFolder

_MAX_QUEUED_BYTES = 2**28  # beyond this, a step waits for the disk
_NAME_BYTES = 128  # the memory of a file's name
_PAUSE_SECONDS = 30.0  # after a failed write
_CLOSE_SECONDS = 30.0


def file_name(name: str, rank: int = 0) -> str:
    return f"{name}.{rank}"


class BlockFiles:
    """One rank's blocks in a cache folder. A thread writes them, so that steps seldom wait."""

    def __init__(self, folder: CacheFolder, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._jobs: deque[tuple[Callable[[], object], int]] = deque()  # with their bytes
        self._queued_bytes = 0
        self._changed = threading.Condition()
        self._paused_until = 0.0

    def read(self, name: str, size_bytes: int) -> Bytes | None:
        if (entry := self._folder.open(name := file_name(name, self._rank))) is None:
            return None
        try:
            if entry.size != size_bytes:
                raise BadEntryError("has the wrong size")
            return entry.read()
        except OSError as error:
            self._folder.reject(name, error)
            return None

    def write(self, name: str, page: Bytes) -> None:
        self._add(partial(self._write, file_name(name, self._rank), page), len(page) + _NAME_BYTES)

    def touch(self, names: Sequence[str]) -> None:
        files = (file_name(name, self._rank) for name in names)
        self._add(partial(self._folder.touch, files), len(names) * _NAME_BYTES)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._jobs, _CLOSE_SECONDS)

    def _write(self, name: str, page: Bytes) -> None:
        is_due = time.monotonic() >= self._paused_until
        if is_due and not self._folder.write(name, [page], len(page), {}):
            self._paused_until = time.monotonic() + _PAUSE_SECONDS

    def _add(self, job: Callable[[], object], size_bytes: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._queued_bytes < _MAX_QUEUED_BYTES)
            if not self._jobs:
                threading.Thread(target=self._work, name="samebit-disk", daemon=True).start()
            self._jobs.append((job, size_bytes))
            self._queued_bytes += size_bytes

    def _work(self) -> None:
        """Runs jobs until none is left. A job stays in the queue while it runs."""
        with self._changed:
            job, size_bytes = self._jobs[0]
        while True:
            try:
                job()
            except Exception:  # such as a MemoryError, after which steps must not wait forever
                self._paused_until = time.monotonic() + _PAUSE_SECONDS
            with self._changed:
                self._jobs.popleft()
                self._queued_bytes -= size_bytes
                self._changed.notify_all()
                if not self._jobs:
                    return
                job, size_bytes = self._jobs[0]
