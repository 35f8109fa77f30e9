"""Renders chats with a model's Jinja template, in a sandbox like that of transformers."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samebit.errors import ConfigError, InvalidRequestError, ModelError, brief, did_you_mean
from samebit.loading.files import read_json, read_text
from samebit.text.messages import Embed, clean_messages

# A real clock would change a request's answer overnight.
DEFAULT_TODAY = "2026-01-01"

_RESERVED = {"messages", "tools", "add_generation_prompt", "strftime_now", "raise_exception"}
_END_MARK = "SAMEBIT_END_OF_FINAL_MESSAGE"


def find_template(folder: Path, override: str | None) -> str | None:
    """The template's source: `override`, which is a file or the text itself, or the model's own."""
    if override is not None:
        if "{{" in override or "{%" in override:
            return override
        if not os.path.isfile(path := os.path.expanduser(override)):
            raise ConfigError(f"--chat-template {brief(override, 200)} is no file and no template.")
        return _template_in(Path(path)) if path.endswith(".json") else read_text(Path(path))
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    files = (folder / name for name in ("tokenizer_config.json", "chat_template.json"))
    return next(filter(None, map(_template_in, files)), None)


def find_tool_template(folder: Path) -> str | None:
    """The one that a few models keep for chats with tools."""
    if (path := folder / "additional_chat_templates" / "tool_use.jinja").exists():
        return read_text(path)
    return _template_in(folder / "tokenizer_config.json", "tool_use") or None


def _template_in(path: Path, name: str = "default") -> str:
    match read_json(path, optional=True).get("chat_template"):
        case str(source) if name == "default":
            return source
        case list(named):
            for entry in named:
                match entry:
                    case {"name": found, "template": str(source)} if found == name:
                        return source
    return ""


class ChatTemplate:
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
        self._reads_tools = "tools" in variables
        self._variables = variables - _RESERVED | {"today"}
        self._defaults = {**special_tokens, "documents": None, "today": today}

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        embed: Embed | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
    ) -> str:
        """`tools` are from `clean_tools`."""
        chat = clean_messages(messages, embed)
        if "tool_calls" not in self.source and any("tool_calls" in message for message in chat):
            raise _cannot_show("tool_calls", "messages")
        if continue_final_message and add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message needs add_generation_prompt to be false.",
                "continue_final_message",
            )
        if continue_final_message:
            chat[-1]["content"] += _END_MARK + " "
        context = self._context({} if variables is None else variables)
        try:
            text = self._template.render(
                context,
                messages=chat,
                tools=tools or None,
                add_generation_prompt=add_generation_prompt,
            )
        except Exception as error:  # a template is a program, and these messages are its input
            message = f"The chat template refused these messages: {brief(str(error), 300)}"
            raise InvalidRequestError(message, "messages") from error
        for name in (tool["function"]["name"] for tool in tools):
            if not self._reads_tools or not (name in text or json.dumps(name) in text):
                raise _cannot_show("tools", "tools")
        return _cut_at_mark(text) if continue_final_message else text

    def _context(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(variables, Mapping):
            message = f"chat_template_kwargs must be a mapping, not {brief(variables)}."
            raise InvalidRequestError(message, "chat_template_kwargs")
        for name in variables:
            if name not in self._variables:
                raise InvalidRequestError(
                    f"chat_template_kwargs sets {brief(name)}, which is not an option of this "
                    f"model's chat template.{did_you_mean(str(name), self._variables)}",
                    "chat_template_kwargs",
                )
        context = {**self._defaults, **variables}
        try:
            return context | {"strftime_now": datetime.fromisoformat(context["today"]).strftime}
        except (TypeError, ValueError) as error:
            message = (
                f"today must be a date such as {DEFAULT_TODAY}, not {brief(context['today'])}."
            )
            raise InvalidRequestError(message, "chat_template_kwargs") from error


def _cannot_show(what: str, param: str) -> InvalidRequestError:
    remedy = "Give one that can with --chat-template."
    return InvalidRequestError(f"This model's chat template cannot show {what}. {remedy}", param)


def _cut_at_mark(text: str) -> str:
    """The space after the mark shows whether the template trims what it is given."""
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
