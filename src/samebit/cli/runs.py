"""The flags with which `verify` and `diff` find the models that made their records."""

from argparse import SUPPRESS, ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from samebit.cli.api_flags import add_api_flags, api_options
from samebit.cli.engine_flags import add_engine_flags, engine_args
from samebit.cli.files import STDIO, file_errors
from samebit.cli.logs import silence_logs
from samebit.engine.args import EngineArgs, checked
from samebit.engine.manifest import SETTINGS, SOURCES, Manifest, changed_settings
from samebit.errors import ConfigError, InvalidRequestError, brief
from samebit.loading.files import read_json
from samebit.loading.gguf.header import MAGIC

if TYPE_CHECKING:
    from samebit.commands.runs.models import ManifestModels


def add_model_flags(parser: ArgumentParser) -> None:
    """Call it last, after adding `records`. `take_model` reads the positional arguments."""
    add = parser.add_argument
    add(
        "--local",
        type=Path,
        action="append",
        metavar="PATH",
        help="A local model, tokenizer or adapter that a manifest names, or a folder with some.",
    )
    add("--manifest", type=Path, metavar="FILE", help="A server's /manifest, for saved replies.")
    add_api_flags(parser)
    add_engine_flags(parser)
    add("more_records", nargs="*", help=SUPPRESS)


def take_model(flags: Namespace) -> None:
    """Sorts the positional arguments into `runs` and a last MODEL, if there is one."""
    words = [flags.records, *filter(None, [flags.model_argument]), *flags.more_records]
    has_model = len(words) > 1 and not _is_a_run(Path(words[-1]))
    flags.model_argument = words.pop() if has_model else None
    flags.runs, flags.more_records = [*map(Path, words)], []


def _is_a_run(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_dir():
            return not any(any(path.glob(own)) for own in ("config.json", "*.gguf", "*/*.gguf"))
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(MAGIC)) != MAGIC
        if path.exists():  # a pipe
            return True
    return path == STDIO or path.suffix.lower() in (".jsonl", ".json", ".ndjson")


def default_manifest(flags: Namespace) -> Manifest | None:
    from samebit.commands.runs.files import read_manifest

    for path in flags.local or ():
        with file_errors(path):
            path.stat()
    try:
        return read_manifest(read_json(flags.manifest)) if flags.manifest else None
    except InvalidRequestError as error:
        raise ConfigError(f"--manifest {brief(str(flags.manifest))}: {error}") from error


def names_a_model(flags: Namespace) -> bool:
    """Whether the flags say anything that decides an answer."""
    options = api_options(flags)
    return bool(
        flags.model_argument
        or flags.model
        or changed_settings(checked(engine_args(flags)), SETTINGS + SOURCES)
        or options.lora_modules
        or options.extra_models
        or options.tool_call_parser
    )


def manifest_models(flags: Namespace) -> "ManifestModels":
    """Of the flags, its models take only those that cannot change an answer."""
    from samebit.commands.runs.models import ManifestModels

    defaults = {name: getattr(EngineArgs(), name) for name in SETTINGS + SOURCES}
    silence_logs(args := replace(engine_args(flags), **defaults))
    return ManifestModels(args, flags.local or ())
