"""Runs a window of entries at a time, and writes their rows in the order of the input."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from samebit.batch.entries import Entry, read_entries
from samebit.batch.output import OutputFile
from samebit.batch.rows import answer, body_of
from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError, brief
from samebit.server.api import Api
from samebit.server.options import ApiOptions
from samebit.server.reply import Json

# Finished rows wait for those before them, so the window is wider than the batch.
_WINDOW_BATCHES = 4
_WINDOW_CHARACTERS = 2**26


@dataclass
class Job:
    api: Api
    entries: Iterator[Entry]  # those still to do
    output: OutputFile
    settings: Json
    total: int | None  # unknown for a pipe

    async def run(self, on_row: Callable[[], None]) -> None:
        window: deque[tuple[int, asyncio.Task[Json]]] = deque()
        most, characters = _WINDOW_BATCHES * self.api.engine.args.max_num_seqs, 0

        async def write_oldest() -> int:
            self.output.append(await window[0][1])
            on_row()
            return window.popleft()[0]

        try:
            for entry in self.entries:
                characters += (size := len(entry.text))
                window.append((size, asyncio.create_task(answer(self.api, entry, self.settings))))
                while window and (len(window) >= most or characters > _WINDOW_CHARACTERS):
                    characters -= await write_oldest()
            while window:
                await write_oldest()
        finally:
            for _, task in window:
                task.cancel()
            await asyncio.gather(*(task for _, task in window), return_exceptions=True)


@contextmanager
def open_job(source: Path, target: Path, args: EngineArgs, options: ApiOptions) -> Iterator[Job]:
    """Both files are checked before the model loads."""
    try:
        with ExitStack() as stack:
            total = sum(1 for _ in _entries(source, stack)) if source.is_file() else None
            entries = _entries(source, stack)
            if target.is_file() and target.samefile(source):
                raise ConfigError("The output would overwrite the input.")
            output = stack.enter_context(closing(OutputFile(target)))
            output.resume(entries)
            api = stack.enter_context(Api(args, options))
            settings = {
                "system_fingerprint": api.engine.model.fingerprint,
                "seed": args.seed,
                "tool_call_parser": options.tool_call_parser,
                "reasoning_parser": args.reasoning_parser,
                "enable_auto_tool_choice": options.enable_auto_tool_choice,
                "max_model_len": args.max_model_len,
                "adapters": {
                    card["id"]: card["system_fingerprint"]
                    for card in api.catalog.cards()
                    if card["parent"]
                },
            }
            output.require_settings(settings)
            if source.is_file():
                _require_a_known_model(_entries(source, stack), api)
            yield Job(api, entries, output, settings, total)
    except OSError as error:
        raise ConfigError(f"{error.filename or target}: {error.strerror}.") from error


def _require_a_known_model(entries: Iterator[Entry], api: Api) -> None:
    """A file that was written for another service would get nothing but error rows."""
    known, unknown = [None, "", *(card["id"] for card in api.catalog.cards())], None
    for body in filter(None, map(body_of, entries)):
        if body.get("model") in known:
            return
        unknown = unknown or body["model"]
    if unknown:
        raise ConfigError(
            f"The input asks for the model {brief(unknown)}, and never for "
            f"{brief(api.catalog.default)}. Give that name to --served-model-name."
        )


def _entries(path: Path, stack: ExitStack) -> Iterator[Entry]:
    return stack.enter_context(closing(read_entries(stack.enter_context(path.open("rb")))))
