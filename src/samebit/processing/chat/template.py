"""Renders chats with a model's Jinja template, in a sandbox like that of transformers."""

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.policy.screening import Problem, log_ignored, refuse, typos
from samebit.processing.chat.message_forms import (
    SAMPLE_TOOL,
    Tracer,
    find_quirks,
    find_tool_quirks,
    in_form,
    keeps_later_system,
    render_sample_call,
    tools_in_form,
    with_content_as,
)
from samebit.processing.chat.messages import Message
from samebit.processing.chat.thinking import SWITCHES, check_effort, turns_thinking_off
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.selection import implied_reasoning_parser, implied_tool_call_parser
from samebit.processing.replies.tool_format import InlineFormat

# The default is no date: a fixed one would be false, and the clock would change answers overnight.
NO_DATE, CLOCK = "unknown", "today"
DATES = f"a date such as 2026-03-01, {CLOCK} or {NO_DATE}"
CONTENT_FORMATS = ("auto", "string", "openai")

_RESERVED = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
_END_MARK = "SAMEBIT_END_OF_FINAL_MESSAGE"


class Chat(NamedTuple):
    """The input of a chat template: validated messages and tools, and the template's options."""

    messages: Sequence[Message]
    tools: Sequence[Message] = ()
    variables: Mapping[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatTemplate:
    """A compiled chat template, with the message format it expects and its default parsers."""

    def __init__(self, source: str, special_tokens: Mapping[str, str], today: str) -> None:
        self.source, environment = source, _sandbox()
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            message = f"The chat template does not compile: line {error.lineno}: {error.message}"
            raise ModelError(message) from error
        variables = meta.find_undeclared_variables(environment.parse(source))
        if "messages" not in variables:
            raise ModelError(f"The chat template never reads the messages: {brief(source)}.")
        self.reads_date = not variables.isdisjoint({"strftime_now", "today"})
        self.variables = variables - _RESERVED | {"today"}  # those that a caller may set
        self.cannot_stop_thinking = "think>" in source and variables.isdisjoint(SWITCHES)
        self.given_defaults: Mapping[str, Any] = {}
        self.options: Mapping[str, object] = {}  # the settings that change its prompts
        self._defaults = {**special_tokens, "documents": None, "today": today}
        render = partial(self._fill, Chat((), [SAMPLE_TOOL]))
        self.quirks = find_tool_quirks(
            lambda tools, messages: self._fill(Chat((), tools), messages), find_quirks(render)
        )
        self.keeps_later_system = keeps_later_system(render, self.quirks)
        sample, shows_call = render_sample_call(render, self.quirks)
        self.reasoning_parser = implied_reasoning_parser(source)
        self.tool_call_parser = implied_tool_call_parser(source, sample)
        calls = TOOL_FORMATS.get(self.tool_call_parser or "")
        self._calls = calls.fitted(self._render_sample) if calls else None
        if self.tool_call_parser and isinstance(self._calls, InlineFormat) and not shows_call:
            self.quirks |= {self.tool_call_parser}
        self.stop_tokens = self._calls.stop_tokens if self._calls else ()
        reasoning = REASONING_FORMATS.get(self.reasoning_parser or "")
        self.efforts = reasoning.efforts if reasoning else ()  # if set, it takes no others

    def with_defaults(self, variables: Mapping[str, Any]) -> Self:
        """Returns a copy in which a chat's variables default to these."""
        flag = "--default-chat-template-kwargs"
        if "today" in variables:
            raise InvalidRequestError(f"{flag} cannot set today. Use --chat-template-date.")
        check_effort(variables, None, self.efforts)
        read, other = self.screened(variables, flag), copy.copy(self)
        other.given_defaults, other._defaults = variables, self._defaults | read
        shaping = dict(sorted(read.items()))
        if self.cannot_stop_thinking and turns_thinking_off(variables, None):
            shaping[SWITCHES[0]] = False
        try:
            other.options = {**self.options, **({flag: json.dumps(shaping)} if shaping else {})}
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{flag} must hold only what JSON can.") from error
        return other

    def with_content_format(self, name: str) -> Self:
        """Returns a copy that is given content as strings, or as lists of parts for `openai`."""
        option = "chat_template_content_format"
        if name not in CONTENT_FORMATS:
            message = f"{option} must be one of {', '.join(CONTENT_FORMATS)}, not {brief(name)}."
            raise InvalidRequestError(message, option)
        if name == "auto":
            return self
        quirks = with_content_as(partial(self._fill, Chat(())), self.quirks, name == "openai")
        if quirks is None:
            message = f"The chat template cannot read content in the {option} {name}. Use auto."
            raise InvalidRequestError(message, option)
        other = copy.copy(self)
        if quirks != self.quirks:
            other.quirks, other.options = quirks, {**self.options, option: name}
        return other

    def screened(self, variables: Mapping[str, Any], field: str) -> dict[str, Any]:
        """Returns the variables that the template reads. The others are logged or refused."""
        unread = [name for name in variables if name not in self.variables]
        problems = [
            Problem(f"{field} cannot set {name}, which comes from the request itself.")
            for name in _RESERVED.intersection(unread)
        ]
        if variables.get("documents") and "documents" in unread:
            problems.append(Problem("The chat template cannot show documents. Use a message."))
        problems += typos("variable of the chat template", unread, self.variables)
        refuse(problems, lambda message, _: InvalidRequestError(message, field))
        log_ignored("template variable", unread, "The chat template does not read it.")
        return {name: value for name, value in variables.items() if name in self.variables}

    def clock_date(self, variables: Mapping[str, Any]) -> str | None:
        """Returns today's date if the template reads it and the flag or `variables` ask for it."""
        wanted = variables.get("today", self._defaults["today"])
        return date.today().isoformat() if self.reads_date and wanted == CLOCK else None

    def render(self, chat: Chat) -> str:
        if chat.continue_final_message and chat.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        chat = chat._replace(tools=tools_in_form(chat.tools, self.quirks))
        if not chat.continue_final_message:
            text = self._fill(chat, self.in_form(chat.messages, chat.tools))
            if self._calls and chat.add_generation_prompt:
                text += self._calls.reopening(text)
            return text
        *earlier, last = chat.messages
        if "tool_calls" in last:
            raise InvalidRequestError(
                "continue_final_message would cut off the final message's tool_calls.",
                "continue_final_message",
            )
        *texts, text = last["content"]
        last = last | {"content": [*texts, f"{text}{_END_MARK} "]}
        return _cut_at_mark(self._fill(chat, self.in_form([*earlier, last], chat.tools)))

    def render_as_given(self, chat: Chat) -> str:
        """Renders messages that are already in the template's form, such as a reranker's pair."""
        return self._fill(chat, [*chat.messages])

    def require_all_shown(self, chat: Chat) -> None:
        """Refuses a chat of which the template would leave out a message, part, call or tool."""
        tracer = Tracer(chat.messages, chat.tools)
        traced = self.render(chat._replace(messages=tracer.messages, tools=tracer.tools))
        if place := tracer.first_missing(traced):
            what = next((x for x in ("tool_calls", "tools") if x in place), "all of these messages")
            raise InvalidRequestError(
                f"This model's chat template cannot show {what}. It leaves out {place}. "
                "Give a template that can with --chat-template.",
                "tools" if what == "tools" else "messages",
            )

    def in_form(self, messages: Sequence[Message], tools: Sequence[Message]) -> list[Message]:
        """Returns validated messages as the template is given them."""
        messages = self._calls.arranged(messages) if self._calls else messages
        try:
            return in_form(messages, self.quirks, tools)
        except RecursionError as error:  # in writing a past call's arguments as JSON
            raise InvalidRequestError("The chat is nested too deeply.", "messages") from error

    def _render_sample(self, messages: Sequence[Message]) -> str:
        with suppress(InvalidRequestError):
            return self._fill(Chat((), [SAMPLE_TOOL]), in_form(messages, self.quirks))
        return ""

    def _fill(self, chat: Chat, messages: list[Message]) -> str:
        context = self._context(chat.variables)
        try:
            return self._template.render(
                context,
                messages=messages,
                tools=chat.tools or None,
                add_generation_prompt=chat.add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and these messages are its input
            message = f"The chat template refused these messages: {brief(str(error), 300)}"
            raise InvalidRequestError(message, "messages") from error

    def _context(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        context = {**self._defaults, **variables}
        context["today"] = self.clock_date(variables) or context["today"]
        if (strftime := date_formatter(context["today"])) is None:
            message = f"today must be {DATES}, not {brief(context['today'])}."
            raise InvalidRequestError(message, "chat_template_kwargs")
        return context | {"strftime_now": strftime}


def date_formatter(today: Any) -> Callable[[str], str] | None:
    """Returns a template's `strftime_now`, or None if `today` is not one of `DATES`."""
    if today in (NO_DATE, CLOCK):
        return lambda _: NO_DATE
    with suppress(TypeError, ValueError):
        return datetime.fromisoformat(today).strftime
    return None


def _cut_at_mark(text: str) -> str:
    """Cuts the prompt at `_END_MARK`. If the space after it is gone, the template trims text."""
    before, mark, after = text.rpartition(_END_MARK)
    if not mark:
        raise InvalidRequestError(
            "continue_final_message is set, but the chat template leaves the final message out.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only renders its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _sandbox() -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts keys."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlock, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    del environment.filters["random"], environment.globals["lipsum"]  # they would differ each time
    return environment
