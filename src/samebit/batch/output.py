"""The output file. It only grows, a whole row at a time, so it is its own record of progress."""

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from samebit.batch.entries import Entry
from samebit.batch.rows import FORMAT_VERSION, identity
from samebit.errors import ConfigError
from samebit.server.reply import Json

_ROW_START = b'{"id": "batch_req_'
_REMEDY = "Choose another output, or delete this one to start again."


def _is_torn(line: bytes) -> bool:
    """Whether it is the beginning of a row of ours. OpenAI's rows begin in the same way."""
    if line.endswith(b"\n") or not _ROW_START.startswith(line[: len(_ROW_START)]):
        return False
    try:
        return "samebit" in json.loads(line)
    except (ValueError, RecursionError):
        return True


class OutputFile:
    def __init__(self, path: Path) -> None:
        self.rows = self.errors = 0
        self.settings: Json | None = None  # of the rows that it came with
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self._whole_bytes: int | None = None  # if a torn row follows them

    def resume(self, entries: Iterator[Entry]) -> None:
        """Takes the entries that it already answers, and changes nothing."""
        if not self._is_regular:
            return
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise ConfigError(f"Another run is writing {self._path}.") from error
        with self._path.open("rb") as file:
            for line in file:
                if _is_torn(line):
                    self._whole_bytes = file.tell() - len(line)
                else:
                    self._check(line, next(entries, None))

    def require_settings(self, settings: Json) -> None:
        for name, old in (self.settings or {}).items():
            if old != settings.get(name):
                raise ConfigError(
                    f"{self._path} was begun with the {name} {old}, and this run has "
                    f"{settings.get(name)}. {_REMEDY}"
                )

    def append(self, row: Json) -> None:
        if self._whole_bytes is not None:
            self._file.truncate(self._whole_bytes)
            self._whole_bytes = None
        data = memoryview(f"{json.dumps(row, allow_nan=False)}\n".encode())
        while data:
            data = data[self._file.write(data) :]
        self._count(row)

    def close(self) -> None:
        with self._file:
            if self._is_regular:
                os.fsync(self._file.fileno())

    def _check(self, line: bytes, entry: Entry | None) -> None:
        where = f"Line {self.rows + 1} of {self._path}"
        try:
            row = json.loads(line)
            version, self.settings = row["samebit"]["version"], dict(row["samebit"]["settings"])
            matches = entry and row["id"] == identity(entry)
            self._count(row)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise ConfigError(f"{where} was not written by run-batch. {_REMEDY}") from error
        if version != FORMAT_VERSION:
            raise ConfigError(f"{where} is from a newer samebit, in format {version}. {_REMEDY}")
        if not matches:
            other = f"line {entry.line} of the input" if entry else "anything in the input"
            raise ConfigError(f"{where} does not answer {other}. {_REMEDY}")

    def _count(self, row: Json) -> None:
        self.errors += row["error"] is not None
        self.rows += 1
