"""Splits a chat reply into its reasoning, its content and its tool calls, as it is written."""

import json
import re
from dataclasses import dataclass, field

from samebit.text.reasoning import THINK, THINK_END, Thinking
from samebit.text.scanner import Scanner, Waiting
from samebit.text.tools import ToolUse

_JSON_NAME = re.compile(r'[^"\\]*')
_LINE_BREAKS = re.compile(r"[\r\n]*")
_BARE_NAME = re.compile(r"[\w.-]*")
_ARGUMENT_KEYS = ("arguments", "parameters")
_LLAMA_TAG, _MISTRAL_TAG = "<|python_tag|>", "[ARGS]"  # special tokens, so usually not in the text


@dataclass
class CallPiece:
    name: str | None = None  # only in a call's first piece
    arguments: str = ""


@dataclass
class MessagePiece:
    reasoning: str = ""
    content: str = ""
    calls: dict[int, CallPiece] = field(default_factory=dict)  # by their place in the reply


class ReplyParser:
    """A call begins once its name is known, and its arguments are then passed on as they come.

    What only looked like a call is given back as content.
    """

    def __init__(self, thinking: Thinking, tools: ToolUse | None) -> None:
        self.calls = 0
        self.cut_off: int | None = None  # the place of the call inside which the text ended
        self._has_content = False
        self._tools = tools
        self._scanner = Scanner()
        self._piece = MessagePiece()
        self._steps = self._parse(thinking)

    def push(self, text: str, *, last: bool) -> MessagePiece:
        """What has become certain with this text."""
        self._scanner.text += text
        self._scanner.ended = last
        next(self._steps, None)
        piece, self._piece = self._piece, MessagePiece()
        return piece

    def _parse(self, thinking: Thinking) -> Waiting[None]:
        scanner = self._scanner
        if thinking is not Thinking.OVER and (
            (yield from scanner.take(THINK)) or thinking is Thinking.UNDER_WAY
        ):
            yield from scanner.skip_space()
            yield from scanner.through(THINK_END, self._reasoning)
            yield from scanner.run(_LINE_BREAKS)
        if self._tools and (marker := self._tools.format.marker):
            while (start := (yield from scanner.through(marker, self._content))) is not None:
                yield from self._calls(self._tools, start)
        elif self._tools:
            start = scanner.at
            yield from scanner.take(_LLAMA_TAG)
            yield from self._calls(self._tools, start)
        yield from scanner.rest(self._content)

    def _calls(self, tools: ToolUse, start: int) -> Waiting[None]:
        """If they turn out to be none, the text from `start` on is content."""
        scanner = self._scanner
        listed = yield from scanner.take("[")
        while (yield from self._call(tools)):
            start = scanner.at
            if not ((yield from scanner.take(",")) or (yield from scanner.take(";"))):
                if listed:
                    yield from scanner.take("]")
                yield from scanner.take(tools.format.closer)
                end = scanner.at
                yield from scanner.skip_space()
                if self._has_content and (yield from scanner.peek()):
                    scanner.at = end  # it keeps the text before and after the calls apart
                return
        self._content(scanner.since(start))

    def _call(self, tools: ToolUse) -> Waiting[bool]:
        scanner = self._scanner
        yield from scanner.skip_space()
        start = scanner.at
        if not (yield from scanner.peek()) and tools.format.marker:
            self.cut_off = self.calls
        if (yield from scanner.peek()) != "{":
            return tools.format.listed and (yield from self._name_first_call())
        if (name := (yield from self._header())) and _may_be_called(tools, name):
            yield from self._arguments(name)
            if not (yield from scanner.take("}")) and (yield from scanner.take(",")):
                yield from scanner.brackets(lambda _: None, depth=1)
            return True
        scanner.at = start
        if not (yield from scanner.brackets(lambda _: None)) and (
            tools.format.marker or self.calls
        ):
            self.cut_off = self.calls
        if not (call := _whole_call(scanner.since(start), tools)):
            return False
        self._begin(call[0])
        self._argument_text(call[1])
        return True

    def _header(self) -> Waiting[str | None]:
        """The name in `{"name": "f", "arguments": `, if an object follows."""
        scanner = self._scanner
        if (yield from scanner.take("{", '"name"', ":", '"')):
            name = yield from scanner.run(_JSON_NAME)
            for key in _ARGUMENT_KEYS:
                if (yield from scanner.take('"', ",", f'"{key}"', ":")):
                    yield from scanner.skip_space()
                    return name if (yield from scanner.peek()) == "{" else None
        return None

    def _name_first_call(self) -> Waiting[bool]:
        """Newer Mistral models write `f[ARGS]{...}`."""
        name = yield from self._scanner.run(_BARE_NAME)
        yield from self._scanner.take(_MISTRAL_TAG)
        if not (following := (yield from self._scanner.peek())):
            self.cut_off = self.calls
        if not name or following != "{":
            return False
        yield from self._arguments(name)
        return True

    def _arguments(self, name: str) -> Waiting[None]:
        self._begin(name)
        if not (yield from self._scanner.brackets(self._argument_text)):
            self.cut_off = self.calls - 1

    def _begin(self, name: str) -> None:
        self._piece.calls[self.calls] = CallPiece(name)
        self.calls += 1

    def _argument_text(self, text: str) -> None:
        self._piece.calls.setdefault(self.calls - 1, CallPiece()).arguments += text

    def _reasoning(self, text: str) -> None:
        self._piece.reasoning += text

    def _content(self, text: str) -> None:
        self._has_content |= bool(text)
        self._piece.content += text


def _may_be_called(tools: ToolUse, name: str) -> bool:
    """Without a marker, only its name tells a call from an answer in JSON."""
    return bool(tools.format.marker) or any(name == known.name for known in tools.functions)


def _whole_call(text: str, tools: ToolUse) -> tuple[str, str] | None:
    """The name and arguments of a call whose keys come in another order or form."""
    try:
        call = json.loads(text)
        name = call["name"]
        keys = [key for key in _ARGUMENT_KEYS if key in call]
        if not keys and call.keys() - {"name", "type", "id"}:
            return None  # it would lose whatever the model meant as arguments
        arguments = call[keys[0]] or {} if keys else {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if name and isinstance(name, str) and isinstance(arguments, dict):
            spelt = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
            return (name, spelt) if _may_be_called(tools, name) else None
    except (KeyError, ValueError, RecursionError):
        pass
    return None
