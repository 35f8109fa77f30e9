"""One run of `samebit run-batch`: its files, its engine, and the entries still to do."""

from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from samebit.commands.batch.entries import Entry, count_entries, open_entries
from samebit.commands.batch.memory import MAX_ENTRY_CHARACTERS
from samebit.commands.batch.output import OutputFile
from samebit.commands.batch.rows import Row, body_of, settings_of
from samebit.commands.batch.window import process_in_order
from samebit.engine.args import EngineArgs
from samebit.engine.startup.revisions import revision_0_hint
from samebit.entrypoints.server.extra_models import models_to_serve, served_names
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Json
from samebit.entrypoints.server.options import ApiOptions
from samebit.errors import ConfigError, brief
from samebit.processing.replies.selection import NONE


@dataclass
class Job:
    """One run of a batch: the API, the entries still to answer, and the output file."""

    api: Api
    entries: Iterator[Entry]  # those still to do
    output: OutputFile
    settings: Json
    total: int | None  # unknown for a pipe

    async def run(self, on_row: Callable[[], None]) -> None:
        manifest = self.api.manifest().as_json(with_templates=False)

        def start(entry: Entry) -> tuple[int, Coroutine[Any, Any, Row]]:
            row = Row(self.api, entry, self.settings, manifest)
            return row.size, row.answer()

        def write(row: Row) -> None:
            self.output.add(*row.finish())
            on_row()

        await process_in_order(self.entries, start, write, self.api.engine.args.total_num_seqs)


@contextmanager
def open_job(source: Path, target: Path, args: EngineArgs, options: ApiOptions) -> Iterator[Job]:
    """Opens a job. Both files are checked before the model loads."""
    with ExitStack() as stack:
        total = count_entries(source)
        entries = stack.enter_context(open_entries(source, MAX_ENTRY_CHARACTERS))
        if target.is_file() and target.samefile(source):
            raise ConfigError("The output would overwrite the input.")
        output = stack.enter_context(closing(OutputFile(target)))
        output.resume(entries)
        if output.settings:
            args, options = _with_parsers_left_off(args, options, output.settings)
        if source.is_file():
            with open_entries(source, MAX_ENTRY_CHARACTERS) as again:
                names = [n for _, own in models_to_serve(args, options) for n in served_names(own)]
                _require_a_known_model(again, names)
        api = stack.enter_context(Api(args, options))
        hint = "" if output.revision else revision_0_hint(api.engine.model, args)
        output.require_settings(settings := settings_of(api), hint, api.engine.model.respelled)
        yield Job(api, chain(output.failed_entries(), entries), output, settings, total)


def _with_parsers_left_off(
    args: EngineArgs, options: ApiOptions, begun_with: Json
) -> tuple[EngineArgs, ApiOptions]:
    """An output that was begun without a parser resumes without it, unless a flag asks for one."""
    if not (args.reasoning_parser or begun_with.get("reasoning_parser")):
        args = replace(args, reasoning_parser=NONE)
    is_asked_for = options.tool_call_parser or options.enable_auto_tool_choice
    if not (is_asked_for or begun_with.get("tool_call_parser")):
        options = replace(options, tool_call_parser=NONE)
    return args, options


def _require_a_known_model(entries: Iterator[Entry], names: Sequence[str]) -> None:
    """Refuses a file that names only other models, which would get nothing but error rows."""
    known, unknown = [None, "", *names], None
    for body in filter(None, map(body_of, entries)):
        if body.get("model") in known:
            return
        unknown = unknown or body["model"]
    if unknown:
        raise ConfigError(
            f"The input asks for the model {brief(unknown)}, and never for "
            f"{brief(names[0])}. Give that name to --served-model-name."
        )
