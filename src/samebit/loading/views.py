"""Tensors that are parts or rearrangements of stored ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.formats.base import WEIGHT_TYPES


def part_of(tensor: StoredTensor, name: str, index: int, shape: tuple[int, ...]) -> StoredTensor:
    """Returns part `index`, of the consecutive parts of this shape that make up `tensor`."""
    part = replace(tensor, name=name, shape=shape)
    return replace(part, offset=tensor.offset + index * part.size_bytes)


def rows_of(tensor: StoredTensor, name: str, rows: range) -> StoredTensor:
    offset = tensor.offset + rows.start * tensor.row_bytes
    return replace(tensor, name=name, shape=(len(rows), *tensor.shape[1:]), offset=offset)


def byte_rows(tensor: StoredTensor) -> NDArray[np.uint8]:
    """Reads a whole tensor, as [rows, bytes]."""
    data = np.empty(tensor.size_bytes, np.uint8)
    tensor.read_rows(0, data)
    return data.reshape(tensor.rows, -1)


@dataclass(frozen=True)
class DerivedTensor(StoredTensor):
    """A tensor that is computed whole from stored ones, so it should be no larger than a layer."""

    derive: Callable[[], NDArray[Any]]
    bytes_per_row: int

    @classmethod
    def of(
        cls,
        source: StoredTensor,
        derive: Callable[[], NDArray[Any]],
        *,
        name: str | None = None,
        shape: tuple[int, ...] | None = None,
    ) -> "DerivedTensor":
        """Returns a tensor of `source`'s type, by default with its name and shape."""
        own = replace(source, shape=shape or source.shape)
        return cls(name or own.name, own.dtype, own.shape, own.file, 0, derive, own.row_bytes)

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape[:1]) * self.bytes_per_row

    def slabs(self, wanted: range | None = None) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        data = self._rows()
        for own in self.slab_rows(wanted):
            yield own.start, data[own.start : own.stop].reshape(-1)

    def read_rows(self, first: int, rows: NDArray[np.uint8]) -> None:
        rows[:] = self._rows()[first:].reshape(-1)[: len(rows)]

    def _rows(self) -> NDArray[np.uint8]:
        data = np.ascontiguousarray(self.derive()).reshape(-1).view(np.uint8)
        return data.reshape(self.rows, self.bytes_per_row)


def elements(tensor: StoredTensor) -> NDArray[Any]:
    """Reads a whole tensor of floats, as unsigned integers of their size."""
    if tensor.dtype not in WEIGHT_TYPES:
        raise ModelError(f"{tensor.spelling} is {tensor.dtype}, and must hold floats.")
    return (
        byte_rows(tensor)
        .view(np.uint32 if tensor.dtype == "F32" else np.uint16)
        .reshape(tensor.shape)
    )


def rearranged(
    tensor: StoredTensor, shape: tuple[int, ...], move: Callable[[NDArray[Any]], NDArray[Any]]
) -> DerivedTensor:
    """Returns a tensor of `shape`, whose elements are those of `move(elements(tensor))`."""
    return DerivedTensor.of(tensor, lambda: move(elements(tensor)), shape=shape)
