"""Gemma 4's reasoning and calls.

<|channel>thought
...<channel|><|tool_call>call:f{a:<|"|>text<|"|>,b:[1,{c:true}]}<tool_call|>

Keys are bare and in alphabetical order. A string has no escapes, and its quote is a special token.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from samebit.errors import brief
from samebit.processing.chat.messages import Message
from samebit.processing.grammars.dialects import json_grammar
from samebit.processing.grammars.subschemas import Schema
from samebit.processing.grammars.time_limit import metered
from samebit.processing.replies.bare_strings import bare_string
from samebit.processing.replies.grammar_writer import ANY, GrammarWriter, either
from samebit.processing.replies.numerals import without_leading_zeros
from samebit.processing.replies.reasoning import ReasoningFormat
from samebit.processing.replies.scanner import Emit, Scanner, Waiting
from samebit.processing.replies.shapes import Shapes
from samebit.processing.replies.tagged_format import SPACE, TaggedFormat, Tags, string_to

_QUOTE = '<|"|>'
_CLOSERS = {"{": "}", "[": "]"}
_KEY_CHARACTERS = re.compile(r"[^:,<{}\[\]]*")
_BARE_KEY = r"[^\s\x00-\x1f:,<{}\[\]]([^\x00-\x1f:,<{}\[\]]{0,254}[^\s\x00-\x1f:,<{}\[\]])?"
_SCALAR_CHARACTERS = re.compile(r"[\w.+-]*")
_SCALAR = r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null|None"  # the template prints None
_STATES = {
    "start": re.compile(rb'(?P<string><\|"\|>)|(?P<end><tool_call\|>)'),
    "string": re.compile(rb'(?P<start><\|"\|>)'),
}
_MOST_ITEMS = 2**16  # llguidance writes out a count of repeats
_CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": {}}}
_CONTENT_BESIDE_A_CALL: list[Message] = [
    {"role": "user", "content": ["a"]},
    {"role": "assistant", "content": ["a"], "tool_calls": [_CALL]},
    {"role": "tool", "content": ["a"], "tool_call_id": "a"},
    {"role": "assistant", "content": ["b"]},
]


@dataclass(frozen=True, kw_only=True)
class _GemmaFormat(TaggedFormat):
    calling_role: str = "assistant"  # of a message that has both content and calls

    def fitted(self, render: Callable[[Sequence[Message]], str]) -> "_GemmaFormat":
        """Google's template ends the turn after such a message, and opens none for the next.

        It does open one if the message has the role `model`, which it otherwise renders alike.
        """
        renamed = replace(self, calling_role="model")
        is_broken = "<turn|>\nb" in render(_CONTENT_BESIDE_A_CALL)
        is_mended = "<|turn>model\nb" in render(renamed.arranged(_CONTENT_BESIDE_A_CALL))
        return renamed if is_broken and is_mended else self

    def arranged(self, messages: Sequence[Message]) -> list[Message]:
        return [
            m | {"role": self.calling_role} if "tool_calls" in m and m["content"] != [""] else m
            for m in messages
        ]

    def reopening(self, prompt: str) -> str:
        """The template ends the turn after the results of a call that came with content."""
        return "<|turn>model\n" if prompt.endswith("<turn|>\n") else ""

    def progress(self) -> Tags:
        return Tags(_STATES)

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = (
            f"call:{function['name']}{_written(function['arguments'])}" for function in functions
        )
        return "".join(self.marker + call + self.closer for call in calls)

    def read_arguments(
        self, scanner: Scanner, schema: str, emit: Emit, *, is_held: bool
    ) -> Waiting[bool]:
        emit("{")
        closers, is_first = ["}"], True
        while closers:
            if (yield from scanner.take(closers[-1])):
                emit(closers.pop())
                is_first = False
                continue
            if not is_first:
                if not (yield from scanner.expect(",")):
                    return False
                emit(", ")
            if closers[-1] == "}" and not (yield from _read_key(scanner, emit)):
                return False
            opener = yield from scanner.expect(*_CLOSERS, _QUOTE)
            if is_first := opener in _CLOSERS:
                emit(str(opener))
                closers.append(_CLOSERS[str(opener)])
            elif not (yield from (_read_string if opener else _read_scalar)(scanner, emit)):
                return False
        return True

    def any_arguments(self, writer: GrammarWriter) -> str:
        string = _string(writer, f"/{ANY}/")

        def series(item: str) -> str:
            return f'{SPACE} ({item} {SPACE} ("," {SPACE} {item} {SPACE})*)?'

        def members(value: str) -> str:
            key = either([writer.terminal(f'/{_BARE_KEY}/ ":"'), f'{string} ":"'])
            return f'{series(writer.rule("member", f"{key} {SPACE} {value}"))} "}}"'

        def value(name: str) -> str:
            return f'{string} | /{_SCALAR}/ | "[" {series(name)} "]" | "{{" {members(name)}'

        return members(writer.rule("value", value))

    def arguments(self, writer: GrammarWriter, shapes: Shapes) -> str:
        if not (objects := shapes.of(shapes.root)):
            raise ValueError("nothing fits its schema")
        return either(map(_Values(writer, shapes).members, objects))


def _key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else _QUOTE + key + _QUOTE


def _written(value: object) -> str:
    if isinstance(value, Mapping):
        members = (f"{_key(key)}:{_written(value[key])}" for key in sorted(value, key=str.lower))
        return f"{{{','.join(members)}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_written, value))}]"
    return _QUOTE + value + _QUOTE if isinstance(value, str) else json.dumps(value)


# Reading. Each function emits JSON, and returns whether what it read is whole.


def _read_key(scanner: Scanner, emit: Emit) -> Waiting[bool]:
    if (yield from scanner.expect(_QUOTE)):
        is_whole = yield from _read_string(scanner, emit)
    else:
        key = (yield from scanner.run(_KEY_CHARACTERS)).strip()
        if is_whole := bool(key and (yield from scanner.peek())):
            emit(json.dumps(key, ensure_ascii=False))
    if not (is_whole and (yield from scanner.expect(":"))):
        return False
    emit(": ")
    return True


def _read_string(scanner: Scanner, emit: Emit) -> Waiting[bool]:
    emit('"')
    if is_whole := (yield from scanner.until([_QUOTE], string_to(emit))):
        emit('"')
    return is_whole


def _read_scalar(scanner: Scanner, emit: Emit) -> Waiting[bool]:
    yield from scanner.skip_space()
    text = yield from scanner.run(_SCALAR_CHARACTERS)
    emit("null" if text == "None" else without_leading_zeros(f" {text}")[1:])
    return bool(re.fullmatch(_SCALAR, text))


# Grammars


def _string(writer: GrammarWriter, body: str) -> str:
    """Matches a quoted string whose text matches the terminal `body`."""
    text, quote = f"(({body}) & {writer.text_without(_QUOTE)})", writer.marker(_QUOTE)
    if writer.special_id(_QUOTE) is None:
        return writer.terminal(f"{quote} {text} {quote}")
    return f"{quote} {writer.terminal(text)} {quote}"


class _Values:
    """Writes the rules for the values that the parts of one schema allow."""

    def __init__(self, writer: GrammarWriter, shapes: Shapes) -> None:
        self._writer = writer
        self._shapes = shapes
        self._names: dict[str, str] = {}  # of rules, by schema, since a schema may recurse

    def members(self, shape: Schema) -> str:
        """Matches an object after its opening brace."""
        if "const" in shape:
            return self._literal(_written(shape["const"])[1:])
        rule, (members, others) = self._writer.rule, self._shapes.members(shape)
        # For each key: what may come from there on if a key came before it, and if none did.
        later = first = '"}"'
        if others is not None:
            listed = {*shape.get("properties", ()), *(key for key, *_ in members)}
            key = f"(/{_BARE_KEY}/ & ~{either(map(json.dumps, ['', *sorted(listed)]))})"
            other = f"""{self._writer.terminal(f'{key} ":"')} {self._value(others)}"""
            later = rule("later", f'("," {other})* "}}"')
            first = rule("first", f'{other} {later} | "}}"')
        for key, schema, is_required in metered(sorted(members, key=lambda x: x[0].lower())[::-1]):
            member = f"{self._literal(f'{_key(key)}:')} {self._value(schema)} {later}"
            first = rule("first", member if is_required else f"{member} | {first}")
            later = rule("later", f'"," {member}' + ("" if is_required else f" | {later}"))
        return first

    def _value(self, schema: Any) -> str:
        if (text := json.dumps(schema)) in self._names:
            return self._names[text]

        def body(name: str) -> str:
            self._names[text] = name
            if not (shapes := self._shapes.of(schema)):
                raise ValueError(f"no value fits {brief(schema)}")
            is_plain, ways = self._writer.special_id(_QUOTE) is None, []
            strings, numbers = [], []  # one terminal for each: the parser holds 2,000 alternatives
            for shape in metered(shapes):
                if shape["type"] == "string":
                    strings.append(bare_string(self._shapes, shape, is_before_a_tag=is_plain))
                elif shape["type"] in ("integer", "number") and "const" in shape:
                    numbers.append(json.dumps(_written(shape["const"])))
                else:
                    ways.append(self._other(shape))
            ways += [_string(self._writer, " | ".join(strings))] if strings else []
            ways += [self._writer.terminal(" | ".join(numbers))] if numbers else []
            return " | ".join(ways)

        return self._writer.rule("value", body)

    def _other(self, shape: Schema) -> str:
        if "const" in shape:
            return self._literal(_written(shape["const"]))
        match shape["type"]:
            case "object":
                return f'"{{" {self.members(shape)}'
            case "array":
                return f'"[" {self._items(shape)} "]"'
        return self._writer.embed(json_grammar(json.dumps(shape)))

    def _items(self, shape: Schema) -> str:
        shapes, least, most = self._shapes, shape.get("minItems", 0), shape.get("maxItems")
        shapes.enforces_only(shape, ("items", "prefixItems", "minItems", "maxItems"))
        leading, rest = shape.get("prefixItems", []), shape.get("items", True)
        if isinstance(rest, list):
            shapes.cannot_enforce("a list under items")
            leading, rest = rest, True
        if not shapes.of(rest, leniently=True):
            most = len(leading) if most is None else min(most, len(leading))
        if not 0 <= least <= (_MOST_ITEMS if most is None else min(most, _MOST_ITEMS)):
            raise ValueError(f"no array of it can have its minItems of {brief(least)}")
        leading, items = (leading or [rest])[:most], ""
        if most is None or most > len(leading):
            limit = "" if most is None else min(most, _MOST_ITEMS) - len(leading)
            items = f'("," {self._value(rest)}){{{max(0, least - len(leading))},{limit}}}'
        for index, schema in metered([*enumerate(leading)][::-1]):
            item = ('"," ' if index else "") + self._value(schema)
            items = self._writer.rule("items", f"{item} {items}") + "?" * (index >= least)
        return items

    def _literal(self, text: str) -> str:
        pieces = re.split(f"({re.escape(_QUOTE)})", text)
        marked = (self._writer.marker(x) if x == _QUOTE else json.dumps(x) for x in pieces if x)
        return " ".join(marked)


CALLS = _GemmaFormat(
    syntax=re.compile(r"<\|tool_call>call:"),
    markers=("<|tool_call>",),
    closer="<tool_call|>",
    other_tokens=(_QUOTE,),
    stop_tokens=("<|tool_response>", "<turn|>"),
    name_tags=("call:", "{"),
    starts=("call",),
    after_marker=re.compile(rb"[ \t\r\n]{0,16}(call:?)?"),
)

REASONING = ReasoningFormat(
    syntax=re.compile(r"<channel\|>"),
    openers=("<|channel>",),
    closers=("<channel|>",),
    label="thought",
    recurs=True,
)
