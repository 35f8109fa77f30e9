"""Finds the files that an engine with new weights starts from, and keeps those that it may need."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self, TypeAlias

from samebit.backends.cpu.machine import usable_cores
from samebit.engine.args import EngineArgs
from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import INDEX_FILE, shard_names
from samebit.loading.file_watch import FileWatch
from samebit.loading.hub import SMALL_FILES, ModelSource
from samebit.loading.sources import find_model
from samebit.loading.tensor_files import Tensors, require_finite, write_tensors
from samebit.loading.vision import PROCESSOR_FILES

NewWeights: TypeAlias = str | os.PathLike[str] | Tensors


@dataclass
class Checkpoint:
    """The settings that load one version of the weights, for as long as their files last."""

    args: EngineArgs
    watch: FileWatch  # from before a folder of the user's was read
    private: TemporaryDirectory[str] | None = None

    @classmethod
    def of(cls, args: EngineArgs) -> Self:
        """For the model that an engine starts with. One from the Hub never changes."""
        folder, paths = Path(os.path.expanduser(args.model)), list[Path]()
        with suppress(ModelError):  # which loading will report
            paths = _files_of(folder) if os.path.isdir(folder) else []
        return cls(
            args,
            FileWatch(
                paths if any(own.suffix == ".safetensors" and own.exists() for own in paths) else []
            ),
        )

    def kept(self) -> Self:
        """Returns a private copy of a user's folder, unless that has changed since it was read."""
        folder = Path(os.path.expanduser(self.args.model))
        if self.private or not self.watch.has_files:
            return self
        with self.watch, _private_folder(folder.name) as (private, copy):
            _copy(_files_of(folder), folder, copy)
        args = replace(self.args, model=str(copy), weight_cache="off")
        return replace(self, args=args, watch=FileWatch([]), private=private)

    def close(self) -> None:
        if self.private:
            self.private.cleanup()


class FirstModel:
    """The model that an engine started with, from which new weights take the files they lack."""

    def __init__(self, args: EngineArgs) -> None:
        path = os.path.expanduser(args.model)
        is_local = os.path.exists(path)
        self.args = replace(args, model=str(Path(path).absolute())) if is_local else args
        self._copy = Checkpoint(self.args, FileWatch([]))

    def kept(self) -> EngineArgs:
        """Copies all but the weights at the first call, since trainers delete old checkpoints."""
        folder = Path(self.args.model)
        has_files = folder.is_absolute() and (folder / "config.json").is_file()
        if has_files and not self._copy.private and self.args.ray_address is None:
            with _private_folder(folder.name) as (private, copy):
                _copy(_all_but_weights(folder), folder, copy)
            self._copy = Checkpoint(replace(self.args, model=str(copy)), FileWatch([]), private)
        return self._copy.args

    def close(self) -> None:
        self._copy.close()


def updated(first: EngineArgs, weights: NewWeights) -> Checkpoint:
    """What `weights` lack of a whole model comes from `first`, the model at start-up.

    The weight cache is off, since each version is read once.
    """
    private, watch = None, FileWatch([])
    if not isinstance(weights, str | os.PathLike):
        with _private_folder("weights") as (private, folder):
            write_tensors(weights, folder)
            _borrow(first, folder)
    elif not os.path.isdir(folder := Path(os.path.expanduser(weights)).absolute()):
        raise ModelError(f"{brief(str(weights), 200)} is not a folder.")
    else:
        watch, given = FileWatch(_files_of(folder)), folder
        # A replica that dies reads them again, by when a trainer may have replaced the folder.
        is_read_again = first.data_parallel_size > 1 and first.ray_address is None
        if is_read_again or not (given / "config.json").exists():
            with watch, _private_folder(given.name) as (private, folder):
                _copy(_files_of(given), given, folder)
                _borrow(first, folder)
            watch = FileWatch([])
    args = replace(first, model=str(folder), revision=None, mmproj=None, weight_cache="off")
    if not first.tokenizer and (
        first.tokenizer_revision or not (folder / "tokenizer.json").exists()
    ):
        args.tokenizer, args.tokenizer_revision = (
            first.model,
            first.tokenizer_revision or first.revision,
        )
    with watch:
        require_finite(folder, first.threads or usable_cores())
    return Checkpoint(args, watch, private)


def _files_of(folder: Path) -> list[Path]:
    """They need not exist. A trainer's folder may hold much else, such as older checkpoints."""
    names = (*SMALL_FILES, *PROCESSOR_FILES, *shard_names(folder))
    return [*(folder / name for name in names), *folder.glob("[0-9]_*/*")]


def _borrow(first: EngineArgs, folder: Path) -> None:
    if (folder / "config.json").exists():
        return
    if not isinstance(source := find_model(first.model, first.revision, first.hub), ModelSource):
        raise ModelError("After a start from a GGUF file, new weights need their own config.json.")
    _copy(_all_but_weights(source.folder), source.folder, folder)


def _all_but_weights(folder: Path) -> list[Path]:
    weights = {INDEX_FILE, *shard_names(folder)}
    return [path for path in _files_of(folder) if str(path.relative_to(folder)) not in weights]


def _copy(paths: list[Path], source: Path, target: Path) -> None:
    for path in paths:
        if path.is_file() and not (copy := target / path.relative_to(source)).exists():
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


@contextmanager
def _private_folder(name: str) -> Iterator[tuple[TemporaryDirectory[str], Path]]:
    """The folder has the name of its original, which is what a manifest shows."""
    private = TemporaryDirectory(prefix="samebit-weights-")
    try:
        (folder := Path(private.name, name or "weights")).mkdir()
        yield private, folder
    except BaseException as error:
        private.cleanup()
        if isinstance(error, OSError):
            message = f"Cannot copy the weights to {private.name}, in TMPDIR: {error.strerror}."
            raise ModelError(message) from error
        raise
