"""Prefix cache keys: a SHA-256 chain over everything that a block's contents depend on."""

import dataclasses
import hashlib
import struct
from collections.abc import Iterable
from typing import NewType

from samebit.step import ModelInput, Tile

BlockKey = NewType("BlockKey", bytes)


def root_key(fingerprint: str, salt: str | None) -> BlockKey:
    """Returns the key that serves as the parent of a sequence's first block."""
    return _key([("fingerprint", fingerprint), ("salt", salt)])


def block_key(parent: BlockKey, block: ModelInput) -> BlockKey:
    return _key([("parent", parent), ("block", block)])


def _key(fields: Iterable[tuple[str, object]]) -> BlockKey:
    return BlockKey(hashlib.sha256(_encode_fields(fields)).digest())


def _encode_fields(fields: Iterable[tuple[str, object]]) -> bytes:
    return b"".join(_encode(name) + _encode(value) for name, value in fields)


def _encode(value: object) -> bytes:
    """Encodes a value as a tag, a length and a body, so that no two values share an encoding."""
    match value:
        case None:
            tag, body = b"n", b""
        case bytes():
            tag, body = b"b", value
        case Tile():
            tag, body = b"p", value.digest
        case str():
            tag, body = b"s", value.encode(errors="surrogatepass")
        case int():
            tag, body = b"i", struct.pack("<q", value)
        case tuple() if all(type(item) is int for item in value):
            tag, body = b"I", struct.pack(f"<{len(value)}q", *value)
        case tuple():
            tag, body = b"t", b"".join(map(_encode, value))
        case _ if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            tag, body = b"d", _encode_fields((name, getattr(value, name)) for name in names)
        case _:
            raise TypeError(f"a cache key cannot cover a {type(value).__name__}")
    return tag + struct.pack("<Q", len(body)) + body
