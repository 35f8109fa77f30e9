"""Matches the strings that a schema allows, for the formats that write them without escapes."""

import json
import re

from samebit.errors import brief
from samebit.processing.grammars.patterns import from_ecma, lark_regex
from samebit.processing.grammars.subschemas import Schema
from samebit.processing.replies.grammar_writer import ANY
from samebit.processing.replies.shapes import Shapes

_BY_FOUR = "(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    "(?:[1-9][0-9]{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    f"|(?:0[13578]|1[02])-31)|(?:[1-9][0-9]{_BY_FOUR}|(?:[2468][048]|[13579][26])00)-02-29)"
)
_MINUTE = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_MINUTE})"
_LABEL = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_WORD = "[A-Za-z0-9_%+'-]+"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"{_WORD}(?:\.{_WORD})*@{_LABEL}(?:\.{_LABEL})+",
    **dict.fromkeys(("binary", "password", "path"), ANY),  # pydantic's, for any string
}
_PATTERN_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|\[:\^?[a-z]++:\]|[^\]\\])*+\]|.", re.DOTALL)


def has_length(shape: Schema) -> bool:
    return "minLength" in shape or "maxLength" in shape


def bare_string(shapes: Shapes, shape: Schema, *, is_before_a_tag: bool) -> str:
    """Returns the body of a terminal for a shape of the type `string`. Raises `ValueError`.

    If a tag in the same terminal ends the string, one that `has_length` cannot hold `<`. llguidance
    cannot both count characters and keep a tag out of them.
    """
    if "const" in shape:
        return json.dumps(shape["const"])
    patterns = []
    if has_length(shape):
        character = "[^<]" if is_before_a_tag else "(?s:.)"
        patterns.append(f"{character}{{{shape.get('minLength', 0)},{shape.get('maxLength', '')}}}")
    if "pattern" in shape:
        patterns.append(_anywhere(from_ecma(shape["pattern"])))
    if (name := shape.get("format")) in _FORMATS:
        patterns.append(_FORMATS[name])
    elif name is not None:
        shapes.cannot_enforce(f"the format {brief(name)}")
    return f"({' & '.join(map(lark_regex, patterns or [ANY]))})"


def _anywhere(pattern: str) -> str:
    """A schema's pattern may match any part of a string, unless it is anchored."""
    branches, depth = [list[str]()], 0
    for part in _PATTERN_PART.findall(pattern):
        depth += (part == "(") - (part == ")")
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(part)
    whole = []
    for parts in branches:
        starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
        inner = "".join(parts[starts : len(parts) - ends])
        whole.append(f"{'' if starts else ANY}(?:{inner}){'' if ends else ANY}")
    return "|".join(whole)
