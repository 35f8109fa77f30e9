"""The corrections that changed what a request produces, and which old records each explains.

A predicate may also hold for an altered record, but it must hold for every honest record that its
correction changes. CHANGELOG.md lists the corrections.
"""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from samebit.commands.verify.mismatch import Mismatch
from samebit.processing.chat.message_forms import in_form
from samebit.processing.grammars.gbnf import is_gbnf
from samebit.processing.grammars.patterns import from_ecma
from samebit.processing.grammars.subschemas import NAMED, Schema, subschemas
from samebit.processing.replies.call_masks import CallMasks
from samebit.processing.replies.closed_schemas import closed
from samebit.processing.replies.parser import ReplyParser
from samebit.processing.replies.reasoning import THINK, THINK_END, Thinking
from samebit.processing.replies.tools import CALL_HEAD, LLAMA_TAG, Function, clean_tools
from samebit.processing.tokenization.detokenizer import Detokenizer
from samebit.structured_outputs import OutputFormat

_BYTE_ALPHABET = re.compile("[!-~\xa1-\u0143]+")  # in which byte-level BPE spells bytes
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z-]*x")
_UNMARKED_CALL = re.compile(rb"\}\s*" + CALL_HEAD.pattern)  # straight after another
_LEADING_ZERO = re.compile(r"[:,\[]\s*-?0\d")
_RESPELT_KEYWORDS = {"nullable", "x-nullable", "additionalItems", "patternProperties"}
_RESPELT_FORMATS = ("date", "time", "date-time", "hostname", "int32", "int64")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")


class Correction(NamedTuple):
    """A fix in samebit that changed some replies, with a test for the old records it affects."""

    revision: int  # the first that has it
    explains: Callable[[Mismatch], object]
    change: str


def correction_for(mismatch: Mismatch) -> Correction | None:
    """Returns a correction that explains the mismatch. It may block to compile a grammar."""
    later = (one for one in CORRECTIONS if one.revision > mismatch.record.revision)
    return next((one for one in later if one.explains(mismatch)), None)


# Prompts


def _spells_a_marker(m: Mismatch) -> bool:
    if not (m.messages and m.model.markers and m.has_other_prompt):
        return False
    others = m.record.body.model_dump(include={"tools", "chat_template_kwargs"})
    written = json.dumps([m.messages, others], ensure_ascii=False)
    return any(text in written for text in m.model.tokenizer.added_tokens.values())


def _is_reshaped(m: Mismatch) -> bool:
    if not (m.messages and m.has_other_prompt):
        return False
    tools = clean_tools(getattr(m.record.body, "tools", ()))
    template = m.model.chat_template(with_tools=bool(tools))
    return template.in_form(m.messages, tools) != in_form(m.messages, set())


# Text


def _has_a_garbled_token(m: Mismatch) -> bool:
    """The token may be in the reply, the prompt or the top logprobs, or tried by a mask."""
    garbled = {
        token_id
        for token_id, text in m.model.tokenizer.added_tokens.items()
        if not text.isascii() and _BYTE_ALPHABET.fullmatch(text)
    }
    has_alternatives = m.field[:1] in (("logprobs",), ("prompt_logprobs",))
    is_anywhere = has_alternatives or (m.request.constraints.grammar and m.is_in_draws)
    if not (m.field or m.request.params.stop or is_anywhere):
        return False
    return bool(garbled if is_anywhere else garbled & {*m.ids, *m.request.prompt_ids})


def _merges_alternatives(m: Mismatch) -> bool:
    if m.messages or m.field[:2] not in (("logprobs", "tokens"), ("logprobs", "top_logprobs")):
        return False
    return "\ufffd" in json.dumps(m.stored["logprobs"], ensure_ascii=False)


def _runs_past_a_special_stop(m: Mismatch) -> bool:
    return not m.request.constraints.stops.token_ids.isdisjoint(m.ids)


def _has_inexact_text(m: Mismatch) -> bool:
    """Whether these tokens would read otherwise as free text."""
    request, params = m.request, m.request.params
    if not (request.constraints.layout.holds_all and (m.field or params.stop)):
        return False
    usual = Detokenizer(
        m.model.tokenizer,
        request.real_ids,
        skip_special_tokens=params.skip_special_tokens,
        markers=request.constraints.markers,
    )
    shown = (i for i in m.ids if i not in request.stop_ids or params.include_stop_str_in_output)
    return "".join(map(usual.push, shown)) + usual.flush() != m.text


# Tool calls


def _has_a_call_that_masks_change(m: Mismatch) -> bool:
    form, grammar = m.request.constraints, m.request.constraints.grammar
    if not (grammar and m.is_in_draws and isinstance(masks := form.masks(m.model), CallMasks)):
        return False
    if m.lacks_ids:
        return "{" in str([*m.stored.get("message", {}).values()])
    if m.token is None:
        return False
    tracker = masks.tracker_after(m.ids[: m.token], ())
    if not (call := tracker.call):
        return tracker.must_end
    tokens = m.ids[call.tokens : m.token + 1]
    is_stopped = not m.request.stop_ids.isdisjoint(tokens)
    return m.weighs_alternatives or is_stopped or not grammar.can_begin_with((call.text, *tokens))


