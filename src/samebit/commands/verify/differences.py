"""Finds the fields in which a stored response differs from the one that the model gives."""

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple, TypeAlias

from samebit.commands.client.streams import Json
from samebit.errors import brief

Path: TypeAlias = tuple[str | int, ...]

# A record that leaves out any other field claims nothing by that. Clients do drop fields.
_NEEDED = {"text", "message", "content", "finish_reason"}
_NEEDED |= {"tool_calls", "function", "name", "arguments"}
_BY_TOKEN = (("logprobs", "top_logprobs"), ("prompt_logprobs",))  # their keys are not fields
ABOUT_THE_REPLY = (
    "seed",
    "prompt_token_ids",
    "prompt_logprobs",
    "chat_template_date",
    "image_digests",
)
COUNTS = ("prompt_tokens", "completion_tokens", "total_tokens")
_NOTHING: tuple[object, ...] = (None, "", [])


class Difference(NamedTuple):
    """One differing field: its path, its stored value and its right value."""

    path: Path
    stored: Any
    derived: Any

    @property
    def offset(self) -> int | None:
        """The offset of the first differing character, if the field is a text."""
        texts = [self.stored or "", self.derived or ""]
        if self.path[-1] in ("text", "content") and all(isinstance(t, str) for t in texts):
            return len(os.path.commonprefix(texts))  # noqa: RUF071
        return None

    def __str__(self) -> str:
        name = "".join(f"[{brief(s)}]" if not str(s).isidentifier() else f".{s}" for s in self.path)
        stored, derived, where = self.stored, self.derived, ""
        if (start := self.offset) is not None:
            stored, derived = (stored or "")[start:], (derived or "")[start:]
            where = f", from character {start},"
        return f"{name[1:]}{where} is {brief(stored, 40)}, and should be {brief(derived, 40)}."


def in_choice(stored: Json, derived: Json) -> Iterator[Difference]:
    for key, value in derived.items():
        if key in stored or key in _NEEDED:
            yield from _between(stored.get(key), value, (key,))


def in_envelope(stored: Json, derived: Json) -> Iterator[Difference]:
    for key in ABOUT_THE_REPLY:
        if stored.get(key) is not None:
            yield from _between(stored[key], derived.get(key), (key,))
    if isinstance(usage := stored.get("usage"), dict):
        for key in filter(usage.__contains__, COUNTS):
            yield from _between(usage[key], derived["usage"][key], ("usage", key))


def token_at(difference: Difference, derived: Json, pieces: Sequence[str]) -> int | None:
    """Returns the index of the token that holds the difference. `pieces` has each token's text."""
    match difference.path:
        case ("logprobs", str(column), int(row), *_) if derived["logprobs"]:
            echoed = len(derived["logprobs"].get(column, pieces)) - len(pieces)
            return row - echoed if row >= echoed else None
    if (offset := difference.offset) is None:
        return None
    if (start := "".join(pieces).find(difference.derived or "")) < 0:
        return None
    ends = accumulate(map(len, pieces))
    return next((index for index, end in enumerate(ends) if end > start + offset), None)


def _between(stored: Any, derived: Any, path: Path) -> Iterator[Difference]:
    """Clients and streams differ in how they spell an empty field, so all such are equal."""
    if isinstance(stored, dict) and isinstance(derived, dict):
        for key in derived | stored:
            if key in stored or key in _NEEDED or path[:-1] in _BY_TOKEN:
                yield from _between(stored.get(key), derived.get(key), (*path, key))
    elif isinstance(stored, list) and isinstance(derived, list):
        if stored != derived:
            for index, pair in enumerate(zip_longest(stored, derived, fillvalue="no entry")):
                yield from _between(*pair, (*path, index))
    elif stored != derived and not (stored in _NOTHING and derived in _NOTHING):
        yield Difference(path, stored, derived)
