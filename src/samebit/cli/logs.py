"""Where the commands' logs go. As a library, samebit leaves that to its caller."""

import logging

from rich.console import Console

from samebit.engine.args import EngineArgs


def log_to_stderr(level: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("samebit").setLevel(level)


def quieten(args: EngineArgs, console: Console) -> None:
    """For commands that work through a file, and show their own progress on a terminal."""
    args.disable_log_requests |= not args.enable_log_requests
    args.enable_log_requests = False  # it has had its effect, so start-up must not call it inert
    args.disable_log_stats |= console.is_terminal
