"""`samebit cache`: lists and clears the caches on disk."""

import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import suppress

from samebit.cli.files import file_errors, print_line
from samebit.cli.parser import folder_path
from samebit.disk.entry import Entry
from samebit.disk.folder import CacheFolder, StoredFile
from samebit.disk.places import kv_folder, weight_folder
from samebit.engine.startup.memory import size
from samebit.errors import ConfigError, brief

USAGE = "[list | clear] [--kv-cache-dir DIR]"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "action",
        nargs="?",
        choices=("list", "clear"),
        default="list",
        help="Clearing is safe while servers run. Default: %(default)s.",
    )
    parser.add_argument(
        "--kv-cache-dir",
        type=folder_path,
        metavar="DIR",
        help="Act on the prefix cache in this folder, and not on the weight cache.",
    )


def run(flags: Namespace) -> int:
    """List or clear the weight cache, or a prefix cache on disk."""
    if flags.kv_cache_dir and not flags.kv_cache_dir.is_dir():
        raise ConfigError(f"--kv-cache-dir {brief(str(flags.kv_cache_dir), 200)} is not a folder.")
    folder = kv_folder(str(flags.kv_cache_dir)) if flags.kv_cache_dir else weight_folder()
    with file_errors(folder.path):
        files = folder.clear() if flags.action == "clear" else folder.files()
    if flags.action == "clear":
        print_line(f"Deleted {_total(files)} from {folder.path}.")
        return 0
    for file in () if flags.kv_cache_dir else reversed(files):
        print_line(f"{size(file.size_bytes):>10}  {_time(file)}  {_title(folder, file)}")
    span = f", last used from {_time(files[0])} to {_time(files[-1])}" if files else ""
    print_line(f"{folder.path} holds {_total(files)}{span * bool(flags.kv_cache_dir)}.")
    return 0


def _total(files: Sequence[StoredFile]) -> str:
    count = "1 entry" if len(files) == 1 else f"{len(files)} entries"
    return f"{count} ({size(sum(file.size_bytes for file in files))})"


def _time(file: StoredFile) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(file.used_ns // 10**9))


def _title(folder: CacheFolder, file: StoredFile) -> str:
    with suppress(OSError):
        return str(Entry(folder.path / file.name).facts["title"])
    return "(damaged)"
