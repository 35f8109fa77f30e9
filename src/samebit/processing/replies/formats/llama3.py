"""Llama 3's calls, which have no marker.

{"name": "f", "parameters": {"a": 1}}
"""

import re

from samebit.processing.replies.json_format import JsonFormat

CALLS = JsonFormat(
    syntax=re.compile(r'\{"name": [^,]+, "parameters": '),
    separator="; ",
    arguments_key="parameters",
)
