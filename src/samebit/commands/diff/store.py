"""Holds the runs in a temporary database, so that longer ones take no more memory."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from samebit.commands.diff.answers import Exchange, read_exchange
from samebit.commands.runs.files import Stored
from samebit.engine.manifest import Manifest
from samebit.errors import ConfigError, InvalidRequestError

Side: TypeAlias = Literal["a", "b"]

_CHARACTER_BYTES = 64
_SCHEMA = """
create table manifests (id integer primary key, json text unique);
create table texts (id integer primary key, text text);
create table records (
    id integer primary key, side text, place text, name text, key text, seed text, manifest integer,
    partner integer, scores text
);
create table free (id integer primary key, name text, key text, seed text);
create index by_name on free (name, key, id);
create index by_seed on free (key, seed, id);
create index by_key on free (key, id);
"""
# A record's partner is the first free one that meets the earliest of these.
_MATCHES = (
    "name = :name and key = :key",
    "name = :name",
    "key = :key and seed = :seed",
    "key = :key",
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
        self.fingerprints: dict[Side, dict[str, str | None]] = {
            "a": {},
            "b": {},
        }  # and their models

    def add(self, side: Side, entries: Iterable[Stored]) -> int:
        """Returns the number of records. One that cannot be read raises `ConfigError`."""
        count, last, manifest = 0, None, None
        for stored in entries:
            if stored.is_torn or (stored.is_manifest and not stored.problem):
                continue
            place, count = f"{stored.file}:{stored.line}", count + 1
            try:
                if stored.problem:
                    raise InvalidRequestError(stored.problem)
                exchange = read_exchange(stored.given)
            except InvalidRequestError as error:
                raise ConfigError(f"{stored.file}, line {stored.line}: {error}") from error
            if stored.manifest is not last:
                last, manifest = stored.manifest, self._manifest_id(stored.manifest)
            if (
                exchange.record
                and (own := exchange.record.fingerprint) not in self.fingerprints[side]
            ):
                model = last and last.model_of(own)
                self.fingerprints[side][own] = str(model) if model else None
            name = None if stored.name is None else json.dumps(stored.name)
            seed = str(exchange.answers[0].seed if exchange.answers else None)
            values = (side, json.dumps(place), name, exchange.key, seed, manifest)
            insert = "insert into records values (null, ?, ?, ?, ?, ?, ?, null, null)"
            number = self._db.execute(insert, values).lastrowid
            self._db.execute("insert into texts values (?, ?)", (number, stored.text))
        return count

    def pair(self) -> None:
        """Pairs by `custom_id`, or else by request: those with one seed, and then in order."""
        run = self._db.execute
        run("insert into free select id, name, key, seed from records where side = 'b'")
        for match in _MATCHES:
            for row in self.rows("a", "partner is null"):
                name, key, seed = run(
                    "select name, key, seed from records where id = ?", row[:1]
                ).fetchone()
                values = {"name": name, "key": key, "seed": seed}
                if found := run(f"select id from free where {match} limit 1", values).fetchone():
                    run("delete from free where id = ?", found)
                    for own in ((*found, row.id), (row.id, *found)):
                        run("update records set partner = ? where id = ?", own)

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
        query = "select length(text) from texts where id = ?"
        return _CHARACTER_BYTES * int(self._db.execute(query, row[:1]).fetchone()[0])

    def manifest(self, number: int) -> Manifest:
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
