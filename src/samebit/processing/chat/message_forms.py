"""Adapts messages to the form that a chat template reads, and detects what the template drops."""

import itertools
import json
import re
import secrets
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from itertools import groupby
from typing import Any, TypeAlias

from samebit.errors import InvalidRequestError
from samebit.processing.chat.messages import IMAGE, Message, clean_messages
from samebit.processing.replies.formats import TOOL_FORMATS
from samebit.processing.replies.tool_format import InlineFormat

# How a template departs from the usual form, which has text content and arguments as an object.
# A role's name means that its content is a list of parts. A tool-call parser's name means that the
# template ignores `tool_calls`, so past calls are written into the content in that format.
Quirks: TypeAlias = Set[str]
_ROLES = frozenset(("system", "user", "assistant", "tool"))
_NULL_CONTENT = "content is null beside calls"
_TEXT_ARGUMENTS = "arguments are JSON text"
_CONTENT_APART = "content and calls are separate messages"
_CALLS_APART = "each call is a message"
_SYSTEM_IN_USER = "the system message shows only in a final user message"  # as in Mistral's
_ONE_SYSTEM = "the system messages at the start are one"
_TOOLS_IN_SYSTEM = "the tools are JSON text in the system message"  # as in Phi-4-mini's
_DESCRIBED_TOOLS = "every tool has a description"
_TEXT_DEFAULTS = "the default of a parameter that is a choice is text"  # as in gpt-oss's
_PRINTED_PART = "{'type': 'text'"  # by a template that took a list of parts for a string

Render: TypeAlias = Callable[[list[Message]], str]
RenderWithTools: TypeAlias = Callable[[Sequence[Message], list[Message]], str]  # tools first

SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "",
        "parameters": {"type": "object", "properties": {}},
    },
}
_TOOL_INSTRUCTION = "You are a helpful assistant with some tools."  # as Phi-4-mini was shown

_USER, _SYSTEM, _ASSISTANT = ({"role": r, "content": "a"} for r in ("user", "system", "assistant"))
_CALL = {"id": "a" * 9, "function": {"name": "f"}}
_CALLING = {"role": "assistant", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "tool_call_id": _CALL["id"], "name": "f", "content": "a"}
# Sample chats, each with the quirks that could make a template show all of it.
_SAMPLES: list[tuple[list[Any], list[str]]] = [
    ([_USER], ["user"]),
    ([_SYSTEM, _USER], ["system"]),
    ([_SYSTEM, _SYSTEM, _USER], [_ONE_SYSTEM]),
    ([_USER, _ASSISTANT, _USER], ["assistant"]),
    ([_SYSTEM, _USER, _ASSISTANT], [_SYSTEM_IN_USER]),
    ([_USER, _CALLING, _RESULT], ["tool", _NULL_CONTENT, _TEXT_ARGUMENTS]),
    ([_USER, _CALLING | _ASSISTANT, _RESULT], [_CONTENT_APART]),
    ([_USER, _CALLING | {"tool_calls": [_CALL, _CALL]}, _RESULT, _RESULT], [_CALLS_APART]),
]


def in_form(
    messages: Sequence[Message], quirks: Quirks, tools: Sequence[Message] = ()
) -> list[Message]:
    """Returns validated messages in the form that a template with these quirks reads."""
    leading = [*itertools.takewhile(lambda message: message["role"] == "system", messages)]
    if _ONE_SYSTEM in quirks and len(leading) > 1:
        texts = filter(None, ("\n".join(message["content"]) for message in leading))
        messages = [leading[0] | {"content": ["\n\n".join(texts)]}, *messages[len(leading) :]]
    if tools and _TOOLS_IN_SYSTEM in quirks:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": [_TOOL_INSTRUCTION]}, *messages]
        functions = json.dumps([tool["function"] for tool in tools], ensure_ascii=False)
        messages = [messages[0] | {"tools": functions}, *messages[1:]]
    roles = [message["role"] for message in messages]
    if (
        _SYSTEM_IN_USER in quirks
        and roles[0] == "system"
        and "user" in roles
        and roles[-1] != "user"
    ):
        system, *messages = messages
        user = messages[last := len(messages) - 1 - roles[::-1].index("user")]
        text = "\n\n".join("\n".join(message["content"]) for message in (system, user))
        messages[last] = user | {"content": [text]}
    return [_shaped(piece, quirks) for message in messages for piece in _split(message, quirks)]