def _has_calls_read_otherwise(m: Mismatch) -> bool:
    """True unless the calls are complete, name known tools and stand in the usual place."""
    layout = m.request.constraints.layout
    if not (layout.tools and m.is_in_text):
        return False
    parser, marker = ReplyParser(layout), layout.tools.format.marker
    piece = parser.push(m.text, last=True)
    is_cut = m.stored.get("stop_reason") is not None or m.stored["finish_reason"] == "length"
    if parser.cut_off or (piece.calls and (is_cut or _LEADING_ZERO.search(m.text))):
        return True
    if len(CALL_HEAD.findall(m.text.encode())) > len(piece.calls):
        return True
    if not marker:
        is_lone = len(piece.calls) == 1 and not piece.content
        return not is_lone and bool(piece.calls or LLAMA_TAG in m.text)
    reasons = layout.thinking is Thinking.UNDER_WAY or (
        layout.thinking is Thinking.MAY_BEGIN and m.text.lstrip().startswith(THINK)
    )
    is_early = reasons and marker in m.text.partition(THINK_END)[0]
    is_text = marker in piece.content or m.text.count(marker) > len(piece.calls)
    return is_early or is_text or bool(_UNMARKED_CALL.search(m.text.encode()))


def _held_functions(m: Mismatch) -> list[Function]:
    tools = m.request.constraints.layout.tools
    return [one for one in tools.functions if tools.forced or one.strict] if tools else []


def _has_a_strict_tool_in_free_text(m: Mismatch) -> bool:
    return bool(_held_functions(m)) and not m.request.constraints.layout.holds_all


def _has_an_open_tool(m: Mismatch) -> bool:
    return m.is_in_draws and any(closed(one.schema) != one.schema for one in _held_functions(m))


# Structured outputs


def _output_format(m: Mismatch) -> OutputFormat | None:
    tools = m.request.constraints.layout.tools
    return None if tools and tools.forced else m.record.body.output_format()


def _continues_a_form(m: Mismatch) -> bool:
    is_continued = getattr(m.record.body, "continue_final_message", False)
    return is_continued and bool(_output_format(m) or m.request.constraints.layout.open_call)


def _stops_inside_a_structure(m: Mismatch) -> bool:
    last = m.ids[-1] if m.ids else None
    has_stop = m.stored.get("stop_reason") is not None or last in m.request.stop_ids
    return m.field == ("finish_reason",) and m.request.constraints.layout.structured and has_stop


def _mixes_content_with_reasoning(m: Mismatch) -> bool:
    layout, output_format = m.request.constraints.layout, _output_format(m)
    if not (output_format and m.model.reasoning_parser):
        return False
    has_plain_marker = m.model.grammars.special_id(THINK) is None
    if layout.blank_line or (output_format.kind != "json" and has_plain_marker and m.messages):
        return layout.blank_line or layout.thinking is Thinking.OVER
    is_reasoning = m.request.constraints.layout_of(m.ids).thinking is not Thinking.OVER
    return m.is_in_text and THINK in m.text and not (is_reasoning and m.text.startswith(THINK))


def _has_a_respelt_grammar(m: Mismatch) -> bool:
    match _output_format(m) if m.is_in_draws else None:
        case OutputFormat(kind="grammar", text=text):
            return is_gbnf(text) or "%json" in text
        case OutputFormat(kind="regex", text=text):
            return bool(_VERBOSE_FLAG.search(text))
    return False


def _has_a_respelt_schema(m: Mismatch) -> bool:
    if not m.is_in_draws:
        return False
    texts = [function.schema for function in _held_functions(m)]
    if (output_format := _output_format(m)) and output_format.kind == "json":
        texts.append(output_format.text)
    schemas = [schema for text in texts for schema in subschemas(json.loads(text))]
    may_escape = m.weighs_alternatives or "\\u" in m.text
    bounds = [(key, schema.get(key)) for schema in schemas for key in _BOUNDS]
    is_exclusive = any(key.startswith("exclusive") and x is not None for key, x in bounds)
    return (
        any(map(_is_respelt, schemas))
        or (may_escape and any(map(_is_open, schemas)))
        or (is_exclusive and any(isinstance(x, float) and x % 1 for _, x in bounds))
    )


def _is_respelt(schema: Schema) -> bool:
    pattern = schema.get("pattern")
    return (
        not _RESPELT_KEYWORDS.isdisjoint(schema)
        or schema.get("format") in _RESPELT_FORMATS
        or (isinstance(pattern, str) and from_ecma(pattern) != pattern)
        or "2020-12" not in str(schema.get("$schema", "2020-12"))
    )


def _is_open(schema: Schema) -> bool:
    has_rules = any(map(schema.get, (*NAMED, "minProperties")))
    return has_rules and schema.get("additionalProperties") is not False


CORRECTIONS = (
    Correction(1, _spells_a_marker, "special tokens in messages are plain text"),
    Correction(1, _is_reshaped, "messages are given to the template in the form that it reads"),
    Correction(1, _continues_a_form, "a continued reply completes its structure or its call"),
    Correction(1, _merges_alternatives, "logprobs spell part of a character as bytes"),
    Correction(1, _runs_past_a_special_stop, "a stop string matches a special token"),
    Correction(1, _stops_inside_a_structure, "a structure that a stop cuts short ends by length"),
    Correction(1, _has_inexact_text, "the text under a grammar is what the grammar matched"),
    Correction(1, _mixes_content_with_reasoning, "structured content is kept apart from reasoning"),
    Correction(1, _has_a_strict_tool_in_free_text, "text beside a strict tool's calls is free"),
    Correction(1, _has_a_call_that_masks_change, "an open call is held to a tool's name and JSON"),
    Correction(
        1, _has_calls_read_otherwise, "every whole call is read as JSON, and nothing else is one"
    ),
    Correction(1, _has_an_open_tool, "a call has only the arguments that its tool lists"),
    Correction(1, _has_a_respelt_grammar, "a grammar means what its dialect says"),
    Correction(1, _has_a_respelt_schema, "a schema's keywords mean what JSON Schema says"),
    Correction(1, _has_a_garbled_token, "an added token has its own text"),
)
