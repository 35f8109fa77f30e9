"""The entry point. A user's mistake ends in one line on standard error."""

import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from samebit.cli.audit import audit
from samebit.cli.bench import bench
from samebit.cli.chat import chat
from samebit.cli.run_batch import run_batch
from samebit.cli.serve import serve
from samebit.cli.verify import verify
from samebit.errors import SamebitError
from samebit.version import __version__

# As in vLLM, these flags take every word up to the next flag.
_LIST_FLAGS = {"--served-model-name", "--lora-modules", "--api-key"}
_SHORT_FLAGS = {"-tp": "--tensor-parallel-size", "-dp": "--data-parallel-size"}
_CLIENTS = {"audit", "bench"}  # they take one key, which a URL may follow
_JUDGES = {"audit", "verify"}  # their exit status 1 is a verdict

app = typer.Typer(
    add_completion=False,
    rich_markup_mode=None,  # its tables cut long flags short
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(serve)
app.command()(chat)
app.command()(run_batch)
app.command()(bench)
app.command()(audit)
app.command()(verify)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"samebit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve language models, with the same bits for a request whatever else is going on."""


def main() -> None:
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Returns the exit status. For an error it is 2 if the command line is at fault, or 1."""
    try:
        return int(app([*_respelt(arguments)] or ["--help"], "samebit", standalone_mode=False) or 0)
    except typer.Abort:
        return 130
    except (typer.TyperException, SamebitError) as error:
        is_usage = isinstance(error, typer.TyperException)
        message = error.format_message() if isinstance(error, typer.TyperException) else str(error)
        print(f"samebit: error: {' '.join(message.splitlines())}", file=sys.stderr)
        return 2 if is_usage or _JUDGES.intersection(arguments[:1]) else 1


def _respelt(arguments: Sequence[str]) -> Iterator[str]:
    """Underscores in flags become dashes, and a list flag is repeated before each of its words."""
    flag, words = "", 0
    list_flags = () if _CLIENTS.intersection(arguments[:1]) else _LIST_FLAGS
    for argument in arguments:
        if argument.startswith("-"):
            name, equals, value = argument.partition("=")
            flag = name.replace("_", "-") if name.startswith("--") else _SHORT_FLAGS.get(name, name)
            words = bool(equals)
            yield flag + equals + value
        else:
            if flag in list_flags and words:
                yield flag
            words += 1
            yield argument
