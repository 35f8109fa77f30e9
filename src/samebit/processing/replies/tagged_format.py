"""What the formats share whose calls are not JSON, and stand each between a marker and a closer."""

import json
import re
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from samebit.processing.replies.call_reader import Call, CallReader
from samebit.processing.replies.closed_schemas import closed
from samebit.processing.replies.grammar_writer import GrammarWriter, either
from samebit.processing.replies.scanner import Emit, Scanner, Waiting
from samebit.processing.replies.shapes import Shapes
from samebit.processing.replies.tool_format import InlineFormat
from samebit.processing.replies.tools import BARE_NAME, Function, ToolUse

# Without a bound on white space, a small model can fill its answer with it.
SPACE = r"/[ \t\r\n]{1,16}/?"
_LONGEST_TAG_BYTES = 32

# For each state, a pattern whose named groups are the states that follow it.
States: TypeAlias = Mapping[str, re.Pattern[bytes]]


class Tags(NamedTuple):
    """A position in a call, which goes from the state `start` to the state `end`."""

    states: States
    state: str = "start"
    tail: bytes = b""  # the text in which a tag may have begun

    def after(self, text: bytes) -> tuple["Tags | None", bytes]:
        state, text, at = self.state, self.tail + text, 0
        while found := self.states[state].search(text, at):
            state, at = str(found.lastgroup), found.end()
            if state == "end":
                return None, text[at:]
        return Tags(self.states, state, text[at:][-_LONGEST_TAG_BYTES:]), b""


@dataclass(frozen=True, kw_only=True)
class TaggedFormat(InlineFormat):
    """A call is the marker, the tool's name inside `name_tags`, its arguments and the closer."""

    name_tags: tuple[str, str]
    name_syntax: re.Pattern[str] = BARE_NAME

    def reader(self, scanner: Scanner, tools: ToolUse) -> CallReader:
        return _Reader(scanner, tools, self)

    def calls(self, writer: GrammarWriter, tools: ToolUse, opening: str) -> str:
        call = writer.rule("call", self._call(writer, tools))
        again = f" ({SPACE} {writer.marker(self.marker)} {call})*" if tools.parallel else ""
        return f"{opening} {call}{again}"

    def open_call_grammar(self, writer: GrammarWriter, tools: ToolUse) -> str:
        """The token that ends a closer in plain text may bring more with it."""
        start = f"{self._call(writer, tools)} /(?s:.){{1,64}}/?"
        return writer.finish(start, '%llguidance {"no_forcing": true}')

    @abstractmethod
    def read_arguments(
        self, scanner: Scanner, schema: str, emit: Emit, *, is_held: bool
    ) -> Waiting[bool]:
        """Emits the arguments that follow the name, as JSON. Returns whether they are whole.

        If the call `is_held` to its schema, they match `arguments`.
        """

    @abstractmethod
    def any_arguments(self, writer: GrammarWriter) -> str:
        """Matches any arguments that `read_arguments` finds whole."""

    @abstractmethod
    def arguments(self, writer: GrammarWriter, shapes: Shapes) -> str:
        """Matches the arguments that a schema allows. Raises `ValueError`."""

    def _call(self, writer: GrammarWriter, tools: ToolUse) -> str:
        def head(function: Function) -> str:
            return json.dumps(function.name.join(self.name_tags))

        ways = []
        if free := [function for function in tools.functions if not tools.holds(function)]:
            heads = writer.terminal(either(map(head, free)))
            ways.append(f"{heads} {self.any_arguments(writer)}")
        for function in filter(tools.holds, tools.functions):
            try:
                shapes = Shapes(closed(function.schema), strict=function.strict)
                ways.append(f"{head(function)} {self.arguments(writer, shapes)}")
            except RecursionError:
                raise ValueError("its schema is nested too deeply") from None
        return f"{SPACE} {either(ways)} {SPACE} {writer.marker(self.closer)}"


class _Reader(CallReader):
    """Reads the calls of a `TaggedFormat`."""

    def __init__(self, scanner: Scanner, tools: ToolUse, form: TaggedFormat) -> None:
        super().__init__(scanner, tools)
        self._form = form

    def read(self, start: int) -> Waiting[int | None]:
        scanner, form = self._scanner, self._form
        if form.bare_opener and scanner.since(start).endswith(form.bare_opener):
            scanner.at -= len(form.bare_opener)
        function = yield from self._function()
        if not function or self._is_full:
            if function or (yield from scanner.peek()):
                return start
            if self._is_full:
                return None  # the masks end a reply where a call too many opens
            self.open_from, self.cut_off = start, True
            return start
        self.calls.append(call := Call(function.name))
        is_whole = yield from form.read_arguments(
            scanner, function.schema, call.arguments.append, is_held=self._tools.holds(function)
        )
        self.cut_off |= not is_whole
        is_closed = is_whole and (yield from scanner.expect(form.closer))
        if not is_closed and not (yield from scanner.peek()):
            self.open_from = start
        return None

    def _function(self) -> Waiting[Function | None]:
        scanner, (before, after) = self._scanner, self._form.name_tags
        if not (yield from scanner.expect(before)):
            return None
        function = self._functions.get((yield from scanner.run(BARE_NAME)))
        return function if function and (yield from scanner.expect(after)) else None


def string_to(emit: Emit) -> Emit:
    """Returns an `Emit` that passes text on as the inside of a JSON string."""
    return lambda text: emit(json.dumps(text, ensure_ascii=False)[1:-1])
