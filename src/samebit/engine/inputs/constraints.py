"""Compiles a request's structured output, tools and stop strings into grammars and a layout."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from samebit.engine.model_info import ModelInfo
from samebit.errors import GenerationError, InvalidRequestError, brief
from samebit.policy.screening import log_once
from samebit.processing.grammars.compiler import GrammarTooCostlyError
from samebit.processing.grammars.gbnf import Vocabulary
from samebit.processing.grammars.matchers import Grammar, Masks, Matcher
from samebit.processing.grammars.unenforceable import explanation, loosened
from samebit.processing.grammars.worker import Prefix
from samebit.processing.replies.call_masks import CallMasks
from samebit.processing.replies.call_tracker import CallTracker
from samebit.processing.replies.formats import REASONING_FORMATS
from samebit.processing.replies.parser import Layout, open_call_in
from samebit.processing.replies.reasoning import THINK_TAGS, ReasoningFormat, Thinking
from samebit.processing.replies.reply_grammar import call_grammar, reply_grammar
from samebit.processing.replies.tools import LLAMA_TAG, ToolUse
from samebit.processing.tokenization.special_stops import Stops, stops_of
from samebit.sampling_params import SamplingParams
from samebit.structured_outputs import OutputFormat

_TAIL_TOKENS = 16  # enough to spell a marker and the white space after it


class Constraints(NamedTuple):
    """The output constraints that are passed beside `SamplingParams`: a format and tools."""

    output_format: OutputFormat | None = None
    tools: ToolUse | None = None
    continued: str | None = None  # the start of the reply, if the prompt already holds it


class CompiledConstraints(NamedTuple):
    """A request's constraints, ready for masking tokens and for parsing the reply."""

    grammar: Grammar | None  # of the whole reply if `layout.holds_all`, and otherwise of one call
    layout: Layout
    markers: frozenset[int]  # the ids that must show in the text, even if they are special
    stops: Stops
    given: Prefix  # the tokens and text that the grammar reads before the output
    think_id: int | None  # set if reasoning can begin only with this as the first token
    params: SamplingParams | None  # set only if the grammar is of one tool call

    @property
    def thinking(self) -> Thinking:
        return self.layout.thinking

    def masks(self, model: ModelInfo) -> Masks | None:
        """Returns a new source of token masks for one choice, or None if there is no grammar."""
        layout, tokenizer = self.layout, model.tokenizer
        if not self.grammar:
            return None
        if not (layout.tools and self.params):
            return Matcher(self.grammar, self.given)
        shown = self.markers | {tokenizer.token_id(LLAMA_TAG)}
        skipped = tokenizer.special_ids - shown if self.params.skip_special_tokens else frozenset()
        return CallMasks(
            self.grammar,
            CallTracker.of(layout.tools, layout.thinking, layout.open_call, layout.reasoning),
            lambda token_id: b"" if token_id in skipped else tokenizer.token_bytes(token_id),
            partial(_with_token_ids, model, layout.tools.format.other_tokens),
            self.params,
            model.eos_token_ids,
        )

    def layout_of(self, token_ids: Sequence[int]) -> Layout:
        """Returns the reply layout of a choice that begins with these tokens."""
        if self.think_id is None or self.think_id in token_ids[:1]:
            return self.layout
        return self.layout._replace(thinking=Thinking.OVER)


def compile_constraints(
    model: ModelInfo,
    prompt_ids: Sequence[int],
    params: SamplingParams,
    constraints: Constraints,
    salt: str | None,
) -> CompiledConstraints:
    """Validates a request's constraints and compiles its grammar, which can take seconds."""
    output_format, tools = constraints.output_format or params.output_format(), constraints.tools
    if output_format and tools and tools.forced:
        output_format = None  # the format is for content, and forced calls have none
    continued = constraints.continued and _as_in_prompt(model, prompt_ids, constraints.continued)
    reasoning = REASONING_FORMATS.get(model.reasoning_parser or "")
    thinking, answer = _start_of_reply(model, reasoning, prompt_ids, continued, bool(output_format))
    if reasoning and reasoning.channels and thinking is Thinking.OVER:
        _refuse_forced_calls(tools)
        tools = None
    if output_format and output_format.kind == "json":
        answer = answer.lstrip(" \t\r\n")
    layout = Layout(
        thinking,
        tools,
        _constrains_whole_reply(model, output_format, tools, thinking),
        bool(output_format),
        reasoning=reasoning if reasoning and thinking is not Thinking.OVER else THINK_TAGS,
    )
    if layout.holds_all:
        _check_compatible(output_format, tools, params)
    elif reasoning and reasoning.recurs and continued is not None:
        layout = layout._replace(asides=reasoning)
    if tools and continued:
        layout = _continuing(layout, continued if thinking is Thinking.UNDER_WAY else answer)
    compiler = _Compiler(model, salt)
    if output_format and output_format.kind != "json" and thinking is not Thinking.OVER:
        layout = compiler.separate_from_reasoning(layout, output_format)
    grammar = compiler.grammar(layout, output_format)
    given = _grammar_prefix(model, layout, answer if output_format else layout.open_call)
    if grammar and given and not _can_begin(grammar, given):
        what = output_format.field if output_format else "a call of one of the tools"
        raise InvalidRequestError(
            f"continue_final_message is set, but {brief(answer or continued)} cannot be completed "
            f"to fit {what}. Change or shorten the final message.",
            "continue_final_message",
        )
    markers = layout.reasoning.tokens if layout.thinking is not Thinking.OVER else ()
    markers += layout.asides.tokens if layout.asides else ()
    markers += tools.format.tokens if tools else ()
    ids = frozenset(i for i in map(model.tokenizer.token_id, markers) if i is not None)
    skips = params.stop and params.skip_special_tokens and not layout.holds_all
    skipped = model.tokenizer.special_ids - ids if skips else frozenset()
    stops = stops_of(model.tokenizer, tuple(params.stop_strings), skipped, salt)
    by_id = output_format and layout.thinking is Thinking.MAY_BEGIN
    think_id = _opener_id(model, layout.reasoning) if by_id else None
    for_calls = params if tools and not layout.holds_all else None
    return CompiledConstraints(grammar, layout, ids, stops, given, think_id, for_calls)


