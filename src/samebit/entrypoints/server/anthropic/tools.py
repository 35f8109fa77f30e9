"""Translates the tools of a Messages request, which its messages may load, add and remove."""

import json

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
from samebit.errors import InvalidRequestError, brief

# The client runs these, but only Anthropic's models know their schemas.
_BUILT_IN = ("bash_", "text_editor_", "computer_", "browser_", "memory_")
_AS_CUSTOM = "Give it as a custom tool, with a name and an input_schema."
_FIELDS = {"description": str, "strict": bool, "defer_loading": bool, "input_examples": list}


class Tools:
    """The tools that the prompt lists at its start, and those that the reply may call.

    A tool that is loaded later is described at that place, so the cached prefix stays valid.
    """

    def __init__(self, given: list[Json]) -> None:
        tools = [tool for value, where in each(given, "tools") if (tool := _tool(value, where))]
        # Without the hosted search, nothing would ever load the deferred tools.
        loads_all = any(str(tool.get("type")).startswith("tool_search_") for tool in given)
        self.listed = [tool for tool, is_deferred in tools if loads_all or not is_deferred]
        self.offered = {_name(tool): tool for tool in self.listed}
        self._known = {_name(tool): tool for tool, _ in tools}
        self._descriptions: dict[str, str] = {}

    def load(self, name: str, where: str) -> str:
        """Makes a tool callable, and returns the text that tells the model so."""
        if name not in self._known:
            message = f"{where} names {brief(name)}, which is not among the tools."
            raise InvalidRequestError(message, where)
        self.offered[name] = tool = self._known[name]
        if len(self.offered) > MAX_TOOLS:
            raise InvalidRequestError(f"{where} makes more than {MAX_TOOLS} tools.", where)
        if name not in self._descriptions:
            text = json.dumps(tool["function"], ensure_ascii=False)
            self._descriptions[name] = f"<function>{text}</function>"
        return self._descriptions[name]

    def change(self, block: Json, where: str) -> str:
        """Applies a `tool_addition` or `tool_removal`, and returns the text that stands for it."""
        given = read(block, where, {"type": str, "tool": dict}, inert="cache_control")
        tool, where = given["tool"], f"{where}.tool"
        if type_of(tool, where) == "tool_definition":
            definition = read(tool, where, {"type": str, "definition": dict})["definition"]
            if not (defined := _tool(definition, f"{where}.definition")):
                return ""
            self._known[name := _name(defined[0])] = defined[0]
            self._descriptions.pop(name, None)
        else:
            one_of(tool["type"], f"{where}.type", "tool_reference", "tool_definition")
            name = read(tool, where, {"type": str, "name": str})["name"]
        if given["type"] == "tool_addition":
            return self.load(name, where)
        self.offered.pop(name, None)
        return f"The tool {name} can no longer be called."


def tool_choice(given: Json | None) -> Json:
    """Returns the fields of a chat that a `tool_choice` stands for."""
    if given is None:
        return {}
    kind = one_of(type_of(given, "tool_choice"), "tool_choice.type", "auto", "any", "tool", "none")
    required = {"type": str, "name": str} if kind == "tool" else {"type": str}
    choice = read(given, "tool_choice", required, {"disable_parallel_tool_use": bool})
    spelt = {"any": "required", "tool": {"function": {"name": choice.get("name")}}}.get(kind, kind)
    return {
        "tool_choice": spelt,
        "parallel_tool_calls": not choice.get("disable_parallel_tool_use"),
    }


def _tool(value: Json, where: str) -> tuple[Json, bool] | None:
    """Returns a chat's tool and whether it is deferred, or None for a hosted tool."""
    if (kind := type_of(value, where, "custom")).startswith(_BUILT_IN):
        raise unsupported(where, kind, _AS_CUSTOM)
    if kind != "custom":
        pass_over_hosted(value, where, _AS_CUSTOM)
        return None
    inert = "type cache_control eager_input_streaming allowed_callers"
    tool = read(value, where, {"name": str, "input_schema": dict}, _FIELDS, inert)
    description = tool.get("description")
    if examples := tool.get("input_examples"):
        shown = f"Example inputs: {json.dumps(examples, ensure_ascii=False)}"
        description = f"{description}\n{shown}" if description else shown
    function = function_tool(tool["name"], description, tool["input_schema"], tool.get("strict"))
    return function, tool.get("defer_loading", False)


def _name(tool: Json) -> str:
    return str(tool["function"]["name"])
