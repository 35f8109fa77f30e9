"""Shared by all weight formats: finding tensors, allocating matrices and reading into them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import Floats, Matrix, MatrixMaker, WeightType
from samebit.backends.integers import FloatType, IntegerFormat, Integers
from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor, widen
from samebit.loading.digests import SlabDigests, slab_digest
from samebit.loading.sharding import ShardedMatrix, ShardPlan
from samebit.models.base import Heads

WEIGHT_TYPES: dict[str, FloatType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
FP8 = "F8_E4M3"


class TensorReader(Protocol):
    """Reads one or more checkpoint tensors into their destination, and hashes them."""

    @property
    def tensors(self) -> Iterable[StoredTensor]: ...

    @property
    def size_bytes(self) -> int:
        """An upper estimate of the memory that the loaded weights take."""

    @property
    def matrix(self) -> Matrix | None:
        """The matrix that `read` fills, if any."""

    def read(self) -> SlabDigests: ...


@dataclass(frozen=True)
class StreamingReader:
    """A `TensorReader` that reads one tensor about 2 MiB at a time, and hashes its bytes.

    Each such piece is a slab. The hash is of the bytes as they are stored.
    """

    tensor: StoredTensor
    # Receives an index into `rows`, and the rows' bytes from there.
    consume: Callable[[int, NDArray[np.uint8]], None]
    size_bytes: int
    digest_tag: object = None  # anything else that determines the loaded values; it is hashed too
    matrix: Matrix | None = None
    rows: range | None = None  # the rows to keep, or None for all

    @property
    def tensors(self) -> Iterable[StoredTensor]:
        return [self.tensor]

    def read(self) -> SlabDigests:
        kept, size, digests = self.rows or range(self.tensor.rows), self.tensor.row_bytes, {}
        for first, slab in self.tensor.slabs(kept):
            digests[first] = slab_digest(self.tensor, self.digest_tag, slab)
            own = slab[max(0, kept.start - first) * size : (kept.stop - first) * size]
            self.consume(max(0, first - kept.start), own)
        return digests


class LoadPlan:
    """A checkpoint's tensors, and the readers that have been set up for them so far."""

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        backend: MatrixMaker,
        shard_plan: ShardPlan | None,
    ) -> None:
        self.tensors = dict(tensors)
        self.readers: dict[str, TensorReader] = {}  # by their names in the digest
        self.heads: dict[str, Heads] = {}  # by module, for those whose outputs are attention heads
        self._backend = backend
        self._shard_plan = shard_plan

    def find(self, name: str, shape: tuple[int, ...] | None, dtypes: Iterable[str]) -> StoredTensor:
        if (tensor := self.tensors.get(name)) is None:
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        if tensor.dtype not in dtypes:
            raise ModelError(f"{name} is {tensor.dtype}, not one of {', '.join(dtypes)}.")
        if shape is not None and tensor.shape != shape:
            raise ModelError(
                f"{tensor.spelling} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}."
            )
        return tensor

    def take(self, name: str, shape: tuple[int, ...], dtypes: Iterable[str]) -> StoredTensor:
        """Like `find`, but removes the tensor, whose parts the caller will `add`."""
        return self.tensors.pop(self.find(name, shape, dtypes).name)

    def add(self, tensor: StoredTensor) -> None:
        if self.tensors.setdefault(tensor.name, tensor) is not tensor:
            raise ModelError(f"The checkpoint holds {tensor.name} twice, in two layouts.")

    def new_matrix(
        self,
        name: str,
        weight_type: WeightType,
        outputs: int,
        inputs: int,
        group: int | None = None,
    ) -> tuple[Matrix, range]:
        """Returns an empty matrix, and the range of outputs that this rank must fill it with."""
        if self._shard_plan is None:
            return self._backend.matrix(weight_type, outputs, inputs, group), range(outputs)
        split = self._shard_plan.split(outputs, self.heads.get(name.rpartition(".")[0]))
        own = self._backend.matrix(weight_type, len(split.own), inputs, group)
        return ShardedMatrix(own, split), split.own


def discard(first: int, data: NDArray[np.uint8]) -> None:
    """The `consume` callback of a tensor that is read only for its digest."""


def fill_checked(
    matrix: Matrix, first: int, form: IntegerFormat, rows: Integers, name: str
) -> None:
    codes, factors, smalls = rows.flat()
    dtype = next(dtype for dtype, kind in WEIGHT_TYPES.items() if kind == form.factor_type)
    finite(widen(factors, dtype), name)
    matrix.fill_integers(first, codes, factors, smalls)


def finite(values: Floats, name: str) -> Floats:
    if not np.isfinite(values).all():
        raise ModelError(f"{name} holds a NaN or an infinity.")
    return values
