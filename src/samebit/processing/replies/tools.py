"""Validates a request's tools, and describes the calls that its reply may make."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from samebit.errors import InvalidRequestError, brief
from samebit.processing.chat.messages import only_fields, refusal
from samebit.processing.replies.tool_format import ToolFormat
from samebit.structured_outputs import schema_text

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}

ARGUMENT_KEYS = ("arguments", "parameters")
LLAMA_TAG, MISTRAL_TAG = "<|python_tag|>", "[ARGS]"  # special tokens, so usually not in the text
# The start of a call. In a format without a marker, only this tells a call from other JSON.
CALL_HEAD = re.compile(
    (
        rb'\{ (?:"type" : "function" , )?"name" : ("(?:[^"\\]|\\.){0,256}") , '
        rb'"(?:arguments|parameters)'
    ).replace(b" ", rb"[ \t\r\n]{0,32}")
)
LONGEST_HEAD_BYTES = 1024
BARE_NAME = re.compile(r"[^\s<>{}]*")  # a tool's name, in a format that does not quote it


def name_in(head: re.Match[bytes]) -> str | None:
    """Returns the function name in a match of `CALL_HEAD`, or None if it is not a JSON string."""
    try:
        return str(json.loads(head[1]))
    except ValueError:
        return None


class Function(NamedTuple):
    """A tool's name, the JSON schema of its arguments, and whether it is `strict`."""

    name: str
    schema: str  # of its arguments
    strict: bool


class ToolUse(NamedTuple):
    """A request's resolved `tools` and `tool_choice`: which calls its reply may or must make."""

    format: ToolFormat
    functions: Sequence[Function]
    forced: bool
    parallel: bool

    @property
    def has_schemas(self) -> bool:
        """Whether the arguments of some call are constrained by their schema."""
        return self.forced or any(function.strict for function in self.functions)

    def holds(self, function: Function) -> bool:
        """Whether the arguments of this function's calls are constrained by their schema."""
        return self.forced or function.strict


def clean_tools(tools: object) -> list[dict[str, Any]]:
    """Returns validated tools as templates read them: in the caller's key order, without nulls."""
    if not isinstance(tools, list | tuple):
        raise refusal("tools", "a list", tools)
    cleaned = [_clean(tool, f"tools[{index}]") for index, tool in enumerate(tools)]
    seen = set()
    for name in (tool["function"]["name"] for tool in cleaned):
        if name in seen:
            raise InvalidRequestError(f"tools has two functions named {brief(name)}.", "tools")
        seen.add(name)
    return cleaned


def functions_of(tools: Sequence[Mapping[str, Any]]) -> list[Function]:
    """Returns the functions of tools that `clean_tools` has validated."""
    return [
        Function(function["name"], _schema_of(function), function.get("strict", False))
        for function in (tool["function"] for tool in tools)
    ]


def _schema_of(function: Mapping[str, Any]) -> str:
    """Returns the schema of a function's arguments, which are always an object."""
    schema = {"type": "object", **function.get("parameters", _NO_PARAMETERS)}
    schema.pop("nullable", None)
    return schema_text("tools", schema)


def _clean(tool: object, where: str) -> dict[str, Any]:
    if isinstance(tool, Mapping) and tool.get("type") not in (None, "function"):
        raise refusal(f"{where}.type", "function", tool["type"])
    given = only_fields(tool, where, {"type": str, "function": Mapping})
    where += ".function"
    kinds = {"name": str, "description": str, "parameters": dict, "strict": bool}
    function = only_fields(given.get("function"), where, kinds)
    if not (name := function.get("name")) or not name.isprintable():
        raise refusal(f"{where}.name", "a name", name)
    if (kind := function.get("parameters", {}).get("type", "object")) != "object":
        raise refusal(f"{where}.parameters.type", "object", kind)
    return {"type": "function", "function": function}
