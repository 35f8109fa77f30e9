"""Builds the grammar of a reply: of all of it, or of one call that the model opens."""

from collections.abc import Callable

from samebit.processing.grammars.dialects import grammar_of
from samebit.processing.grammars.gbnf import Vocabulary
from samebit.processing.replies.grammar_writer import GrammarWriter
from samebit.processing.replies.parser import Layout
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.tool_format import InlineFormat
from samebit.processing.replies.tools import ToolUse
from samebit.structured_outputs import OutputFormat

_BREAK = r"/\n{1,2}/?"
_BLANK_LINE = r'"\n\n"'


def reply_grammar(
    output_format: OutputFormat | None,
    layout: Layout,
    special_id: Callable[[str], int | None],
    vocabulary: Vocabulary,
) -> str:
    """Returns the grammar of a reply's reasoning, and then its content or its tool calls.

    `special_id` gives a marker's id if it is a special token.
    """
    writer, tools = GrammarWriter(special_id), layout.tools
    content = writer.embed(grammar_of(output_format, vocabulary)) if output_format else None
    if channels := layout.channels:
        return writer.finish(channels.grammar(writer, content, tools))
    answers = [content] if content else []
    if tools and (content or tools.forced):
        answers.append(tools.format.calls(writer, tools, writer.marker(tools.format.marker)))
    elif tools:
        calls = tools.format.calls(writer, tools, writer.text_through(tools.format.marker))
        answers += [writer.text_without(tools.format.marker), calls]
    return writer.finish(f"{_reasoning(writer, layout)} ({' | '.join(answers)})")


def call_grammar(tools: ToolUse, special_id: Callable[[str], int | None]) -> str:
    """Returns the grammar of a call that the model opens under `tool_choice: "auto"`."""
    assert isinstance(tools.format, InlineFormat)
    return tools.format.open_call_grammar(GrammarWriter(special_id), tools)


def _reasoning(writer: GrammarWriter, layout: Layout) -> str:
    if layout.thinking is Thinking.OVER:
        return ""
    form = layout.reasoning
    text = f"{writer.text_through(*form.closers)} {_BLANK_LINE if layout.blank_line else _BREAK}"
    if layout.thinking is Thinking.MAY_BEGIN:
        return f"({writer.any_marker(form.openers)} {text})?"
    # Free text has no special tokens, and a model may repeat the one that the prompt ends with.
    special = [opener for opener in form.openers if writer.special_id(opener) is not None]
    return f"{writer.any_marker(special)}? {text}" if special else text
