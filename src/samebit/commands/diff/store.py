"""Holds the runs in a temporary database, so that longer ones take no more memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias

from samebit.commands.batch.memory import image_bytes
from samebit.commands.diff.answers import Exchange, read_exchange
from samebit.commands.runs.files import Stored
from samebit.engine.manifest import Manifest, ModelManifest
from samebit.errors import ConfigError, InvalidRequestError

Side: TypeAlias = Literal["a", "b"]

_CHARACTER_BYTES = 64
_SCHEMA = """
create table manifests (id integer primary key, json text unique);
create table texts (id integer primary key, text text);
create table records (
    id integer primary key, side text, place text, name text, key text, model text, seed text,
    manifest integer, partner integer, scores text
);
create table free (id integer primary key, name text, key text, model text, seed text);
"""
# A record's partner is the first free one that shares the earliest of these with it.
_MATCHES = (
    *(("name", "key"), ("name",)),
    *(("key", "model", "seed"), ("key", "model"), ("key", "seed"), ("key",)),
)


class Row(NamedTuple):
    """A stored record."""

    id: int
    place: str  # its file and line
    name: str | int | None
    manifest: int | None
    partner: int | None
    scores: Any  # what rescoring found, if anything


class Store:
    """The records of both runs. SQLite unlinks its file at once, so nothing is left behind."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(f"pragma temp_store = file; pragma journal_mode = off; {_SCHEMA}")
        self.torn: list[str] = []  # the places of records that were cut short
        # Each run's fingerprints, with their models.
        self.fingerprints: dict[Side, dict[str, str | None]] = {"a": {}, "b": {}}
        self.manifest = lru_cache(1)(self._read_manifest)  # neighbouring rows share one

    def add(self, side: Side, entries: Iterable[Stored]) -> int:
        """Returns the number of records. One that cannot be read raises `ConfigError`."""
        count, last, manifest = 0, None, None
        for stored in entries:
            if stored.is_torn:
                self.torn.append(f"{stored.file}:{stored.line}")
            elif stored.problem or not stored.is_manifest:
                if stored.manifest is not last:
                    last, manifest = stored.manifest, self._manifest_id(stored.manifest)
                self._insert(side, stored, manifest)
                count += 1
        return count

    def pair(self) -> None:
        """Gives the records of each run their partners in the other."""
        run = self._db.execute
        run("insert into free select id, name, key, model, seed from records where side = 'b'")
        for columns in _MATCHES:
            names, wanted = ", ".join(columns), " and ".join(f"{name} = ?" for name in columns)
            run(f"create index wanted on free ({names})")
            for row in self.rows("a", "partner is null"):
                values = run(f"select {names} from records where id = ?", row[:1]).fetchone()
                if found := run(
                    f"select id from free where {wanted} order by id limit 1", values
                ).fetchone():
                    run("delete from free where id = ?", found)
                    for own in ((*found, row.id), (row.id, *found)):
                        run("update records set partner = ? where id = ?", own)
            run("drop index wanted")

    def rows(self, side: Side, condition: str = "1") -> Iterator[Row]:
        """Yields a run's rows in order. They may be changed meanwhile."""
        last = 0
        while row := self._first(f"id > ? and side = ? and {condition}", last, side):
            last = row.id
            yield row

    def row(self, number: int) -> Row:
        row = self._first("id = ?", number)
        assert row
        return row

    def exchange(self, row: Row) -> Exchange:
        (text,) = self._db.execute("select text from texts where id = ?", row[:1]).fetchone()
        return read_exchange(json.loads(text))

    def held_bytes(self, row: Row) -> int:
        """About the memory that a record takes while it is scored."""
        (text,) = self._db.execute("select text from texts where id = ?", row[:1]).fetchone()
        return _CHARACTER_BYTES * len(text) + image_bytes(text)

    def model_of(self, row: Row, fingerprint: str) -> ModelManifest | None:
        return self.manifest(row.manifest).model_of(fingerprint) if row.manifest else None

    def _read_manifest(self, number: int) -> Manifest:
        (text,) = self._db.execute("select json from manifests where id = ?", [number]).fetchone()
        return Manifest.model_validate(json.loads(text))

    def only_manifest(self) -> Manifest:
        """Returns the manifest of a run that one model made. Raises `ConfigError` for another."""
        numbers = [
            number for (number,) in self._db.execute("select distinct manifest from records")
        ]
        manifests = [self.manifest(number) for number in numbers if number]
        models = {own.system_fingerprint for manifest in manifests for own in manifest.models}
        if len(models) != 1:
            raise ConfigError("Give the MODEL: the run has no manifest, or has several models.")
        return manifests[-1]

    def set_scores(self, row: Row, scores: object) -> None:
        self._db.execute("update records set scores = ? where id = ?", (json.dumps(scores), row.id))

    def close(self) -> None:
        self._db.close()

    def _insert(self, side: Side, stored: Stored, manifest: int | None) -> None:
        try:
            if stored.problem:
                raise InvalidRequestError(stored.problem)
            key, _, answers, record = read_exchange(stored.given)
        except InvalidRequestError as error:
            raise ConfigError(f"{stored.file}, line {stored.line}: {error}") from error
        if record and record.fingerprint not in self.fingerprints[side]:
            model = stored.manifest and stored.manifest.model_of(record.fingerprint)
            self.fingerprints[side][record.fingerprint] = str(model) if model else None
        place, asked_for = f"{stored.file}:{stored.line}", record and record.body.model
        name = None if stored.name is None else json.dumps(stored.name)
        seed = str(answers[0].seed if answers else None)
        values = (side, json.dumps(place), name, key, json.dumps(asked_for), seed, manifest)
        insert = "insert into records values (null, ?, ?, ?, ?, ?, ?, ?, null, null)"
        number = self._db.execute(insert, values).lastrowid
        self._db.execute("insert into texts values (?, ?)", (number, stored.text))

    def _first(self, condition: str, *values: object) -> Row | None:
        query = f"select id, place, name, manifest, partner, scores from records where {condition}"
        if not (found := self._db.execute(f"{query} order by id limit 1", values).fetchone()):
            return None
        number, place, name, manifest, partner, scores = found
        place, name, scores = (json.loads(own or "null") for own in (place, name, scores))
        return Row(number, place, name, manifest, partner, scores)

    def _manifest_id(self, manifest: Manifest | None) -> int | None:
        if manifest is None:
            return None
        text = [json.dumps(manifest.as_json())]
        self._db.execute("insert or ignore into manifests (json) values (?)", text)
        return int(self._db.execute("select id from manifests where json = ?", text).fetchone()[0])