def keeps_later_system(render: Render, quirks: Quirks) -> bool:
    """Whether `render` shows a system message in its place, after the start of a chat."""
    turns = [("system", "0"), ("user", "1"), ("system", "2"), ("assistant", "3"), ("user", "4")]
    mark = f"9{secrets.randbits(64):020}"
    sample = clean_messages([{"role": role, "content": mark + text} for role, text in turns])
    with suppress(InvalidRequestError):
        return re.findall(rf"{mark}([1-4])", render(in_form(sample, quirks))) == [*"1234"]
    return False


def without_later_system(messages: Sequence[Message]) -> list[Message]:
    """Turns each system message after the start into user text, in the same place.

    It joins a user's message or a tool's result next to it. A turn of its own would break templates
    whose roles alternate, and make others drop the reasoning of the turn under way.
    """
    kept = [*itertools.takewhile(lambda message: message["role"] == "system", messages)]
    follows_reply = False  # the last message is only system text, which a user's message may join
    for message in messages[len(kept) :]:
        role = message["role"]
        is_joined = role == "system" and kept[-1]["role"] in ("user", "tool")
        if is_joined or (role == "user" and follows_reply):
            kept[-1]["content"] += message["content"]
            follows_reply &= is_joined
        else:
            follows_reply = role == "system"
            role = "user" if follows_reply else role
            kept.append(message | {"role": role, "content": [*message["content"]]})
    return kept


def tools_in_form(tools: Sequence[Message], quirks: Quirks) -> Sequence[Message]:
    if _DESCRIBED_TOOLS in quirks:
        tools = [_with_function(x, description=x["function"].get("description", "")) for x in tools]
    return [*map(_with_text_defaults, tools)] if _TEXT_DEFAULTS in quirks else tools


def _with_text_defaults(tool: Message) -> Message:
    def spelt(schema: Any) -> Any:
        is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
        if not is_choice or isinstance(schema.get("default", ""), str):
            return schema
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}

    parameters = tool["function"].get("parameters", {})
    if not isinstance(properties := parameters.get("properties"), dict):
        return tool
    properties = {name: spelt(schema) for name, schema in properties.items()}
    return _with_function(tool, parameters=parameters | {"properties": properties})


def _split(message: Message, quirks: Quirks) -> Iterator[Message]:
    rest: Message = {"role": "assistant", "content": [""]}
    if not (calls := message.get("tool_calls")):
        yield message
        return
    if _CONTENT_APART in quirks and "".join(message["content"]).strip():
        yield {key: value for key, value in message.items() if key != "tool_calls"}
        message = rest
    for group in ([call] for call in calls) if _CALLS_APART in quirks else [calls]:
        yield message | {"tool_calls": group}
        message = rest


def _joined_between_images(texts: list[str]) -> list[str]:
    """Joins neighbouring texts as a message without images would."""
    runs = groupby(texts, lambda text: text == IMAGE)
    return [own for is_image, run in runs for own in (run if is_image else ["\n".join(run)])]


def _shaped(message: Message, quirks: Quirks) -> Message:
    texts, calls = message["content"], message.get("tool_calls")
    if calls and (parser := next(iter(TOOL_FORMATS.keys() & quirks), None)):
        form = TOOL_FORMATS[parser]
        assert isinstance(form, InlineFormat)
        written = form.write([call["function"] for call in calls])
        texts, calls = [*filter(None, texts), written], None
        message = {key: value for key, value in message.items() if key != "tool_calls"}
    content: object = "\n".join(texts)
    if calls and _NULL_CONTENT in quirks and not "".join(texts).strip():
        content = None
    elif message["role"] in quirks or IMAGE in texts:
        texts = texts if message["role"] in quirks else _joined_between_images(texts)
        content = [
            {"type": "image"} if text == IMAGE else {"type": "text", "text": text} for text in texts
        ]
    if calls and _TEXT_ARGUMENTS in quirks:
        message = message | {"tool_calls": [*map(_with_text_arguments, calls)]}
    return message | {"content": content}


def _with_text_arguments(call: Message) -> Message:
    if isinstance(arguments := call["function"]["arguments"], str):
        return call
    return _with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))


def _with_function(owner: Message, **changes: object) -> Message:
    """Returns a call or a tool with some fields of its function changed."""
    return owner | {"function": owner["function"] | changes}


