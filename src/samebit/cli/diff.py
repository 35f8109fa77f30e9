"""`samebit diff`: compares two runs, or one run with another model."""

import logging
import sqlite3
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, closing
from pathlib import Path

from samebit.cli.api_flags import api_options
from samebit.cli.engine_flags import check_engine_flags, engine_args
from samebit.cli.files import (
    DIFF_PAGE,
    DIFF_REPORT,
    file_errors,
    input_path,
    open_output,
    print_line,
)
from samebit.cli.logs import log_to_stderr, silence_logs
from samebit.cli.runs import (
    add_model_flags,
    default_manifest,
    manifest_models,
    names_a_model,
    take_model,
)
from samebit.errors import ConfigError

USAGE = "A (B | MODEL) [FLAGS]"
_DIFFERENT, _TROUBLE = 1, 2


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("records", metavar="A", help="A batch's output, or a file or a folder of records.")
    add("--json", type=Path, metavar="FILE", help="Write the report here too, as JSON.")
    add("--html", type=Path, metavar="FILE", help="Write a page with the texts side by side.")
    add(
        "--stored-logprobs",
        action="store_true",
        help="Do not load a run's own model for the logprobs that its records lack.",
    )
    add_model_flags(parser)


def _check_sides(flags: Namespace) -> None:
    if len(flags.runs) + names_a_model(flags) != 2:
        raise ConfigError(
            "diff takes two runs, or one run and the MODEL or flags to rescore it with."
        )


READERS = (take_model, check_engine_flags, api_options, _check_sides)


def run(flags: Namespace) -> int:
    """Show what changed between two runs of the same requests, or under another model."""
    try:
        with file_errors(flags.runs[0]), ExitStack() as stack:
            return _compare(flags, stack)
    except sqlite3.OperationalError as error:
        raise ConfigError(
            f"The runs do not fit in a temporary file: {error}. Set TMPDIR."
        ) from error


def _compare(flags: Namespace, stack: ExitStack) -> int:
    from samebit.commands.diff.own_models import OwnModels
    from samebit.commands.diff.report import Report
    from samebit.commands.diff.rescoring import rescore
    from samebit.commands.diff.store import Side, Store
    from samebit.commands.diff.two_runs import compare_runs
    from samebit.commands.runs.files import files_in, read_stored
    from samebit.entrypoints.server.openai.api import Api

    args, options, manifest = engine_args(flags), api_options(flags), default_manifest(flags)
    log_to_stderr(logging.INFO)
    silence_logs(args)
    sides: tuple[Side, ...] = ("a", "b")
    paths = dict(zip(sides, flags.runs, strict=False))
    files = {side: files_in(input_path(path)) for side, path in paths.items()}
    inputs = [file for own in files.values() for file in own]
    data = stack.enter_context(open_output("--json", flags.json, DIFF_REPORT, *inputs))
    page = stack.enter_context(open_output("--html", flags.html, DIFF_PAGE, flags.json, *inputs))
    store = stack.enter_context(closing(Store()))
    for side, own in files.items():
        if not store.add(side, read_stored(own, manifest)):
            raise ConfigError(f"{paths[side]} holds no records.")
    names = {side: str(paths[side]) if side in paths else None for side in sides}
    report = Report(names, store.fingerprints, print_line, data.write if data else None)
    report.lacks([f"{place} was cut short, and is left out." for place in store.torn])
    models = stack.enter_context(closing(manifest_models(flags)))
    own_models = OwnModels(store, None if flags.stored_logprobs else models, args.total_num_seqs)
    if "b" in paths:
        compare_runs(store, own_models, report)
    else:
        if not (flags.model_argument or flags.model):
            args, options = models.changed(store.only_manifest(), args, options)
        rescore(store, own_models, report, lambda: Api(args, options))
    report.finish()
    if page:
        page.write(report.page())
    if report.counts.keys() - {"equal", "skipped"}:
        return _DIFFERENT
    return _TROUBLE if report.counts["skipped"] or report.is_incomplete else 0
