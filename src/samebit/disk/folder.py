"""A folder of cache entries that several processes share, with a limit on its size."""

import json
import logging
import os
import re
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from samebit.disk.entry import REMEDY, BadEntryError, Bytes, Entry, write_entry

logger = logging.getLogger(__name__)

_ENTRY_NAME = re.compile(r"[0-9a-f]{64}(\.\d+)?")  # nothing else is ever counted or deleted
_LOCK, _TALLY, _DRAFT = "lock", "size", "draft"
_LOCK_SECONDS = 30.0
_MAX_RESERVE_BYTES = 5 * 2**30  # a tenth of the disk stays free, up to this much
_private = partial(os.open, mode=0o600)


class StoredFile(NamedTuple):
    """An entry's file, as a listing of the folder shows it."""

    used_ns: int
    name: str
    size_bytes: int


class CacheFolder:
    """Stores entries by name, and evicts the least recently used.

    Readers take no lock. Writers take turns, and rename a draft into place. They do not sync, since
    the checksums find a file that a crash has torn. An entry's access time is its last use.
    """

    def __init__(self, path: Path, max_bytes: int, title: str) -> None:
        """`title` names the cache in the log."""
        self.path, self._max_bytes, self._title = path, max_bytes, title
        self._has_counted = False
        self._reported: set[str] = set()

    def has(self, name: str) -> bool:
        return os.access(f"{self.path}/{name}", os.R_OK)

    def open(self, name: str) -> Entry | None:
        try:
            return Entry(self.path / name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            self.reject(name, error)
            return None

    def reject(self, name: str, error: OSError) -> None:
        """Reports an entry that could not be read. A bad one is deleted, to be written again."""
        self._report(error)
        if isinstance(error, BadEntryError):
            with suppress(OSError):
                (self.path / name).unlink()

    def touch(self, names: Iterable[str]) -> None:
        """Marks entries as just used. The later ones will be evicted first."""
        now = time.time_ns()
        for index, name in enumerate(names):
            with suppress(OSError):
                path = f"{self.path}/{name}"
                os.utime(path, ns=(now - 1000 * index, os.stat(path).st_mtime_ns))  # noqa: PTH116

    def write(
        self,
        name: str,
        pieces: Iterable[Bytes],
        size_bytes: int,
        facts: Mapping[str, Any],
        kept: str | None = None,
    ) -> bool:
        """Stores `pieces`, unless it is there with these facts. Returns False on a failure.

        The entry `kept` is not evicted for it.
        """
        try:
            with self._locked():
                entry = self.open(name)
                if not (entry and entry.facts == json.loads(json.dumps(facts))):
                    (self.path / name).unlink(missing_ok=True)
                    (self.path / _DRAFT).unlink(missing_ok=True)  # a killed writer leaves one
                    self._add(name, pieces, facts, self._make_room(size_bytes, kept))
        except OSError as error:
            self._report(error)
            return False
        return True

    def files(self) -> list[StoredFile]:
        """Lists the entries, least recently used first. It may raise `OSError`."""
        found = []
        with suppress(FileNotFoundError), os.scandir(self.path) as listing:
            for file in listing:
                if _ENTRY_NAME.fullmatch(file.name):
                    with suppress(FileNotFoundError):
                        status = file.stat(follow_symlinks=False)
                        found.append(StoredFile(status.st_atime_ns, file.name, status.st_size))
        return sorted(found)

    def clear(self) -> list[StoredFile]:
        """Deletes all entries, and returns them. It may raise `OSError`."""
        if not self.path.exists():
            return []
        with self._locked():
            files = self.files()
            for name in (*(file.name for file in files), _TALLY, _DRAFT):
                (self.path / name).unlink(missing_ok=True)
        return files

    @contextmanager
    def _locked(self) -> Iterator[None]:
        from filelock import FileLock  # slow, and reading needs none

        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        status = self.path.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError(0, f"another user can write to the folder. {REMEDY}")
        with FileLock(self.path / _LOCK, timeout=_LOCK_SECONDS, mode=0o600):
            yield

    def _add(self, name: str, pieces: Iterable[Bytes], facts: Mapping[str, Any], used: int) -> None:
        draft = self.path / _DRAFT
        try:
            with open(draft, "xb", opener=_private) as file:
                write_entry(file, name, pieces, facts)
            with open(self.path / _TALLY, "wb", opener=_private) as tally:
                tally.write(b"%d" % (used + draft.stat().st_size))
            draft.replace(self.path / name)
        finally:
            draft.unlink(missing_ok=True)

    def _make_room(self, size_bytes: int, kept: str | None) -> int:
        """Evicts entries until `size_bytes` more fit. Returns the size of the others.

        The tally saves listing the folder for each write. Files may be copied in or deleted, so a
        process counts them before its first write, and whenever the folder seems full.
        """
        disk = shutil.disk_usage(self.path)
        spare = disk.free - min(disk.total // 10, _MAX_RESERVE_BYTES)
        with suppress(OSError, ValueError):
            used = int((self.path / _TALLY).read_bytes())
            if self._has_counted and size_bytes <= min(self._max_bytes - used, spare):
                return used
        files, self._has_counted = self.files(), True
        used = sum(file.size_bytes for file in files)
        least = size_bytes + sum(file.size_bytes for file in files if file.name == kept)
        if least > (limit := min(self._max_bytes, used + spare)):
            is_limit = least > self._max_bytes
            raise OSError(
                0, "an entry exceeds its limit" if is_limit else "the disk is nearly full"
            )
        if used + size_bytes > limit:
            for file in files:  # to nine tenths, so that the next writes need no listing
                if used + size_bytes > limit - limit // 10 and file.name != kept:
                    (self.path / file.name).unlink(missing_ok=True)
                    used -= file.size_bytes
        return used

    def _report(self, error: OSError) -> None:
        cause = error.strerror or "another process keeps it locked"
        cause = (
            "a part of that path is not a folder" if isinstance(error, FileExistsError) else cause
        )
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("%s in %s: %s. That costs only time.", self._title, self.path, cause)
