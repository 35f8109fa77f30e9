"""The entry point of the `samebit` command. A user's mistake gives one line on standard error."""

import gc
import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from samebit.cli.checks import check_flags
from samebit.cli.logs import log_to_stderr
from samebit.cli.parser import CommandParser, Parser, UsageError
from samebit.errors import SamebitError
from samebit.policy import absent
from samebit.version import __version__

# Each has a module with `USAGE`, `add_arguments(parser)` and `run(flags)`, which returns the exit
# status and whose docstring is the help. A module imports FastAPI and httpx only inside `run`, so
# that the help does not wait for them. It may have `READERS` for `check_flags`.
COMMANDS = ("serve", "chat", "run-batch", "bench", "audit", "verify", "diff", "cache")
_VERDICT_COMMANDS = {"audit", "verify", "diff"}  # their status 1 is a verdict, so an error is 2


def command_module(name: str) -> ModuleType:
    return import_module(f"samebit.cli.{name.replace('-', '_')}")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may lack users' characters
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.argv[1:2] == ["serve"]:
        gc.disable()  # until it listens: start-up makes little garbage, and much to look through
    status = run(sys.argv[1:])
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # Python would try again as it exits, and change the status to 120
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)


def run(arguments: Sequence[str]) -> int:
    """Runs a command line and returns its exit status.

    An error gives 1, or 2 if the flags cannot be parsed or the subcommand uses 1 for a verdict.
    """
    failed = 2 if _VERDICT_COMMANDS.intersection(arguments[:1]) else 1
    try:
        if remedy := absent.COMMANDS.get("".join(arguments[:1])):
            raise UsageError(f"There is no command {arguments[0]}. {remedy}")
        named = [name for name in arguments[:1] if name in COMMANDS]
        flags = build_parser(*named).parse_args(arguments or ["--help"])
        log_to_stderr(logging.WARNING)
        module = command_module(flags.command)
        check_flags(flags.parser, flags, getattr(module, "READERS", ()))
        return int(module.run(flags))
    except KeyboardInterrupt:
        return 130
    except UsageError as error:
        _print_error(str(error))
        return 2
    except SamebitError as error:
        _print_error(str(error))
    except SystemExit as stop:  # argparse exits with 0 after the help, Rich with 1 on a closed pipe
        return failed if stop.code else 0
    except BrokenPipeError:  # the reader has left, as `head` does
        pass
    except BaseException:  # a panic in a Rust library is not an Exception
        with suppress(Exception):
            traceback.print_exc()
    return failed


def build_parser(*names: str) -> Parser:
    """Returns a parser of these commands, or else of all."""
    parser = Parser(
        prog="samebit",
        description="Serve language models, with the same bits for a request whatever else is "
        "going on.",
    )
    parser.add_argument("--version", action="version", version=f"samebit {__version__}")
    subparsers = parser.add_subparsers(
        title="commands",
        dest="command",
        metavar="COMMAND",
        prog="samebit",
        required=True,
        parser_class=CommandParser,
    )
    for name in names or COMMANDS:
        module = command_module(name)
        summary, usage = module.run.__doc__, f"%(prog)s {module.USAGE}"
        command = subparsers.add_parser(name, help=summary, description=summary, usage=usage)
        module.add_arguments(command)
        command.set_defaults(parser=command)
    return parser


def _print_error(message: str) -> None:
    with suppress(OSError):
        print(f"samebit: error: {' '.join(message.splitlines())}", file=sys.stderr)
