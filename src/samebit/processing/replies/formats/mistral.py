"""Mistral's calls, in the older and the newer spelling.

[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}}]
[TOOL_CALLS]f[ARGS]{"a": 1}
"""

import re

from samebit.processing.replies.json_format import JsonFormat

CALLS = JsonFormat(
    syntax=re.compile(r"\[TOOL_CALLS\]\s*(\[\s*\{|\w+\[ARGS\])"),
    markers=("[TOOL_CALLS]",),
    separator=", ",
    listed=True,
    name_first=True,
    id_prefix="",  # Mistral's templates refuse an id that is not nine letters and digits
    id_length=9,
)
