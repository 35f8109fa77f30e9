"""Feeds text to the reply parser in pieces, and joins what it returns."""

from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.tools import Function, ToolUse

REASONING_PARSERS = {"gemma4": "gemma4", "granite": "granite", "openai": "openai_gptoss"}


def tool_use(form, parallel=True, names="fg"):
    functions = [Function(name, "{}", strict=False) for name in names]
    return ToolUse(TOOL_FORMATS[form], functions, forced=False, parallel=parallel)


def parse(pieces, form, thinking=Thinking.OVER, parallel=True, names="fg"):
    """Each format of calls is read beside its family's reasoning."""
    reasoning = REASONING_FORMATS[REASONING_PARSERS.get(form, "qwen3")]
    return parse_with(
        pieces, Layout(thinking, tool_use(form, parallel, names), reasoning=reasoning)
    )


def parse_with(pieces, layout):
    parser = ReplyParser(layout)
    reasoning, content, calls = "", "", []
    is_open = False  # streams of blocks cannot go back to a call once text has followed it
    for number, text in enumerate(pieces, 1):
        new = parser.push(text, last=number == len(pieces))
        reasoning, content = reasoning + new.reasoning, content + new.content
        assert is_open or all(piece.name is not None for piece in new.calls.values())
        has_new_call = any(piece.name is not None for piece in new.calls.values())
        is_open = has_new_call or (is_open and not (new.reasoning or new.content))
        for index, piece in new.calls.items():
            assert (piece.name is not None) == (index == len(calls))
            calls += [(piece.name, "")] * (piece.name is not None)
            calls[index] = (calls[index][0], calls[index][1] + piece.arguments)
    return reasoning, content, calls, parser.cut_off


def parse_however_cut(text, *settings, parse=parse):
    whole = parse([text], *settings)
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], *settings) == whole
    assert parse([*text, ""], *settings) == whole
    return whole