def _start_of_reply(
    model: ModelInfo,
    reasoning: ReasoningFormat | None,
    prompt_ids: Sequence[int],
    continued: str | None,
    is_structured: bool,
) -> tuple[Thinking, str]:
    """Returns where the reasoning stands, and how much of the answer the prompt holds."""
    if not reasoning:
        return Thinking.OVER, continued or ""
    tail = _tail(model, prompt_ids, len(prompt_ids) if reasoning.on_request else _TAIL_TOKENS)
    thinking = reasoning.thinking_after(tail, continued, structured=is_structured)
    return thinking, reasoning.answer_in(continued or "") if thinking is Thinking.OVER else ""


def _refuse_forced_calls(tools: ToolUse | None) -> None:
    """Where each call is a message of its own, none can follow a prompt that ends in an answer."""
    if tools and tools.forced:
        message = "tool_choice cannot force a call: the prompt does not end where a message begins."
        raise InvalidRequestError(message, "tool_choice")


def _opener_id(model: ModelInfo, reasoning: ReasoningFormat) -> int | None:
    """Returns the special token with which alone the reasoning can begin, if there is one."""
    openers = reasoning.openers
    return model.grammars.special_id(openers[0]) if len(openers) == 1 else None


def _tail(model: ModelInfo, prompt_ids: Sequence[int], count: int) -> str:
    return b"".join(map(model.tokenizer.token_bytes, prompt_ids[-count:])).decode(errors="replace")


def _as_in_prompt(model: ModelInfo, prompt_ids: Sequence[int], continued: str) -> str:
    """Returns `continued` without its trailing white space, if the template trimmed that."""
    space = continued[len(continued.rstrip()) :]
    is_kept = _tail(model, prompt_ids, len(space.encode()) + 1).endswith(space)
    return continued if is_kept else continued.rstrip()


def _constrains_whole_reply(
    model: ModelInfo, output_format: OutputFormat | None, tools: ToolUse | None, thinking: Thinking
) -> bool:
    """Returns whether one grammar covers the whole reply, and not just each tool call."""
    if output_format or not tools or tools.forced:
        return bool(output_format or tools)
    return tools.format.needs_whole_grammar(tools, thinking, model.grammars.special_id)


def _check_compatible(
    output_format: OutputFormat | None, tools: ToolUse | None, params: SamplingParams
) -> None:
    field = output_format.field if output_format else "tools"
    if output_format and tools and not tools.format.marker:
        raise InvalidRequestError(
            f"{field} cannot be used with tools here: in this model's format, nothing would tell "
            "an answer from a call.",
            field,
        )
    for name in ("allowed_token_ids", "min_tokens", "ignore_eos", "bad_words"):
        if getattr(params, name):
            message = f"{name} cannot be used with {field}: together they may allow no token."
            raise InvalidRequestError(message, name)


def _continuing(layout: Layout, text: str) -> Layout:
    """Returns the layout of what follows `text`, the reasoning or answer being continued."""
    assert layout.tools
    is_content = layout.structured and layout.thinking is Thinking.OVER and text
    if is_content and not text.startswith(layout.tools.format.markers):
        return layout._replace(tools=None)
    return layout._replace(open_call=open_call_in(text, layout))


def _grammar_prefix(model: ModelInfo, layout: Layout, text: str) -> Prefix:
    """Returns the tokens and bytes that the grammar reads for `text`, the reply's start."""
    if not text or not layout.tools:
        return (text.encode(),) if text else ()
    form = layout.tools.format
    if layout.holds_all:
        return _with_token_ids(model, form.tokens, text.encode())
    call = CallTracker.of(layout.tools, layout.thinking, text, layout.reasoning).call
    return _with_token_ids(model, form.other_tokens, call.text if call else text.encode())


