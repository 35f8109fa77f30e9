"""`samebit verify`: checks stored replies against the model."""

import json
import logging
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console

from samebit.cli.api_flags import api_options
from samebit.cli.engine_flags import check_engine_flags, engine_args
from samebit.cli.files import VERDICTS, file_errors, input_path, open_output, print_line
from samebit.cli.logs import log_to_stderr, silence_logs
from samebit.cli.runs import (
    add_model_flags,
    default_manifest,
    manifest_models,
    names_a_model,
    take_model,
)
from samebit.entrypoints.progress import progress_bar
from samebit.errors import ConfigError, brief

if TYPE_CHECKING:
    from samebit.commands.verify.run import Result

USAGE = "RECORDS... [MODEL] [FLAGS]"
_SOME_ALTERED, _SOME_UNCHECKED = 1, 3
_MOST_FIELDS = 40


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("records", metavar="RECORDS", help="Files or folders of requests with their replies.")
    add("--json", type=Path, metavar="FILE", help="Write the verdicts here too, as JSON lines.")
    add(
        "--last-hash",
        type=_hash,
        action="append",
        metavar="HASH",
        help="A hash from /last_record, which the chain must reach.",
    )
    add_model_flags(parser)


def _hash(text: str) -> str:
    if not re.fullmatch(r"[0-9a-f]{64}", digits := text.strip().lower()):
        raise ArgumentTypeError("must be 64 hexadecimal digits.")
    return digits


READERS = (take_model, check_engine_flags, api_options)


def run(flags: Namespace) -> int:
    """Check that stored replies are what the model gives for their requests."""
    from samebit.commands.runs.files import count_stored, files_in, read_stored
    from samebit.commands.verify.chains import ChainCheck
    from samebit.commands.verify.run import Verification

    flags.rehash_weights = True  # a verdict rests on the files themselves
    flags.speculation = False  # the records are the drafts
    args, paths = engine_args(flags), [*map(input_path, flags.runs)]
    log_to_stderr(logging.INFO)
    silence_logs(args)
    with file_errors(paths[0]), ExitStack() as stack:
        files, manifest = [file for own in paths for file in files_in(own)], default_manifest(flags)
        total, tally = count_stored(files), _Tally(has_files=len(files) > 1)
        verdicts = stack.enter_context(open_output("--json", flags.json, VERDICTS, *files))
        models = (
            None if names_a_model(flags) else stack.enter_context(closing(manifest_models(flags)))
        )
        verification = stack.enter_context(closing(Verification(args, api_options(flags), models)))
        # If standard output is a terminal, the verdicts themselves show the progress.
        advance = stack.enter_context(
            progress_bar("Records", total, enabled=not Console().is_terminal)
        )

        def on_result(result: "Result") -> None:
            advance()
            print_line(tally.add(result))
            if verdicts:
                verdicts.write(f"{json.dumps(result.as_json())}\n")

        chains = ChainCheck(flags.last_hash or (), may_begin=paths)
        verification.run(read_stored(files, manifest), chains, on_result)
    if not tally.counts:
        raise ConfigError(f"{flags.runs[0]} holds no records.")
    lost = [f"No record has the --last-hash {own}." for own in chains.missing_hashes()]
    for line in (*chains.summary(), *lost, *tally.summary()):
        print_line(line)
    if lost or tally.counts["altered"]:
        return _SOME_ALTERED
    return _SOME_UNCHECKED if tally.counts["authentic"] < tally.counts.total() else 0


class _Tally:
    """Counts the verdicts, the models that matched and the fields that were not checked."""

    def __init__(self, *, has_files: bool) -> None:
        self.counts, self._models, self._unchecked = Counter[str](), Counter[str](), set[str]()
        self._has_files = has_files

    def add(self, result: "Result") -> str:
        """Returns the result's line."""
        verdict, reason, choice, token, *_ = result.outcome
        self.counts[verdict] += 1
        if result.model:
            self._models[f"{result.model}, as {result.system_fingerprint}"] += 1
        if len(self._unchecked) < _MOST_FIELDS:
            self._unchecked.update(result.unchecked or ())
        line = f"{result.file}, line" if self._has_files else "Line"
        name = "" if result.custom_id is None else f" ({brief(result.custom_id)})"
        places = [f"choice {choice}"] * bool(choice) + [f"token {token}"] * (token is not None)
        where = f" at {', '.join(places)}" if places else ""
        return f"{line} {result.line}{name}: {_label(verdict)}{where}. {reason or ''}".rstrip()

    def summary(self) -> list[str]:
        lines = [f"{count} matched {model}." for model, count in self._models.items()]
        lines += [f"Not checked: {', '.join(sorted(self._unchecked))}."] * bool(self._unchecked)
        return [*lines, ", ".join(f"{n} {_label(own)}" for own, n in sorted(self.counts.items()))]


def _label(verdict: str) -> str:
    return verdict.replace("other_", "from other ")
