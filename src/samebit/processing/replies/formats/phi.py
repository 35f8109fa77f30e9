"""Phi-4-mini's calls: under its own template, and under the one that vLLM has for it.

<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]<|/tool_call|>
functools[{"name": "f", "arguments": {"a": 1}}]
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from samebit.processing.replies.grammar_writer import GrammarWriter
from samebit.processing.replies.json_format import JsonFormat
from samebit.processing.replies.tools import ToolUse

_END = "<|/tool_call|>"
_FUNCTOOLS = "functools["  # without its bracket, it is the name of a Python module


@dataclass(frozen=True, kw_only=True)
class _PhiFormat(JsonFormat):
    def calls(self, writer: GrammarWriter, tools: ToolUse, opening: str) -> str:
        calls = f'{self._series(writer, tools)} "]"'
        return f'({opening} "[" {calls} {writer.marker(_END)}? | "{_FUNCTOOLS}" {calls})'

    def write(self, functions: Sequence[Mapping[str, Any]]) -> str:
        return super().write(functions) + _END


CALLS = _PhiFormat(
    syntax=re.compile(r"<\|/tool(_call)?\|>|functools\["),
    markers=("<|tool_call|>", _FUNCTOOLS),
    trailers=("]", _END),
    separator=", ",
    listed=True,
)
