"""Parses the JSON calls at one position in a reply, in any of the spellings that models use."""

import json
import re
from collections.abc import Sequence

from samebit.processing.replies.call_reader import Call, CallReader, parsed
from samebit.processing.replies.scanner import Scanner, Waiting, discard
from samebit.processing.replies.tools import (
    ARGUMENT_KEYS,
    CALL_HEAD,
    LONGEST_HEAD_BYTES,
    MISTRAL_TAG,
    ToolUse,
    name_in,
)

_JSON_NAME = re.compile(r'[^"\\]*')
_BARE_NAME = re.compile(r"[\w.-]*")


class JsonReader(CallReader):
    """Reads the calls of a `JsonFormat`."""

    def __init__(
        self, scanner: Scanner, tools: ToolUse, trailers: Sequence[str], *, name_first: bool
    ) -> None:
        super().__init__(scanner, tools)
        self._trailers = trailers
        self._name_first = name_first

    def read(self, start: int) -> Waiting[int | None]:
        scanner, first = self._scanner, start
        listed = yield from scanner.take("[")
        while True:
            is_extra = self._is_full
            found, is_open = yield from (self._extra_call() if is_extra else self._call())
            if is_open and is_extra:
                return None  # the masks end a reply where a call too many opens
            if is_open:
                self.open_from = first
                self.cut_off |= not found
            if not found:
                return start
            start = scanner.at
            separated = (yield from scanner.take(",")) or (yield from scanner.take(";"))
            if not separated and not (yield from self.is_at_head()):
                if listed:
                    yield from scanner.take("]")
                for trailer in self._trailers:
                    yield from scanner.take(trailer)
                return None

    def is_at_head(self) -> Waiting[bool]:
        """Whether `CALL_HEAD` comes next, with a tool's name. Consumes nothing."""
        scanner, start = self._scanner, self._scanner.at
        found = None
        if (yield from scanner.take("{", '"name"')) or (yield from scanner.take("{", '"type"')):
            scanner.at = start
            yield from scanner.skip_space()
            found = yield from scanner.match(CALL_HEAD, LONGEST_HEAD_BYTES)
        scanner.at = start
        return found is not None and name_in(found) in self._functions

    def _call(self) -> Waiting[tuple[bool, bool]]:
        """Returns whether a call was found, and whether the text ended inside a possible one."""
        scanner, form = self._scanner, self._tools.format
        yield from scanner.skip_space()
        start = scanner.at
        if not (following := (yield from scanner.peek())):
            return False, bool(form.marker)
        if following != "{":
            return (yield from self._name_first_call()) if self._name_first else (False, False)
        was_masked = bool(form.marker) or (yield from self.is_at_head())
        if (name := (yield from self._header())) and self._may_be_called(name, was_masked):
            yield from self._json_arguments(name)
            if (yield from scanner.take("}")):
                return True, False
            if (yield from scanner.take(",")):
                return True, not (yield from scanner.brackets(discard, depth=1))
            return True, not (yield from scanner.peek())
        scanner.at = start
        if not (yield from scanner.brackets(discard)):
            return False, was_masked or bool(self.calls)
        if (call := _whole_call(scanner.since(start))) and self._may_be_called(
            call.name, was_masked
        ):
            self.calls.append(call)
            return True, False
        return False, False

    def _extra_call(self) -> Waiting[tuple[bool, bool]]:
        """Like `_call`, but under `parallel_tool_calls: false` a second one is text."""
        scanner = self._scanner
        is_call = bool(self._tools.format.marker) or (yield from self.is_at_head())
        yield from scanner.skip_space()
        if (following := (yield from scanner.peek())) != "{":
            return False, is_call and not following
        return False, not (yield from scanner.brackets(discard)) and is_call

    def _may_be_called(self, name: str, was_masked: bool) -> bool:
        """A strict tool's call counts only if the masks constrained it from its start."""
        return name in self._functions and (was_masked or not self._functions[name].strict)

    def _header(self) -> Waiting[str | None]:
        """Returns the name in `{"name": "f", "arguments": `, if an object follows."""
        scanner = self._scanner
        if (yield from scanner.take("{", '"name"', ":", '"')):
            name = yield from scanner.run(_JSON_NAME)
            for key in ARGUMENT_KEYS:
                if (yield from scanner.take('"', ",", f'"{key}"', ":")):
                    yield from scanner.skip_space()
                    return name if (yield from scanner.peek()) == "{" else None
        return None

    def _name_first_call(self) -> Waiting[tuple[bool, bool]]:
        """Newer Mistral models write `f[ARGS]{...}`."""
        name = yield from self._scanner.run(_BARE_NAME)
        yield from self._scanner.take(MISTRAL_TAG)
        following = yield from self._scanner.peek()
        if name not in self._functions or following != "{":
            return False, not following
        return True, not (yield from self._json_arguments(name))


def _whole_call(text: str) -> Call | None:
    """Parses a complete call whose keys come in another order or spelling."""
    if not isinstance(call := parsed(text), dict) or not isinstance(call.get("name"), str):
        return None
    keys = [key for key in ARGUMENT_KEYS if key in call]
    if not keys and call.keys() - {"name", "type", "id"}:
        return None  # it would lose whatever the model meant as arguments
    arguments = call[keys[0]] or {} if keys else {}
    arguments = parsed(arguments) if isinstance(arguments, str) else arguments
    try:
        spelt = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None
    spelt = spelt.encode(errors="backslashreplace").decode()  # a lone surrogate stays an escape
    return Call(call["name"], [spelt]) if isinstance(arguments, dict) else None
