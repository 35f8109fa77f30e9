"""Opens the commands' input and output files, without overwriting an unrelated file."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from samebit.commands.batch.files import PRIVATE, is_regular, make_private, open_locked, write_all
from samebit.commands.pages import visible
from samebit.errors import ConfigError, brief

STDIO = Path("-")
_HEAD_BYTES = 2**10


class FileKind(NamedTuple):
    """A kind of output file, which is recognised by its first bytes."""

    name: str
    start: bytes  # a pattern for how such a file begins
    is_private: bool = True  # it can hold users' text


VERDICTS = FileKind("a file of verdicts", rb'{"version": ?\d+, ?"line": ?\d+, ?"custom_id"')
AUDIT_REPORT = FileKind("an audit's JSON", rb'{\s*"format": ?"samebit-audit"')
AUDIT_PAGE = FileKind("an audit's page", rb"(?s)<!doctype html>.*<title>samebit audit of ")
DIFF_REPORT = FileKind("a diff's JSON", rb'{\s*"format": ?"samebit-diff"')
DIFF_PAGE = FileKind("a diff's page", rb"(?s)<!doctype html>.*<title>samebit diff of ")
BENCH_REPORT = FileKind("a report of bench", rb'{\s*"version": ?\d+,\s*"machine":', False)


class Output:
    """An output file that keeps its earlier contents until the first `write`."""

    def __init__(self, path: Path, file: io.FileIO) -> None:
        self._path = path
        self._file = file
        self._holds_earlier_run = is_regular(file)

    def write(self, text: str) -> None:
        with file_errors(self._path):
            if self._holds_earlier_run:
                self._file.truncate(0)
                self._holds_earlier_run = False
            write_all(self._file, text.encode())


def input_path(given: Path) -> Path:
    return Path("/dev/stdin") if given == STDIO else given


@contextmanager
def open_output(
    flag: str, path: Path | None, kind: FileKind, *others: Path | None
) -> Iterator[Output | None]:
    """Opens an output file. Call it before the work starts, so that a refusal loses nothing.

    It accepts only a new or empty file, a pipe, a device, or a file of the same kind. `others` are
    the command's other files, which the output must not overwrite.
    """
    if path is None:
        yield None
        return
    _check_path(flag, path, others)
    is_new = not (path.exists() or path.is_symlink())
    with file_errors(path):
        file = open_locked(path, PRIVATE if kind.is_private else 0o666)
    with file:
        with file_errors(path):
            if is_regular(file):
                _check_kind(flag, path, kind)
            if kind.is_private:
                make_private(file)
        try:
            yield Output(path, file)
        finally:
            with suppress(OSError):
                if is_new and not path.stat().st_size:
                    path.unlink()


def _check_path(flag: str, path: Path, others: tuple[Path | None, ...]) -> None:
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"{flag} {brief(str(path))} is not a place for a file.")
    for other in filter(None, others):
        if path.resolve() == other.resolve() or (
            path.is_file() and other.is_file() and path.samefile(other)
        ):
            raise ConfigError(f"{flag} would overwrite {brief(str(other))}.")


def _check_kind(flag: str, path: Path, kind: FileKind) -> None:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head and not re.match(kind.start, head):
        raise ConfigError(
            f"{flag} would overwrite {brief(str(path))}, which is not {kind.name}. Choose another "
            "file, or delete this one."
        )


def print_line(line: str) -> None:
    """Prints one line, in which users' text cannot drive the terminal."""
    with file_errors("Standard output"):
        print(line if line.isprintable() else visible(line).replace("\n", "\\n"), flush=True)


@contextmanager
def file_errors(default_name: Path | str) -> Iterator[None]:
    """Converts an `OSError` to a `ConfigError` that names its file, or else `default_name`."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{error.filename or default_name}: {error.strerror}.") from error
