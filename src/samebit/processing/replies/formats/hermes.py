"""Hermes's calls, which Qwen2.5, Qwen3, SmolLM3 and Granite 4 write too.

<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>
"""

import re

from samebit.processing.replies.json_format import JsonFormat

CALLS = JsonFormat(
    syntax=re.compile(r'<tool_call>\s*\{\s*"(name|arguments)"'),
    markers=("<tool_call>",),
    closer="</tool_call>",
)
