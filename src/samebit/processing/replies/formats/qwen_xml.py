"""The XML calls of Qwen3-Coder and Qwen3.5.

<tool_call>
<function=f>
<parameter=a>
a string as bare text, and any other value as JSON
</parameter>
</function>
</tool_call>

Only the tool's schema says whether `1` is a string or a number. Qwen3-Coder often leaves out the
first line.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from samebit.errors import brief
from samebit.processing.grammars.dialects import json_grammar
from samebit.processing.grammars.subschemas import Schema
from samebit.processing.grammars.time_limit import metered
from samebit.processing.replies.bare_strings import bare_string, has_length
from samebit.processing.replies.call_reader import parsed
from samebit.processing.replies.grammar_writer import ANY, GrammarWriter, either, pattern_of
from samebit.processing.replies.numerals import without_leading_zeros
from samebit.processing.replies.scanner import Emit, Scanner, Waiting
from samebit.processing.replies.shapes import Shapes, type_of
from samebit.processing.replies.tagged_format import SPACE, TaggedFormat, Tags, string_to
from samebit.processing.replies.tool_format import either_bytes

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
# A value on lines of its own ends only at a tag next to a line break, which no JSON string holds.
_VALUE_END = f"\n{_PARAMETER_END}"
_BLOCK_ENDS = (_VALUE_END, f"{_PARAMETER_END}\n")
_KEY = re.compile(r"[^<>\n]*")
_ANY_KEY = r"/[^<>\n]{1,256}/"
_STATES = {
    "start": re.compile(rb"(?P<key><parameter=)|(?P<end></tool_call>)"),
    "key": re.compile(rb"(?P<block>>\n)|(?P<inline>>(?=[^\n]))"),
    "block": re.compile(b"(?P<start>%b)" % either_bytes(_BLOCK_ENDS)),
    "inline": re.compile(rb"(?P<start></parameter>)"),
}
_FROM_PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the templates print them
_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_FIRST_CHARACTERS = {"object": r"\{", "array": r"\[", "integer": r"\-0-9", "number": r"\-0-9"}
_STRING: Schema = {"type": "string"}


@dataclass(frozen=True, kw_only=True)
class _XmlFormat(TaggedFormat):
    def progress(self) -> Tags:
        return Tags(_STATES)

    def head(self, name: str) -> str:
        return name.join(self.name_tags) + "\n"

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        lines = []
        for function in functions:
            lines += [self.marker, function["name"].join(self.name_tags)]
            if isinstance(arguments := function["arguments"], Mapping):
                for key, value in arguments.items():
                    lines += [f"{_PARAMETER}{key}>", _written(value), _PARAMETER_END]
            else:
                lines.append(_written(arguments))
            lines += [_FUNCTION_END, self.closer]
        return "\n".join(lines)

    def read_arguments(
        self, scanner: Scanner, schema: str, emit: Emit, *, is_held: bool
    ) -> Waiting[bool]:
        emit("{")
        separator, (listed, others) = "", _parameters(schema)
        ends = [_VALUE_END] if is_held else _BLOCK_ENDS
        while (tag := (yield from scanner.expect(_PARAMETER, _FUNCTION_END))) == _PARAMETER:
            key = yield from scanner.run(_KEY)
            if not (yield from scanner.expect(">")):
                return False
            emit(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            separator = ", "
            if not (yield from _read_value(scanner, listed.get(key, others), ends, emit)):
                return False
        if tag:
            emit("}")
        return bool(tag)

    def any_arguments(self, writer: GrammarWriter) -> str:
        head = f'"{_PARAMETER}" {_ANY_KEY} ">"'
        through_end = ANY + pattern_of(*_BLOCK_ENDS)
        block = f"(/{through_end}/ & ~/{through_end}(?s:.+)/)"
        inline = f'({writer.text_without(_PARAMETER_END)} & ~/\\n{ANY}/) "{_PARAMETER_END}"'
        value = writer.terminal(f'"\\n" {block} | {inline}')
        return f'({SPACE} {writer.terminal(head)} {value})* {SPACE} "{_FUNCTION_END}"'

    def arguments(self, writer: GrammarWriter, shapes: Shapes) -> str:
        if len(objects := shapes.of(shapes.root)) != 1 or "const" in objects[0]:
            shapes.cannot_enforce("a choice between whole sets of arguments")
            return self.any_arguments(writer)
        members, others = shapes.members(objects[0])
        parts = []
        for key, schema, is_required in metered(members):
            if not _KEY.fullmatch(key):
                raise ValueError(f"the parameter name {brief(key)} cannot stand in an XML tag")
            head = json.dumps(f"\n{_PARAMETER}{key}>\n")
            parts.append(f"({head} {_value(writer, shapes, schema)})" + "?" * (not is_required))
        if others is not None:
            listed = {*objects[0].get("properties", ()), *(key for key, *_ in members)}
            key = f"({_ANY_KEY} & ~{either(map(json.dumps, ['', *sorted(listed)]))})"
            head = writer.terminal(f'"\\n{_PARAMETER}" {key} ">\\n"')
            parts.append(f"({head} {_value(writer, shapes, others)})*")
        return " ".join([*parts, json.dumps(f"\n{_FUNCTION_END}")])


def _written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# Reading


@lru_cache(maxsize=8)
def _parameters(schema: str) -> tuple[Mapping[str, list[Schema]], list[Schema]]:
    """Returns the shapes of each listed parameter, and those of any other."""
    listed, others = dict[str, list[Schema]](), list[Schema]()
    with suppress(ValueError, RecursionError):
        shapes = Shapes(schema, strict=False)
        for shape in shapes.of(shapes.root):
            for key, value in shape.get("properties", {}).items():
                listed.setdefault(key, []).extend(_shapes_or_any(shapes, value))
            others += _shapes_or_any(shapes, shape.get("additionalProperties", _STRING))
    return listed, others or [_STRING]


def _shapes_or_any(shapes: Shapes, schema: object) -> list[Schema]:
    """The schema of a tool that is not strict may be invalid, as with `"type": "int"`."""
    try:
        return shapes.of(schema)
    except (ValueError, RecursionError):
        return [{"type": kind} for kind in ("string", *_SCALARS, "array", "object")]


def _read_value(
    scanner: Scanner, shapes: Sequence[Schema], block_ends: Sequence[str], emit: Emit
) -> Waiting[bool]:
    """Emits a string as it arrives, and any other value once it is whole."""
    is_block = (yield from scanner.peek()) == "\n"
    scanner.at += is_block
    ends = block_ends if is_block else [_PARAMETER_END]
    if all(shape["type"] == "string" for shape in shapes):
        emit('"')
        if is_whole := (yield from scanner.until(ends, string_to(emit))):
            emit('"')
        return is_whole
    pieces: list[str] = []
    if is_whole := (yield from scanner.until(ends, pieces.append)):
        emit(_typed("".join(pieces), shapes))
    return is_whole


def _typed(text: str, shapes: Sequence[Schema]) -> str:
    """Returns the JSON for a bare value. It is a string unless it reads as another shape."""
    string = json.dumps(text, ensure_ascii=False)
    if {"type": "string", "const": text} in shapes:
        return string
    may_be_text = any(shape["type"] == "string" for shape in shapes)
    spelt = text if may_be_text else text.strip(" \t\r\n")
    spelt = _FROM_PYTHON.get(spelt, spelt)
    numeric = without_leading_zeros(f" {spelt}")[1:]
    value = parsed(numeric)
    if value is None and spelt != "null":
        return string
    if not may_be_text:
        return numeric
    kinds = {type_of(value), "number"} if type(value) is int else {type_of(value)} - {"string"}
    fits = any(x["type"] in kinds and x.get("const", value) == value for x in shapes)
    return spelt if fits and spelt == numeric.strip() else string


# Grammars


def _value(writer: GrammarWriter, shapes: Shapes, schema: Any) -> str:
    """Matches a value and its closing tag, such that `_typed` gives back a value that fits."""
    end = json.dumps(_VALUE_END)
    if all(shape["type"] != "string" for shape in shapes.of(schema, leniently=True)):
        return f"{writer.embed(json_grammar(shapes.standalone(schema)))} {end}"
    found = shapes.of(schema)
    texts, strings, embedded, reserved = [], [], [], ""
    for shape in metered(found):
        kind, is_plain = shape["type"], len(shape) == 1
        if "const" in shape:
            if _VALUE_END in (text := _written(shape["const"])):
                raise ValueError(f"the value {brief(text)} cannot stand between XML tags")
            texts.append(json.dumps(text))
        elif kind == "string":
            strings.append(shape)
        elif is_plain and kind in _SCALARS:
            texts.append(_SCALARS[kind])
        elif not (is_plain and _STRING in found):
            embedded.append(f"{writer.embed(json_grammar(shapes.standalone(shape)))} {end}")
            reserved += _FIRST_CHARACTERS[kind]
    texts += (_string(shapes, shape, reserved) for shape in strings)
    return either([writer.rule("value", f"({' | '.join(texts)}) {end}", "[lazy]"), *embedded])


def _string(shapes: Shapes, shape: Schema, reserved: str) -> str:
    """Matches a string that is valid if the first closing tag after its start ends it.

    It does not begin with a `reserved` character, which would make it read as another type.
    """
    if shape.keys() <= {"type", "minLength", "maxLength"} and not reserved:
        return _counted(shape.get("minLength", 0), shape.get("maxLength"))
    conditions = [bare_string(shapes, shape, is_before_a_tag=True)]
    conditions += [] if has_length(shape) else [f"~/{ANY}{pattern_of(_VALUE_END)}{ANY}/"]
    conditions += [f"~/[{reserved}]{ANY}/"] if reserved else []
    return f"({' & '.join(conditions)})"


def _counted(least: int, most: int | None) -> str:
    """Matches `least` to `most` characters, where no closing tag begins among the first `least`."""

    def rest(used: int) -> str:
        return f"(?s:.){{0,{'' if most is None else most - used}}}"

    if most is not None and most < least:
        raise ValueError(f"its minLength of {least} is over its maxLength")
    if not least:
        return f"/{rest(0)}/"
    more = "" if most == least else f"([^<]{rest(least + 1)})?"
    return rf"/[^\n]{{{least}}}{rest(least)}|[^<]{{{least}}}{more}/"


CALLS = _XmlFormat(
    syntax=re.compile(r"<tool_call>\s*<function=[^>]+>\s*<parameter="),
    markers=("<tool_call>",),
    closer="</tool_call>",
    bare_opener=_FUNCTION,
    name_tags=(_FUNCTION, ">"),
    starts=("<function",),
    after_marker=re.compile(rb"[ \t\r\n]{0,16}(<(function=?)?)?"),
)
