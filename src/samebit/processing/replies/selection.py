"""Chooses the reasoning and tool-call parsers: from a flag, or else from the chat template.

One rule serves every model family. A parser is chosen if the template shows its syntax.
"""

from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.reasoning import Channels
from samebit.processing.replies.tool_format import ToolFormat

AUTO, NONE = "auto", "none"  # what either flag takes besides a parser's name
# Stored replies that were made without a parser have their forced calls in one of these.
_WITHOUT_A_PARSER = ("hermes", "mistral", "llama3_json")


def choose_parser(flag: str | None, implied: str | None) -> str | None:
    """Returns the parser to use, or None for no parser. `implied` is the template's."""
    return implied if flag == AUTO else None if flag == NONE else flag


def implied_reasoning_parser(source: str) -> str | None:
    """Returns the last that fits, since some formats add to the `<think>` of the first.

    `qwen3` also handles a template that opens the reasoning itself, as DeepSeek-R1's does.
    """
    formats = reversed(REASONING_FORMATS.items())
    return next(
        (name for name, form in formats if form.syntax and form.syntax.search(source)), None
    )


def implied_tool_call_parser(source: str, sample_prompt: str) -> str | None:
    """`sample_prompt` is the template's rendering of a chat with a tool and a past call.

    A marker in the source is not enough: after `<tool_call>`, models write JSON or XML.
    """
    fallbacks = [TOOL_FORMATS[name] for name in _WITHOUT_A_PARSER]
    names = [_fallback(source), *(x for x, form in TOOL_FORMATS.items() if form not in fallbacks)]
    return next((name for name in names if TOOL_FORMATS[name].syntax.search(sample_prompt)), None)


def forced_call_format(source: str, reasoning_parser: str | None) -> ToolFormat:
    """Returns the format of forced calls without a tool-call parser."""
    if channels := _channels_of(reasoning_parser):
        return next(form for form in TOOL_FORMATS.values() if form.channels == channels)
    return TOOL_FORMATS[_fallback(source)]


def are_compatible(reasoning_parser: str | None, tool_call_parser: str | None) -> bool:
    """A tool-call parser works only beside a reasoning parser that has the same channels."""
    channels = _channels_of(reasoning_parser)
    return not tool_call_parser or TOOL_FORMATS[tool_call_parser].channels == channels


def _channels_of(reasoning_parser: str | None) -> Channels | None:
    return REASONING_FORMATS[reasoning_parser].channels if reasoning_parser else None


def _fallback(source: str) -> str:
    """Returns the first whose marker is in the template. Llama's is empty, so there is one."""
    return next(name for name in _WITHOUT_A_PARSER if TOOL_FORMATS[name].marker in source)
