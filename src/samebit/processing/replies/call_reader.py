"""What the readers of all tool-call formats share."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NoReturn

from samebit.processing.replies.numerals import WithoutLeadingZeros, without_leading_zeros
from samebit.processing.replies.scanner import Scanner, Waiting
from samebit.processing.replies.tools import ToolUse


@dataclass
class Call:
    """A parsed tool call: its function's name and its arguments so far, as JSON."""

    name: str
    arguments: list[str] = field(default_factory=list)  # in pieces, as they were read


class CallReader(ABC):
    """Parses tool calls from a `Scanner` into `calls`, adding each once its name is known."""

    def __init__(self, scanner: Scanner, tools: ToolUse) -> None:
        self.calls: list[Call] = []
        self.cut_off = False  # a call lacks its name, or its arguments are not whole JSON
        self.open_from: int | None = None  # if the text ended inside a call: that `read`'s start
        self._scanner = scanner
        self._tools = tools
        self._functions = {function.name: function for function in tools.functions}

    @abstractmethod
    def read(self, start: int) -> Waiting[int | None]:
        """Reads a call or a list of calls, whose marker began at `start`.

        If it consumed text that is not a call, returns the offset where that text begins.
        """

    @property
    def _is_full(self) -> bool:
        """Whether `parallel_tool_calls` allows no more calls."""
        return bool(self.calls) and not self._tools.parallel

    def _json_arguments(self, name: str) -> Waiting[bool]:
        """Adds a call whose arguments come next, as JSON. Returns False if the text ended first."""
        self.calls.append(call := Call(name))
        emit = WithoutLeadingZeros(call.arguments.append)
        is_closed = yield from self._scanner.brackets(emit)
        emit.flush()
        self.cut_off |= not isinstance(parsed("".join(call.arguments)), dict)
        return is_closed


def parsed(text: str) -> object:
    """Parses JSON, allowing leading zeros in numbers. Returns None if it is not JSON."""
    try:
        return json.loads(without_leading_zeros(text), parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
