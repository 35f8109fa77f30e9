"""Sets up logging for the command line. Used as a library, samebit leaves that to its caller."""

import logging
import os
import traceback
from typing import Any

from samebit.engine.args import EngineArgs


class _Formatter(logging.Formatter):
    """Logs tracebacks without the exceptions' messages, which may quote a request."""

    def formatException(self, ei: Any) -> str:  # noqa: N802
        """Returns the frames and the type of an error and of each of its causes."""
        parts: dict[int, str] = {}
        error = ei[1]
        while error is not None and id(error) not in parts:
            frames, kind = "".join(traceback.format_tb(error.__traceback__)), type(error).__name__
            parts[id(error)] = f"Traceback (most recent call last):\n{frames}{kind}"
            error = error.__cause__ or error.__context__
        return "\n\nThat led to:\n\n".join(reversed(parts.values()))


def log_to_stderr(level: int) -> None:
    """Logs from `level` up, unless VLLM_LOGGING_LEVEL names another."""
    chosen = os.environ.get("VLLM_LOGGING_LEVEL", "").upper()
    level = logging.getLevelNamesMapping().get(chosen, level)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("samebit").setLevel(level)


def silence_logs(args: EngineArgs) -> None:
    """Turns off the log line for each request, and on a terminal the throughput log too.

    It is for the commands that process a file and show a progress bar.
    """
    from rich.console import Console  # slow, and a server needs none of it

    args.disable_log_requests |= not args.enable_log_requests
    args.disable_log_stats |= Console(stderr=True).is_terminal
