"""Granite 3's calls, and the reasoning of 3.2 and of 3.3.

<|tool_call|>[{"name": "f", "arguments": {"a": 1}}]
Here is my thought process: ... Here is my response: ...
<think>...</think><response>...</response>
"""

import re

from samebit.processing.replies.json_format import JsonFormat
from samebit.processing.replies.reasoning import THINK, THINK_END, ReasoningFormat

CALLS = JsonFormat(
    syntax=re.compile(r"<\|tool_call\|>(\s*\[\s*\{| followed by a JSON list)"),
    markers=("<|tool_call|>", "<tool_call>"),  # Granite 3.1 often writes the second, as text
    trailers=("</tool_call>",),
    separator=", ",
    listed=True,
)

# Were it not `on_request`, a grammar would lead a reply that begins with "Here is" into reasoning.
REASONING = ReasoningFormat(
    syntax=re.compile(r"Here is my thought process:|<response></response>"),
    openers=("Here is my thought process:", "Here's my thought process:", THINK),
    closers=("Here is my response:", "Here's my response:", THINK_END),
    answer_tags=("<response>", "</response>"),
    gap=re.compile(r"\s*"),
    on_request=True,
)
