"""The formats in which each tool call is a JSON object with a name and arguments."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebit.processing.replies.grammar_writer import GrammarWriter, either
from samebit.processing.replies.json_grammar import open_call_grammar
from samebit.processing.replies.json_reader import JsonReader
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.scanner import Scanner
from samebit.processing.replies.tool_format import InlineFormat, either_bytes
from samebit.processing.replies.tools import CALL_HEAD, LLAMA_TAG, Function, ToolUse

_SPACE = r"/[ \n]{1,2}/?"


class _Braces(NamedTuple):
    """A position in a JSON call, which ends at its last brace."""

    depth: int = 0
    in_string: bool = False
    escaped: bool = False

    def after(self, text: bytes) -> tuple["_Braces | None", bytes]:
        depth, in_string, escaped = self
        for index, char in enumerate(text.decode("latin-1")):
            if in_string:
                in_string, escaped = escaped or char != '"', not escaped and char == "\\"
                continue
            in_string = char == '"'
            depth += (char == "{") - (char == "}")
            if char == "}" and depth == 0:
                return None, text[index + 1 :]
        return _Braces(depth, in_string, escaped), b""


@dataclass(frozen=True, kw_only=True)
class JsonFormat(InlineFormat):
    """JSON calls. Without a marker, a call is known by `CALL_HEAD`."""

    separator: str = ""
    listed: bool = False  # in square brackets
    name_first: bool = False  # a call may also be a bare name and then its arguments
    trailers: tuple[str, ...] = ()  # each may follow the calls, and is dropped
    arguments_key: str = "arguments"
    starts: tuple[str, ...] = ("{", "[")
    after_marker: re.Pattern[bytes] = re.compile(
        rb'[ \t\r\n]{0,32}\[?[ \t\r\n]{0,16}(\{[ \t\r\n]{0,16}("(name"?)?)?)?'
    )

    @property
    def tokens(self) -> tuple[str, ...]:
        return (*super().tokens, *self.trailers)

    def needs_whole_grammar(
        self, tools: ToolUse, thinking: Thinking, special_id: Callable[[str], int | None]
    ) -> bool:
        """That takes strict tools, and one marker that the grammar can exclude from free text."""
        return (tools.has_schemas and len(self.markers) == 1) and (
            thinking is Thinking.OVER or special_id(self.marker) is not None
        )

    def reader(self, scanner: Scanner, tools: ToolUse) -> JsonReader:
        trailers = [*filter(None, (self.closer, *self.trailers))]
        return JsonReader(scanner, tools, trailers, name_first=self.name_first)

    def calls(self, writer: GrammarWriter, tools: ToolUse, opening: str) -> str:
        opening = either([opening, *map(writer.marker, self.markers[1:])])
        calls = self._series(writer, tools)
        return f'{opening} " "? "[" {calls} "]"' if self.listed else f"{opening} {calls}"

    def openings(self, *, is_reasoning: bool, follows_call: bool) -> list[bytes]:
        head = b"(?=%b)(?P<head>)" % CALL_HEAD.pattern
        if not self.markers:
            return [] if is_reasoning else [either_bytes([LLAMA_TAG]) + rb"\s*(?=\{)", head]
        ways = super().openings(is_reasoning=is_reasoning, follows_call=follows_call)
        return [*ways, rb"\A\s*[,;]\s*(?=\{)", rb"\A\s*" + head] if follows_call else ways

    def progress(self) -> _Braces:
        return _Braces()

    def open_call_grammar(self, writer: GrammarWriter, tools: ToolUse) -> str:
        return open_call_grammar(writer, tools, name_first=self.name_first)

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        calls = [
            json.dumps({"name": f["name"], self.arguments_key: f["arguments"]}, ensure_ascii=False)
            for f in functions
        ]
        if self.closer:
            return "\n".join(f"{self.marker}\n{call}\n{self.closer}" for call in calls)
        text = self.separator.join(calls)
        return self.marker + (f"[{text}]" if self.listed else text)

    def _series(self, writer: GrammarWriter, tools: ToolUse) -> str:
        """Matches the calls that follow the first marker, without any brackets around them."""
        call = writer.rule(
            "call", " | ".join(self._call(writer, tools, f) for f in tools.functions)
        )
        if self.closer:
            call = f"{_SPACE} {call} {_SPACE} {writer.marker(self.closer)}"
        again = f"{_SPACE} {writer.marker(self.marker)}" if self.closer else f'"{self.separator}"'
        return f"{call} ({again} {call})*" if tools.parallel else call

    def _call(self, writer: GrammarWriter, tools: ToolUse, function: Function) -> str:
        arguments = writer.arguments(function.schema if tools.holds(function) else None)
        name = json.dumps(function.name, ensure_ascii=False)
        header = f'{{"name": {name}, "{self.arguments_key}": '
        return f'{json.dumps(header)} {arguments} "}}"'
