"""The files that commands are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from samebit.errors import ConfigError, brief

STANDARD = Path("-")


def input_path(given: Path) -> Path:
    return Path("/dev/stdin") if given == STANDARD else given


def check_output(flag: str, path: Path | None, *others: Path | None) -> None:
    """Before the work, so that none is lost. `others` are the command's other files."""
    if path is None:
        return
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise ConfigError(f"{flag} {brief(str(path))} is not a place for a file.")
    for other in filter(None, others):
        if path.resolve() == other.resolve() or (
            path.is_file() and other.is_file() and path.samefile(other)
        ):
            raise ConfigError(f"{flag} would overwrite {brief(str(other))}.")


@contextmanager
def blaming_files(likeliest: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(f"{error.filename or likeliest}: {error.strerror}.") from error
