"""Translates the tools of a Responses request to a chat's functions, and calls back again."""

import json
from contextlib import suppress
from typing import NamedTuple

from samebit.entrypoints.server.limits import MAX_TOOLS
from samebit.entrypoints.server.translation.conversation import function_tool
from samebit.entrypoints.server.translation.fields import (
    Json,
    each,
    one_of,
    pass_over_hosted,
    read,
    type_of,
    unsupported,
)
from samebit.errors import InvalidRequestError
from samebit.processing.chat.messages import refusal

MAX_NAMESPACE_CHARACTERS = 256  # each of its tools repeats the name
# The client runs these, but only OpenAI's models know their schemas.
_BUILT_IN = ("local_shell", "shell", "apply_patch", "computer", "computer_use_preview")
_AS_FUNCTION = "Give it as a function tool, with its parameters."
_INERT = "type defer_loading allowed_callers output_schema async"


class Callee(NamedTuple):
    """The tool that one of the chat's functions stands for."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def flat_name(name: str, namespace: str | None) -> str:
    """Returns the name by which the model knows a tool."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """Returns a custom tool's free text as the arguments of its function."""
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """Reverses `custom_arguments`. Arguments that were cut off are left as they are."""
    with suppress(ValueError, TypeError, KeyError):
        return str(json.loads(arguments)["input"])
    return arguments


class Tools:
    """A request's function, custom and namespace tools, as a flat list of functions."""

    def __init__(self, given: list[Json]) -> None:
        self.functions: list[Json] = []
        self.callees: dict[str, Callee] = {}  # by the function's name
        for tool, where in each(given, "tools"):
            kind = type_of(tool, where)
            if kind in ("function", "custom"):
                self._add(tool, where)
            elif kind == "namespace":
                self._add_namespace(tool, where)
            elif kind in _BUILT_IN or tool.get("execution") == "client":
                raise unsupported(where, kind, _AS_FUNCTION)
            else:
                pass_over_hosted(tool, where, _AS_FUNCTION)

    def _add_namespace(self, value: Json, where: str) -> None:
        group = read(value, where, {"name": str, "tools": list}, {"description": str}, "type")
        if len(name := group["name"]) > MAX_NAMESPACE_CHARACTERS:
            raise refusal(f"{where}.name", f"at most {MAX_NAMESPACE_CHARACTERS} characters", name)
        about = group.get("description")
        preface = f"{flat_name('*', name)}: {about}" if about else None
        for tool, place in each(group["tools"], f"{where}.tools"):
            self._add(tool, place, name, preface)
            preface = None  # once is enough

    def _add(
        self, value: Json, where: str, namespace: str | None = None, preface: str | None = None
    ) -> None:
        if len(self.functions) == MAX_TOOLS:
            raise InvalidRequestError(f"tools comes to more than {MAX_TOOLS} tools.", "tools")
        is_custom = one_of(type_of(value, where), f"{where}.type", "function", "custom") == "custom"
        own = {"format": dict} if is_custom else {"parameters": dict, "strict": bool}
        tool = read(value, where, {"name": str}, {"description": str, **own}, _INERT)
        if is_custom:
            tool |= {"parameters": _custom_parameters(tool.get("format"), where), "strict": True}
        about, name = tool.get("description"), flat_name(tool["name"], namespace)
        about = f"{preface}\n{about}" if preface and about else preface or about
        self.functions.append(
            function_tool(name, about, tool.get("parameters"), tool.get("strict"))
        )
        self.callees[name] = Callee(tool["name"], namespace, is_custom)


def _custom_parameters(given: Json | None, where: str) -> Json:
    text, where = {"type": "string"}, f"{where}.format"
    if given and one_of(type_of(given, where), f"{where}.type", "text", "grammar") == "grammar":
        grammar = read(given, where, {"type": str, "syntax": str, "definition": str})
        if grammar["syntax"] != "regex":
            message = (
                f"{where}.syntax must be regex, since no other grammar can be enforced inside a "
                "call. Leave format out, and put the grammar in the tool's description."
            )
            raise InvalidRequestError(message, where)
        text["pattern"] = f"^(?:{grammar['definition']})$"
    return {"type": "object", "properties": {"input": text}, "required": ["input"]}


def tool_choice(given: object) -> str | Json:
    """Returns a `tool_choice` as a chat spells it."""
    if isinstance(given, str):
        return one_of(given, "tool_choice", "auto", "none", "required")
    if type_of(given, "tool_choice") != "allowed_tools":
        return _named(given, "tool_choice")
    choice = read(given, "tool_choice", {"type": str, "mode": str, "tools": list})
    mode = one_of(choice["mode"], "tool_choice.mode", "auto", "required")
    if len(choice["tools"]) > MAX_TOOLS:
        raise InvalidRequestError(f"tool_choice has more than {MAX_TOOLS} tools.", "tool_choice")
    tools = [_named(tool, where) for tool, where in each(choice["tools"], "tool_choice.tools")]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


def _named(value: object, where: str) -> Json:
    one_of(type_of(value, where), f"{where}.type", "function", "custom")
    tool = read(value, where, {"type": str, "name": str}, {"namespace": str})
    return {
        "type": "function",
        "function": {"name": flat_name(tool["name"], tool.get("namespace"))},
    }
