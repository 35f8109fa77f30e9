"""`samebit chat`: a chat in the terminal, with a local model or a server's."""

import dataclasses
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from typing import Any, TypeAlias

from rich.console import Console

from samebit.cli.engine_flags import add_engine_flags, engine_args
from samebit.engine.args import EngineArgs, checked
from samebit.engine.background import BackgroundEngine
from samebit.engine.flags import add_decided_flags
from samebit.engine.inputs.chats import render_chat
from samebit.engine.inputs.constraints import Constraints
from samebit.entrypoints.launch import open_engine
from samebit.errors import ConfigError, GenerationError, InvalidRequestError, RemoteError
from samebit.policy import flags as policy
from samebit.processing.replies.formats import REASONING_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser
from samebit.processing.replies.reasoning import THINK, Thinking
from samebit.processing.replies.selection import AUTO
from samebit.sampling_params import RequestOutputKind, SamplingParams

USAGE = "[MODEL] [FLAGS]"
_HELP = "/clear starts over, Ctrl-C stops a reply, /exit or Ctrl-D leaves, and /help shows this."
# Control characters are removed from replies, so that a model cannot drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Messages: TypeAlias = Sequence[dict[str, Any]]
# Yields each new piece of a reply's reasoning and content, and its finish reason once known.
Reply: TypeAlias = Callable[[Messages], Iterator[tuple[str, str, str | None]]]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--system-prompt", metavar="TEXT", help="A system message.")
    add("-q", "--quick", metavar="TEXT", help="Answer this one message and exit.")
    add("--temperature", type=float, metavar="X", help="Default: the model's, or 1.")
    add("--max-tokens", type=int, metavar="N", help="The most tokens in a reply.")
    add("--url", help="Chat with this OpenAI-compatible server, and load no model.")
    add("--model-name", metavar="NAME", help="The server's model. Default: its first.")
    add("--api-key", metavar="KEY", help="The server's key. Default: OPENAI_API_KEY.")
    add_decided_flags(parser, policy.CHAT)
    add_engine_flags(parser)


def _settings(flags: Namespace) -> dict[str, Any]:
    given = {"temperature": flags.temperature, "max_tokens": flags.max_tokens}
    settings = {name: value for name, value in given.items() if value is not None}
    SamplingParams(**settings)  # refuses a bad value
    return settings


def _check_place(flags: Namespace) -> None:
    args, default = checked(engine_args(flags)), EngineArgs()
    if flags.url is None and (flags.model_name or flags.api_key):
        raise ConfigError("--model-name and --api-key need --url.")
    changed = [
        policy.flag(name)
        for name, value in dataclasses.asdict(args).items()
        if name not in ("model", "seed") and value != getattr(default, name)
    ]
    if flags.url is not None and changed:
        raise ConfigError(f"With --url no model is loaded, so leave out {', '.join(changed)}.")


READERS = (_check_place, _settings)


def run(flags: Namespace) -> int:
    """Chat with a model in this terminal. Piped input is read as one message a line."""
    args, settings = engine_args(flags), _settings(flags)
    reply: Reply
    with ExitStack() as stack:
        if flags.url is None:
            if Console(stderr=True).is_terminal:
                print(f"Loading {args.model}...", file=sys.stderr)
            args = dataclasses.replace(args, reasoning_parser=args.reasoning_parser or AUTO)
            engine = stack.enter_context(closing(open_engine(args)))
            engine.model.chat_template()  # a model without one is refused before the first message
            reply, name = partial(_local_reply, engine, _params(engine, settings)), args.model
        else:
            from samebit.commands.client.chat import RemoteChat

            key = flags.api_key or os.environ.get("OPENAI_API_KEY")
            model = flags.model_name or flags.model_argument or flags.model
            settings |= {} if args.seed is None else {"seed": args.seed}
            remote = stack.enter_context(closing(RemoteChat(flags.url, key, model, settings)))
            reply, name = remote.reply, _CONTROL.sub("", remote.model)
        conversation = _Conversation(reply, flags.system_prompt)
        if flags.quick is not None:
            conversation.say(flags.quick)
        else:
            _converse(conversation, name)
    return 0


def _params(engine: BackgroundEngine, settings: Mapping[str, Any]) -> SamplingParams:
    values = {"max_tokens": None, **engine.model.sampling_defaults, **settings}
    if "max_tokens" in settings:
        values["min_tokens"] = min(values.get("min_tokens", 0), settings["max_tokens"])
    return SamplingParams(**values, output_kind=RequestOutputKind.DELTA)


def _local_reply(
    engine: BackgroundEngine, params: SamplingParams, messages: Messages
) -> Iterator[tuple[str, str, str | None]]:
    """Reasoning stays in the text where `<think>` shows it. Other markers would not be printed."""
    chat = render_chat(engine.model, messages)
    reasoning = REASONING_FORMATS.get(engine.model.reasoning_parser or "")
    splits = reasoning and THINK not in reasoning.openers
    request = engine.input_processor.process(
        "chat",
        {"prompt": chat},
        params,
        add_special_tokens=False,
        constraints=Constraints(continued=chat.continued) if splits else None,
    )
    parser = ReplyParser(request.constraints.layout if splits else Layout(Thinking.OVER))
    with closing(engine.results([request])) as results:
        for _, output in results:
            choice = output.outputs[0]
            piece = parser.push(choice.text, last=choice.finished())
            yield piece.reasoning, piece.content, choice.finish_reason


class _Conversation:
    """Keeps the messages of one chat, and prints the reply to each new one."""

    def __init__(self, reply: Reply, system: str | None) -> None:
        self._reply = reply
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening

    def clear(self) -> None:
        self._messages = self._opening

    def say(self, text: str) -> None:
        """Sends a message and streams the reply. An interrupted reply stays in the history."""
        messages, content, finish = [*self._messages, {"role": "user", "content": text}], "", None
        has_begun = False
        try:
            for reasoning, piece, finish in self._reply(messages):  # noqa: B007
                content, has_begun = content + piece, True
                print(_CONTROL.sub("", reasoning), end="", file=sys.stderr, flush=True)
                print(_CONTROL.sub("", piece), end="", flush=True)
        finally:
            if has_begun:
                print(flush=True)
                self._messages = [*messages, {"role": "assistant", "content": content}]
        if finish == "length":
            print("[Cut off by --max-tokens or by the end of the context.]", file=sys.stderr)


def _converse(conversation: _Conversation, model: str) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # importing it gives `input` editing and history

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        print(f"Chatting with {model}. {_HELP}")
    for line in _lines("\n> " if interactive else ""):
        if line in ("/exit", "/quit"):
            break
        if line == "/clear":
            conversation.clear()
        elif line in ("/help", "/?"):
            print(_HELP, file=sys.stderr)
        else:
            _say(conversation, line, interactive)


def _say(conversation: _Conversation, line: str, interactive: bool) -> None:
    try:
        conversation.say(line)
    except (KeyboardInterrupt, InvalidRequestError, GenerationError, RemoteError) as error:
        if not interactive:
            raise
        if not isinstance(error, KeyboardInterrupt):
            print(f"{error} /clear starts over.", file=sys.stderr)


def _lines(prompt: str) -> Iterator[str]:
    while True:
        try:
            line = input(prompt).removeprefix("\ufeff").strip()
        except EOFError:
            print(end="\n" * bool(prompt))
            return
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"The input is not {error.encoding} text.") from error
        except KeyboardInterrupt:
            if not prompt:
                raise
            continue  # at the prompt, Ctrl-C only discards the line
        if line:
            yield line
