"""Reads the records in files and folders, each with the manifest that it was stored with."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import ValidationError

from samebit.commands.batch.entries import Entry, count_entries, open_entries
from samebit.commands.batch.rows import parsed
from samebit.commands.client.streams import Json
from samebit.engine.manifest import Manifest
from samebit.entrypoints.server.recording.chain import FORMAT_VERSION, LINE_START
from samebit.errors import ConfigError, InvalidRequestError, brief
from samebit.validation import explain

SUFFIXES = (".jsonl", ".ndjson")


class Stored(NamedTuple):
    """One entry of a file: a record, a manifest, or something that cannot be read."""

    file: Path
    line: int
    text: str
    given: Json
    problem: str | None  # why it cannot be read
    manifest: Manifest | None
    is_torn: bool = False  # it ends its file, and a crash may have cut it short

    @property
    def is_chained(self) -> bool:
        return "samebit_record" in self.given

    @property
    def is_manifest(self) -> bool:
        return self.is_chained and "manifest" in self.given and "response" not in self.given

    @property
    def name(self) -> str | int | None:
        return name if isinstance(name := self.given.get("custom_id"), str | int) else None


def files_in(path: Path) -> list[Path]:
    """Returns a folder's files of JSON lines in the order of their names, or else the one file."""
    if not path.is_dir():
        return [path]
    files = (own for own in path.iterdir() if own.suffix.lower() in SUFFIXES)
    if not (visible := sorted((own for own in files if own.name[0] != "."), key=_natural)):
        raise ConfigError(f"{path} holds no .jsonl files.")
    return visible


def count_stored(files: Sequence[Path]) -> int | None:
    """Returns None if a file is a pipe."""
    counts = [*map(count_entries, files)]
    return None if None in counts else sum(filter(None, counts))


def read_stored(files: Iterable[Path], default: Manifest | None = None) -> Iterator[Stored]:
    """`default` is for the records that have no manifest with them."""
    for file in files:
        reader = _Reader(file, default)
        with open_entries(file) as entries:
            held = None  # an unreadable record, until it is known whether another follows
            for stored in map(reader.read, entries):
                yield from filter(None, [held])
                held = stored if not stored.given and _looks_torn(stored.text) else None
                if not held:
                    yield stored
            if held:
                yield held._replace(is_torn=True)


def read_manifest(given: object) -> Manifest:
    try:
        return Manifest.model_validate(given)
    except ValidationError as error:
        message = f"Its manifest is damaged, or from a newer samebit. {explain(error)}"
        raise InvalidRequestError(message) from error


class _Reader:
    """A manifest's line covers the records after it, and a batch's row has its own."""

    def __init__(self, file: Path, default: Manifest | None) -> None:
        self._file, self._default, self._current = file, default, default
        self._last: tuple[object, Manifest | None] = (None, None)

    def read(self, entry: Entry) -> Stored:
        given: Json = {}
        manifest, problem = self._current, None
        try:
            match given := parsed(entry):
                case {"samebit_record": version} if version != FORMAT_VERSION:
                    problem = f"It is from a newer samebit, in format {brief(version)}."
                case {"samebit_record": _, "manifest": own}:
                    self._current = self._default
                    manifest = self._current = read_manifest(own)
                case {"samebit": {"manifest": own}}:
                    if own != self._last[0]:
                        self._last = (own, read_manifest(own))
                    manifest = self._last[1]
        except InvalidRequestError as error:
            problem = str(error)
        return Stored(self._file, entry.line, entry.text, given, problem, manifest)


def _looks_torn(text: str) -> bool:
    start = LINE_START.decode()
    return start.startswith(text[: len(start)]) and not re.search(r'"hash":"\w{64}"}', text[-80:])


def _natural(path: Path) -> list[str | int]:
    parts = re.split(r"([0-9]+)", path.name)
    return [int(part) if place % 2 else part for place, part in enumerate(parts)]
