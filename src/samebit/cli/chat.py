"""`samebit chat`: a chat in the terminal, with a local model or a server's."""

import dataclasses
import json
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from rich.console import Console

from samebit.cli.engine_flags import add_engine_flags, engine_args
from samebit.cli.parser import folder_path
from samebit.commands.client.attachments import image_part, typed_path
from samebit.engine.args import EngineArgs, checked
from samebit.engine.flags import add_decided_flags
from samebit.entrypoints.launch import open_engine
from samebit.errors import ConfigError, EngineDeadError, InvalidRequestError, SamebitError, brief
from samebit.policy import flags as policy
from samebit.processing.replies.selection import AUTO
from samebit.sampling_params import SamplingParams

if TYPE_CHECKING:
    from samebit.commands.client.chat import RemoteChat
    from samebit.commands.client.local_chat import LocalChat

_Chat: TypeAlias = "LocalChat | RemoteChat"

USAGE = "[MODEL] [FLAGS]"
_HELP = (
    "/image FILE attaches a picture to the next message, /clear starts over, /seed shows the last "
    "reply's seed, /save DIR keeps the conversation as records, Ctrl-C stops a reply, /exit or "
    "Ctrl-D leaves, and /help shows this."
)
# Control characters are removed from replies, so that a model cannot drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--system-prompt", metavar="TEXT", help="A system message.")
    add("-q", "--quick", metavar="TEXT", help="Answer this one message and exit.")
    add(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="Attach it to the first message.",
    )
    add("--temperature", type=float, metavar="X", help="Default: the model's, or 1.")
    add("--max-tokens", type=int, metavar="N", help="The most tokens in a reply.")
    add("--show-seed", action="store_true", help="Show the seed after each reply.")
    add("--record", type=folder_path, metavar="DIR", help="Save each reply here as a record.")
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
    images = [*map(image_part, flags.image)]
    chat: _Chat
    with ExitStack() as stack:
        if flags.url is None:
            from samebit.commands.client.local_chat import LocalChat

            if Console(stderr=True).is_terminal:
                print(f"Loading {args.model}...", file=sys.stderr)
            args = dataclasses.replace(args, reasoning_parser=args.reasoning_parser or AUTO)
            chat = LocalChat(stack.enter_context(closing(open_engine(args))), settings)
        else:
            from samebit.commands.client.chat import RemoteChat

            key = flags.api_key or os.environ.get("OPENAI_API_KEY")
            model = flags.model_name or flags.model_argument or flags.model
            settings |= {} if args.seed is None else {"seed": args.seed}
            chat = stack.enter_context(closing(RemoteChat(flags.url, key, model, settings)))
        conversation = _Conversation(chat, flags.system_prompt, flags.record, flags.show_seed)
        conversation.images += images
        if flags.quick is not None:
            conversation.say(flags.quick)
        else:
            _converse(conversation, _CONTROL.sub("", chat.model))
    return 0


class _Conversation:
    """Keeps the messages of one chat, and prints the reply to each new one."""

    def __init__(
        self,
        chat: _Chat,
        system: str | None,
        folder: Path | None,
        shows_seed: bool,
    ) -> None:
        self._chat, self._folder, self._shows_seed = chat, folder, shows_seed
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.clear()
        if folder:
            self.save(folder)  # so that a bad folder is refused before the first message

    def clear(self) -> None:
        self._messages: list[dict[str, Any]] = self._opening
        self.images: list[dict[str, Any]] = []  # for the next message
        self._exchanges: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._saved = Counter[Path]()  # how many of them each folder has

    def show_seed(self) -> None:
        reply = self._exchanges[-1][1] if self._exchanges else {}
        seed, made_by = reply.get("seed"), brief(reply.get("system_fingerprint"), 80)
        shown = f"Seed {seed}, fingerprint {made_by}" if isinstance(seed, int) else "No seed"
        print(f"[{shown}.]", file=sys.stderr)

    def save(self, folder: Path) -> str:
        """Appends the finished replies that the folder lacks. Returns a line that says so."""
        from samebit.entrypoints.server.recording.chain import ChainWriter
        from samebit.entrypoints.server.recording.recorder import record_fields

        manifest, key = self._chat.manifest(), folder.resolve()
        with closing(ChainWriter(folder)) as chain:
            for request, response in self._exchanges[self._saved[key] :]:
                fields = record_fields(
                    "/v1/chat/completions", json.dumps(request).encode(), response
                )
                chain.append(manifest, fields)
                self._saved[key] += 1
            return f"[Replies saved: {self._saved[key]}. The last hash is {chain.last.hash}.]"

    def say(self, text: str) -> None:
        """Sends a message and streams the reply. An interrupted reply stays in the history."""
        given = [*self.images, {"type": "text", "text": text}] if self.images else text
        messages, content, finish = [*self._messages, {"role": "user", "content": given}], "", None
        self.images, has_begun = [], False

        def on_end(request: dict[str, Any], response: dict[str, Any]) -> None:
            self._exchanges.append((request, response))

        try:
            for reasoning, piece, finish in self._chat.reply(messages, on_end):  # noqa: B007
                content, has_begun = content + piece, True
                print(_CONTROL.sub("", reasoning), end="", file=sys.stderr, flush=True)
                print(_CONTROL.sub("", piece), end="", flush=True)
        finally:
            if has_begun:
                print(flush=True)
                self._messages = [*messages, {"role": "assistant", "content": content}]
        if finish == "length":
            print("[Cut off by --max-tokens or by the end of the context.]", file=sys.stderr)
        if self._shows_seed:
            self.show_seed()
        if self._folder:
            self.save(self._folder)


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
        try:
            _take(conversation, line)
        except (KeyboardInterrupt, SamebitError) as error:
            if not interactive or isinstance(error, EngineDeadError):
                raise
            if not isinstance(error, KeyboardInterrupt):
                print(f"{error} /clear starts over.", file=sys.stderr)


def _take(conversation: _Conversation, line: str) -> None:
    match line.split(maxsplit=1):
        case ["/clear"]:
            conversation.clear()
        case ["/seed"]:
            conversation.show_seed()
        case ["/save", folder]:
            print(conversation.save(folder_path(folder)), file=sys.stderr)
        case ["/image", typed]:
            conversation.images.append(image_part(typed_path(typed)))
            print(f"[Images for the next message: {len(conversation.images)}.]", file=sys.stderr)
        case ["/help" | "/?" | "/save" | "/image"]:
            print(_HELP, file=sys.stderr)
        case _:
            conversation.say(line)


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