class Tracer:
    """Finds the messages, tool calls and tools that a chat template leaves out of the prompt.

    It makes a copy of the chat with each part numbered, to be rendered and searched.
    """

    def __init__(self, messages: Sequence[Message], tools: Sequence[Message] = ()) -> None:
        # Digits pass through a template's filters, such as `upper` and `tojson`, unchanged.
        self._prefix, self._places = f"9{secrets.randbits(64):020}", list[str]()
        self.messages = [self._traced(x, f"messages[{i}]") for i, x in enumerate(messages)]
        self.tools = [
            _with_function(tool, name=self._after(tool["function"]["name"], f"tools[{i}]"))
            for i, tool in enumerate(tools)
        ]

    def first_missing(self, rendered: str) -> str | None:
        """Returns the first place missing from `rendered`, such as `messages[2].tool_calls[0]`."""
        shown = {int(number) for number in re.findall(rf"{self._prefix}(\d{{9}})", rendered)}
        return next((place for i, place in enumerate(self._places) if i not in shown), None)

    def _traced(self, message: Message, where: str) -> Message:
        texts, calls = message["content"], message.get("tool_calls", ())
        # An empty message is still a turn, unless it only carries calls or is a system message.
        is_optional = calls or message["role"] == "system"
        # A template may drop the start of a reply, which is its reasoning.
        mark = self._after if message["role"] == "assistant" else self._around
        message = message | {
            "content": [
                text
                if (is_optional and not text.strip()) or text == IMAGE  # images are counted later
                else mark(text, f"{where}.content" + f"[{i}]" * (len(texts) > 1))
                for i, text in enumerate(texts)
            ]
        }
        if calls:
            message["tool_calls"] = [
                _with_function(
                    call, arguments={"number": self._after("", f"{where}.tool_calls[{i}]")}
                )
                for i, call in enumerate(calls)
            ]
        return message

    def _around(self, text: str, place: str) -> str:
        return self._after("", place) + self._after(text, place)

    def _after(self, text: str, place: str) -> str:
        self._places.append(place)
        return f"{text}{self._prefix}{len(self._places) - 1:09}"


def find_quirks(render: Render) -> Quirks:
    """Returns the fewest quirks with which `render` shows all that it can of some sample chats."""
    quirks: set[str] = set()
    for sample, candidates in _SAMPLES:
        tracer, sizes = Tracer(clean_messages(sample)), range(len(candidates) + 1)
        for more in (x for size in sizes for x in itertools.combinations(candidates, size)):
            with suppress(InvalidRequestError):
                text = render(in_form(tracer.messages, quirks | {*more}))
                if not tracer.first_missing(text) and _PRINTED_PART not in text:
                    quirks |= {*more}
                    break
    return quirks


def find_tool_quirks(render: RenderWithTools, quirks: Quirks) -> Quirks:
    """Returns `quirks`, with those that `render` needs in order to show a tool."""

    def shows(tool: Message, *more: str) -> bool:
        tracer, tried = Tracer(clean_messages([_SYSTEM, _USER]), [tool]), quirks | {*more}
        with suppress(InvalidRequestError):
            messages = in_form(tracer.messages, tried, tracer.tools)
            return tracer.tools[0]["function"]["name"] in render(
                tools_in_form(tracer.tools, tried), messages
            )
        return False

    if not shows(SAMPLE_TOOL):
        return quirks | {_TOOLS_IN_SYSTEM} if shows(SAMPLE_TOOL, _TOOLS_IN_SYSTEM) else quirks
    function = {"name": "f", "parameters": {"type": "object", "properties": {}}}
    more = set() if shows(SAMPLE_TOOL | {"function": function}) else {_DESCRIBED_TOOLS}
    choice = {"type": "integer", "description": "a", "enum": [1], "default": 1}
    choosing = _with_function(
        SAMPLE_TOOL, parameters={"type": "object", "properties": {"a": choice}}
    )
    if not shows(choosing) and shows(choosing, _TEXT_DEFAULTS):
        more.add(_TEXT_DEFAULTS)
    return quirks | more


def with_content_as(render: Render, quirks: Quirks, parts: bool) -> Quirks | None:
    """Returns the quirks with all content as `parts` or as text, or None if that garbles a chat."""
    forced = quirks | _ROLES if parts else quirks - _ROLES
    tracer = Tracer(clean_messages([_USER, _ASSISTANT, _USER]))
    with suppress(InvalidRequestError):
        text = render(in_form(tracer.messages, forced))
        if not tracer.first_missing(text) and _PRINTED_PART not in text:
            return forced
    return None


def render_sample_call(render: Render, quirks: Quirks) -> tuple[str, bool]:
    """Returns the prompt of a chat with a past call, and whether the call is in it.

    If the template refuses that chat, it is the prompt of the chat's first message, or else empty.
    """
    tracer = Tracer(clean_messages([_USER, _CALLING, _RESULT]))
    for messages in (tracer.messages, tracer.messages[:1]):
        with suppress(InvalidRequestError):
            text = render(in_form(messages, quirks, [SAMPLE_TOOL]))
            return text, "tool_calls" not in (tracer.first_missing(text) or "")
    return "", False
