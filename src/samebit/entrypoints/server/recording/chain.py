"""Writes a folder of records that are chained by hash. See docs/reference/records.md."""

import fcntl
import hashlib
import json
import logging
import os
import re
import secrets
import shutil
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from samebit.engine.manifest import Manifest
from samebit.errors import ConfigError, RecordingError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
DEFAULT_FILE_MIB = 64
LINE_START = b'{"samebit_record":'

_FILE_NAME = re.compile(r"records-\d{12}\.jsonl")
_HEAD = re.compile(
    re.escape(LINE_START)
    + rb'%d,"chain":"([0-9a-f]{16})","number":(\d{1,12}),"previous":"([0-9a-f]{64})",'
    % FORMAT_VERSION
)
_TAIL = re.compile(rb',"hash":"([0-9a-f]{64})"}\s*\Z')
_TAIL_BYTES = 80
_SPARE_BYTES = 2**20  # a disk with less room than this counts as full


class Link(NamedTuple):
    """A record's place in its chain."""

    chain: str
    number: int  # from 1
    hash: str


class Line(NamedTuple):
    """What a stored record says about its place, and whether its bytes have its hash."""

    link: Link
    previous: str
    is_intact: bool


def read_line(line: bytes) -> Line | None:
    """Returns None unless the line begins and ends as a record does."""
    if not ((head := _HEAD.match(line)) and (tail := _TAIL.search(line, len(line) - _TAIL_BYTES))):
        return None
    link = Link(head[1].decode(), int(head[2]), tail[1].decode())
    actual = hashlib.sha256(memoryview(line)[: tail.start()]).hexdigest()
    return Line(link, head[3].decode(), actual == link.hash)


class ChainWriter:
    """Appends to the chain in a folder, which it locks. It is thread-safe.

    A record is with the operating system when `append` returns, so it outlives this process.
    """

    def __init__(self, folder: Path, file_mib: int = DEFAULT_FILE_MIB) -> None:
        self.folder, self._file_bytes = folder, file_mib * 2**20
        self._lock = threading.Lock()
        self._file: int | None = None
        self._size = 0
        self._manifest: Manifest | None = None  # the last in the open file
        with self._start_errors():
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._directory = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with self._start_errors():
                fcntl.flock(self._directory, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.access(folder, os.W_OK):
                    raise ConfigError(f"Cannot record in {folder}: it is not writable.")
                self.last = _resume(folder) or Link(secrets.token_hex(8), 0, "0" * 64)
        except BaseException:
            os.close(self._directory)
            raise

    def check_room(self, size: int) -> None:
        """Raises `RecordingError` if a record of about `size` bytes would not fit."""
        with self._write_errors():
            if shutil.disk_usage(self.folder).free < size + _SPARE_BYTES:
                raise OSError(0, "The disk is full")

    def append(self, manifest: Manifest, fields: bytes | None = None) -> None:
        """Writes a record, after its manifest if that is new to the file.

        `fields` are the members of a JSON object, on one line. If it raises, nothing was written.
        """
        with self._lock, self._write_errors():
            if self._file is not None and self._is_spent(self._file):
                self._close_file()
            contents = [] if fields is None else [fields]
            if manifest != self._manifest:
                contents.insert(0, b'"manifest":' + json.dumps(manifest.as_json()).encode())
            link, lines = self.last, bytearray()
            for content in contents:
                link = _add_line(lines, link, content)
            self._write(lines)
            self.last, self._manifest = link, manifest

    def close(self) -> None:
        with self._lock:
            self._close_file()
            os.close(self._directory)

    def _is_spent(self, file: int) -> bool:
        """A file that someone has deleted would swallow its records."""
        return self._size >= self._file_bytes or os.fstat(file).st_nlink == 0

    def _write(self, lines: bytearray) -> None:
        if self._file is None:
            path = self.folder / f"records-{self.last.number + 1:012}.jsonl"
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            self._size = os.fstat(self._file).st_size
        try:
            rest = memoryview(lines)
            while rest:
                rest = rest[os.write(self._file, rest) :]
        except OSError:
            try:
                os.ftruncate(self._file, self._size)
            except OSError:  # a torn line may end a file, but nothing may follow it
                self._close_file()
            raise
        self._size += len(lines)

    def _close_file(self) -> None:
        if (file := self._file) is not None:
            self._file = self._manifest = None
            with suppress(OSError):
                os.fsync(file)
                os.fsync(self._directory)
            os.close(file)
            logger.info("The last record is number %d, with the hash %s.", *self.last[1:])

    @contextmanager
    def _start_errors(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError as error:
            raise ConfigError(f"Another process is recording in {self.folder}.") from error
        except OSError as error:
            raise ConfigError(f"Cannot record in {self.folder}: {error.strerror}.") from error

    @contextmanager
    def _write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            logger.error("Cannot record in %s: %s.", self.folder, error.strerror)
            raise RecordingError(f"The answer cannot be recorded: {error.strerror}.") from error


def _add_line(lines: bytearray, last: Link, content: bytes) -> Link:
    time = datetime.now(UTC).isoformat(timespec="milliseconds")
    head = (
        f'{LINE_START.decode()}{FORMAT_VERSION},"chain":"{last.chain}",'
        f'"number":{last.number + 1},"previous":"{last.hash}","time":"{time}",'
    ).encode()
    digest = hashlib.sha256(head)
    digest.update(content)
    link = Link(last.chain, last.number + 1, digest.hexdigest())
    for piece in (head, content, f',"hash":"{link.hash}"}}\n'.encode()):
        lines += piece
    return link


def _resume(folder: Path) -> Link | None:
    """Returns the last record's link. It drops a line that a crash tore, which no client got."""
    paths = sorted(path for path in folder.iterdir() if _FILE_NAME.fullmatch(path.name))
    for path in reversed(paths):
        with path.open("rb") as file:
            lines = deque((line for line in file if not line.isspace()), 2)
        if lines and not lines[-1].endswith(b"\n") and not read_line(lines[-1]):
            logger.warning("Dropping the unfinished last line of %s.", path)
            os.truncate(path, path.stat().st_size - len(lines.pop()))
        if lines:
            if not (last := read_line(lines[-1])):
                raise ConfigError(
                    f"The last line of {path} is not a record that this samebit can continue. "
                    "Check it with samebit verify, and record in a new folder."
                )
            return last.link
    return None
