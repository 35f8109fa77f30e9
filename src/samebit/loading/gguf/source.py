"""Opens a model that is in one GGUF file or split over several."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.file_watch import FileWatch, OpenFile
from samebit.loading.gguf.header import Metadata, read_header
from samebit.loading.gguf.tensors import DIVISORS, GgufTensor, renamed
from samebit.loading.hub import ModelSource
from samebit.models.config import DecoderConfig
from samebit.models.families import FAMILIES

# The `model_type` and the traits of each GGUF architecture.
ARCHITECTURES = {
    family.gguf.architecture or name: (name, family.gguf)
    for name, family in FAMILIES.items()
    if family.gguf
}

_MAX_DIVISORS = 512  # the number of RoPE pairs in the widest supported head


class GgufDescription(NamedTuple):
    """Everything in a GGUF model except its weights."""

    metadata: Metadata
    tensor_names: frozenset[str]
    rope_divisors: Mapping[str, list[float]]  # by tensor


class GgufSource:
    """A model's GGUF files on local disk. They may have been chosen from a `repository`."""

    def __init__(self, paths: Sequence[Path], repository: ModelSource | None = None) -> None:
        self._paths, self.repository = paths, repository
        self.commit = repository.commit if repository else None

    def watch(self) -> FileWatch:
        return FileWatch(self._paths)

    def fetch_weights(self) -> None:
        """Does nothing, because the weights are in the same files as the config."""

    @cached_property
    def description(self) -> GgufDescription:
        with ExitStack() as stack:
            metadata, tensors = self._open(stack)
            divisors = {}
            for stored in filter(None, map(tensors.get, DIVISORS)):
                if stored.dtype != "F32" or len(stored.shape) > 1 or stored.rows > _MAX_DIVISORS:
                    raise ModelError(f"{stored.name} must be a short vector of F32.")
                divisors[stored.name] = stored.floats().tolist()
            return GgufDescription(metadata, frozenset(tensors), divisors)

    def read_tensors(self, config: DecoderConfig) -> dict[str, StoredTensor]:
        """Reads the headers only. The files stay open until a `WeightLoader` has read them."""
        with ExitStack() as on_failure:
            metadata, tensors = self._open(on_failure)
            _, traits = ARCHITECTURES[architecture := str(metadata["general.architecture"])]
            has_drafters = bool(metadata.get(f"{architecture}.nextn_predict_layers"))
            found = renamed(tensors.values(), traits, config, has_drafters=has_drafters)
            on_failure.pop_all()
        return found

    def stored_tensors(self) -> Mapping[str, StoredTensor]:
        """Like `read_tensors`, but gives them as they are named and stored."""
        return self._open(ExitStack())[1]

    def _open(self, stack: ExitStack) -> tuple[Metadata, dict[str, GgufTensor]]:
        """Opens every part. Returns the first part's metadata, and the tensors of all parts."""
        metadata: Metadata = {}
        tensors: dict[str, GgufTensor] = {}
        for number, path in enumerate(self._paths):
            file = stack.enter_context(_open_file(path, len(self._paths)))
            own, entries = read_header(file)
            self._check_split(path, number, own)
            metadata = metadata or own
            for name, dtype, shape, offset in entries:
                if first := tensors.get(name):
                    raise ModelError(f"{brief(name)} is in both {first.file.path} and {path}.")
                tensors[name] = GgufTensor(name, dtype, shape, file, offset)
        expected = metadata.get("split.tensors.count", len(tensors))
        if len(self._paths) > 1 and expected != len(tensors):
            raise ModelError(
                f"The parts of {self._paths[0]} have {len(tensors)} tensors, and should have "
                f"{brief(expected)}. They may come from different splits."
            )
        return metadata, tensors

    def _check_split(self, path: Path, number: int, metadata: Metadata) -> None:
        own, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (own, count) != (number, len(self._paths)):
            raise ModelError(
                f"{path} has split.no {brief(own)} and split.count {brief(count)}, which its name "
                "contradicts. The parts of a model need names like model-00001-of-00003.gguf."
            )


def _open_file(path: Path, num_parts: int) -> OpenFile:
    try:
        if not path.is_file():
            split = f" The model is split, and needs all {num_parts} parts in one folder."
            hint = split if num_parts > 1 else ""
            raise ModelError(f"There is no file {brief(str(path), 300)}.{hint}")
        return OpenFile(path)
    except OSError as error:
        raise ModelError(f"Cannot read {brief(str(path), 300)}: {error.strerror}.") from error
