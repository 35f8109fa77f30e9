"""Encodes JSON incrementally, so that a long reply is never in memory all at once."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

_Item = TypeVar("_Item")

# ASCII only: some clients split a stream at every Unicode line break, U+2028 among them.
encode = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode

_BATCH_ITEMS, _BATCH_CHARACTERS = 32, 2**15


@dataclass(frozen=True)
class LazyList:
    """A JSON array whose items are made while it is written. It can be written only once."""

    items: Iterable[Any]
    batch: int = _BATCH_ITEMS  # items that are made and encoded at a time


@dataclass(frozen=True)
class _LongText:
    """A JSON string that is encoded in slices."""

    text: str


def lazy_text(text: str) -> object:
    """Wraps a long string so that it is encoded in slices. A short one is returned as it is."""
    return _LongText(text) if len(text) > _BATCH_CHARACTERS else text


def lazy_list(items: Iterable[Any], length: int) -> list[Any] | LazyList:
    """Wraps a long iterable in a `LazyList`. A short one becomes a list, which encodes faster."""
    return LazyList(items) if length > _BATCH_ITEMS else list(items)


def lazy_map(make: Callable[[_Item], Any], items: Sequence[_Item]) -> list[Any] | LazyList:
    return lazy_list(map(make, items), len(items))


def pieces(value: Any) -> Iterator[str]:
    """Yields the JSON text of `value`, which may contain lazy lists and lazy strings."""
    if isinstance(value, LazyList):
        items, separator = iter(value.items), ""
        yield "["
        while batch := list(islice(items, value.batch)):
            yield separator
            yield from _items(batch)
            separator = ","
        yield "]"
    elif isinstance(value, _LongText):
        yield '"'
        for start in range(0, len(value.text), _BATCH_CHARACTERS):
            yield encode(value.text[start : start + _BATCH_CHARACTERS])[1:-1]
        yield '"'
    elif (text := _encoded(value)) is not None:
        yield text
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            yield f"{',' if place else '{'}{encode(key)}:"
            yield from pieces(item)
        yield "}"
    else:
        yield from pieces(LazyList(value, 1))


def as_data(value: dict[str, Any]) -> dict[str, Any]:
    """Returns an object that may have lazy parts as a client would parse it."""
    data: dict[str, Any] = json.loads("".join(pieces(value)))
    return data


def read_block(text: Iterator[str], size: int) -> bytes:
    """Returns at least `size` bytes of `text`. A shorter block is the last one."""
    block = bytearray()
    for piece in text:
        block += piece.encode()
        if len(block) >= size:
            break
    return bytes(block)


def _items(batch: list[Any]) -> Iterator[str]:
    if (text := _encoded(batch)) is not None:
        yield text[1:-1]
    else:
        for place, item in enumerate(batch):
            yield "," if place else ""
            yield from pieces(item)


def _encoded(value: Any) -> str | None:
    """Returns the JSON of `value`, or None if any part of it is lazy."""
    try:
        return encode(value)
    except TypeError:
        return None