def _with_token_ids(model: ModelInfo, markers: Sequence[str], text: bytes) -> Prefix:
    """Splits `text` at the markers, and gives the id of each that is a special token."""
    if not markers:
        return (text,)
    ids = {marker.encode(): model.grammars.special_id(marker) for marker in markers}
    pieces = re.split(b"(%b)" % b"|".join(map(re.escape, ids)), text)
    return tuple(
        piece if (token_id := ids.get(piece)) is None else token_id
        for piece in filter(None, pieces)
    )


def _can_begin(grammar: Grammar, given: Prefix) -> bool:
    try:
        return grammar.can_begin_with(given)
    except ValueError as error:
        raise InvalidRequestError(f"The grammar cannot be followed: {error}.") from error
    except OSError as error:
        raise GenerationError(f"No process could be started for the grammar: {error}") from error


class _Compiler(NamedTuple):
    """Compiles one request's grammars, and names the field or tool that causes an error."""

    model: ModelInfo
    salt: str | None

    def separate_from_reasoning(self, layout: Layout, output_format: OutputFormat) -> Layout:
        """Adjusts the layout if content in this format could be mistaken for reasoning."""
        alone = self._compile(
            output_format.field, Layout(Thinking.OVER, holds_all=True), output_format
        )
        is_plain = _opener_id(self.model, layout.reasoning) is None
        may_begin = layout.thinking is Thinking.MAY_BEGIN
        openers = layout.reasoning.openers if may_begin and is_plain else ()
        if any(_can_begin(alone, (opener.encode(),)) for opener in openers):
            return layout._replace(thinking=Thinking.OVER)
        return layout._replace(blank_line=any(_can_begin(alone, (c,)) for c in (b"\n", b"\r")))

    def grammar(self, layout: Layout, output_format: OutputFormat | None) -> Grammar | None:
        if not (tools := layout.tools) and not output_format:
            return None
        field = output_format.field if output_format else "tools"
        if output_format and tools and tools.has_schemas:
            field += " or tools"
        for attempt in _ever_looser(layout):
            try:
                grammar = self._compile(field, attempt, output_format)
            except GrammarTooCostlyError:
                raise
            except InvalidRequestError as error:
                failure = error
            else:
                if attempt is not layout:
                    log_once("A tool that is not strict is held only to what can be enforced.")
                return grammar
        if attempt.tools:
            self._raise_for_bad_tool(attempt, attempt.tools)
        raise failure

    def _raise_for_bad_tool(self, layout: Layout, tools: ToolUse) -> None:
        """Bisects the tools, and raises an error that names the invalid one, if there is one."""
        suspects = tools.functions
        while len(suspects) > 1:
            half, rest = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
            try:
                self._compile("tools", layout._replace(tools=tools._replace(functions=half)), None)
            except GrammarTooCostlyError:
                raise
            except InvalidRequestError:
                suspects = half
            else:
                suspects = rest
        alone = layout._replace(tools=tools._replace(functions=suspects))
        self._compile("tools", alone, None, f"The tool {brief(suspects[0].name)}")

    def _compile(
        self,
        field: str,
        layout: Layout,
        output_format: OutputFormat | None,
        subject: str | None = None,
    ) -> Grammar:
        model, grammars = self.model, self.model.grammars
        vocabulary = Vocabulary(model.tokenizer.token_id, model.eos_token_ids)
        write = partial(reply_grammar, output_format, layout, grammars.special_id, vocabulary)
        if layout.tools and not layout.holds_all:
            write = partial(call_grammar, layout.tools, grammars.special_id)
        try:
            return grammars.compile(field, write, subject, salt=self.salt)
        except GrammarTooCostlyError:
            raise
        except InvalidRequestError as error:
            if cause := _unenforceable(output_format, layout.tools if subject else None):
                message = f"{subject or field} does not compile. {cause}"
                raise InvalidRequestError(message, field) from error
            raise


def _unenforceable(output_format: OutputFormat | None, tools: ToolUse | None) -> str | None:
    """Explains why the one tool's schema, or else the format's, does not compile."""
    with suppress(ValueError):
        if tools:
            return explanation(tools.functions[0].schema)
        if output_format and output_format.kind == "json":
            return explanation(output_format.text)
    return None


def _ever_looser(layout: Layout) -> Iterator[Layout]:
    """Yields `layout`, and then with less and less of the schemas of tools that are not strict."""
    yield layout
    if not (tools := layout.tools) or not tools.forced:
        return
    for thoroughly in (False, True):
        with suppress(ValueError):
            functions = [
                own
                if own.strict
                else own._replace(schema=loosened(own.schema, thoroughly=thoroughly))
                for own in tools.functions
            ]
            if functions != tools.functions:
                yield layout._replace(tools=tools._replace(functions=functions))
