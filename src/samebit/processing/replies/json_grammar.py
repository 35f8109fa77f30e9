"""Builds the grammar of one JSON call that the model opens under `tool_choice: "auto"`.

The grammar requires a tool's name and valid JSON, and allows every spelling that `JsonReader`
parses.
"""

import json
from collections.abc import Iterable

from samebit.processing.replies.grammar_writer import GrammarWriter
from samebit.processing.replies.tools import MISTRAL_TAG, ToolUse

# `no_forcing` leaves the model its own choice of tokens where only one text can follow.
# `REST` is what the token of the last brace may bring with it.
_CALL = r"""
%llguidance {"no_forcing": true}
REST: /[^}]{1,64}/
NAME: "\"name\"" COLON
ARGUMENTS: ("\"arguments\"" | "\"parameters\"") COLON
label: ("\"type\"" | "\"id\"") COLON value
loose: object | "null" | "\"" object_2 "\""
"""

# Without a bound on white space, a small model can fill its answer with it. A number may have
# leading zeros, which `JsonReader` drops: a mask against them would cut `007` down to `0`.
_JSON = r"""
SPACE#: /{space}{{1,64}}/
STRING#: /{quote}([^"\\\x00-\x1F]|{backslash}({quote}|{backslash}|[\/bfnrt]|u[0-9a-fA-F]{{4}}))*{quote}/
COLON#: SPACE#? ":" SPACE#?
COMMA#: SPACE#? "," SPACE#?
OPEN#: "{{" SPACE#?
CLOSE#: SPACE#? "}}"
OPEN_LIST#: "[" SPACE#?
CLOSE_LIST#: SPACE#? "]"
SCALAR#: /-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?|true|false|null/
member#: STRING# COLON# value#
object#: OPEN# (member# (COMMA# member#)*)? CLOSE#
value#: object# | OPEN_LIST# (value# (COMMA# value#)*)? CLOSE_LIST# | STRING# | SCALAR#
"""  # noqa: E501
_PLAIN_JSON = _JSON.format(space=r"[ \t\r\n]", quote='"', backslash=r"\\").replace("#", "")
_JSON_IN_A_STRING = _JSON.format(space="[ ]", quote=r'\\"', backslash=r"\\\\").replace("#", "_2")


def open_call_grammar(writer: GrammarWriter, tools: ToolUse, *, name_first: bool) -> str:
    """Returns an llguidance grammar that ends with the token that holds the call's last brace."""
    objects, bare = [], []
    tag = f"({json.dumps(MISTRAL_TAG)} | {writer.marker(MISTRAL_TAG)})?"
    names = [function.name for function in tools.functions if not function.strict]
    rules = [f"TOOL: {_quoted(names)}", f"BARE_TOOL: {_either(names)}"] if names else []
    if names:
        objects += [
            "NAME TOOL (COMMA label)* (COMMA ARGUMENTS loose (COMMA member)*)?",
            "ARGUMENTS loose (COMMA label)* COMMA NAME TOOL (COMMA label)*",
        ]
        bare.append(f"BARE_TOOL {tag} object")
    for function in (function for function in tools.functions if function.strict):
        arguments = writer.arguments(function.schema)
        objects.append(f"NAME ({_quoted([function.name])}) COMMA ARGUMENTS {arguments}")
        bare.append(f"{_either([function.name])} {tag} {arguments}")
    calls = [f"OPEN_LIST? OPEN (label COMMA)* ({' | '.join(objects)}) CLOSE"]
    calls += bare if name_first else []
    start = f"SPACE? ({' | '.join(calls)}) REST?"
    return writer.finish(start, *rules, _CALL, _PLAIN_JSON, _JSON_IN_A_STRING)


def _quoted(names: list[str]) -> str:
    spellings = (json.dumps(name, ensure_ascii=plain) for name in names for plain in (False, True))
    return _either(dict.fromkeys(spellings))


def _either(texts: Iterable[str]) -> str:
    return " | ".join(map(json.dumps, texts))
