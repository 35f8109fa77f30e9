"""Lists and reads the tensors in a folder of safetensors files."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from samebit.errors import ModelError, brief
from samebit.loading.bad_downloads import download_hint
from samebit.loading.file_watch import OpenFile
from samebit.loading.files import read_json

INDEX_FILE = "model.safetensors.index.json"
SLAB_BYTES = 2 << 20  # a slab is the unit of reading and hashing, so fingerprints depend on this

_FILE_NAME = re.compile(rb"[^/\0]{1,255}")
_ITEM_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I16": 2}
_ITEM_BYTES |= dict.fromkeys(("F8_E4M3", "F8_E5M2", "I8", "U8", "BOOL"), 1)


@dataclass(frozen=True)
class StoredTensor:
    """A tensor's name, type, shape and position in a checkpoint file."""

    name: str
    dtype: str  # as safetensors spells it
    shape: tuple[int, ...]
    file: OpenFile
    offset: int
    stored_name: str | None = field(default=None, kw_only=True)  # if it has been renamed
    # The input that each column multiplies, if they are stored in another order.
    input_order: tuple[int, ...] | None = field(default=None, kw_only=True)

    @property
    def spelling(self) -> str:
        return self.stored_name or self.name

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * _ITEM_BYTES[self.dtype]

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 1

    @property
    def row_bytes(self) -> int:
        return self.size_bytes // self.rows

    def slabs(self, wanted: range | None = None) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Yields (first row, bytes of whole rows) for each slab that overlaps `wanted`.

        The buffer is reused, so a slab is valid only until the next. The file is read and not
        mapped, so that loading never holds a second copy of the weights.
        """
        buffer = None
        for own in self.slab_rows(wanted):
            size = len(own) * self.row_bytes
            buffer = np.empty(size, np.uint8) if buffer is None else buffer[:size]
            self.read_rows(own.start, buffer)
            yield own.start, buffer

    def slab_rows(self, wanted: range | None) -> Iterator[range]:
        wanted, step = wanted or range(self.rows), max(1, SLAB_BYTES // self.row_bytes // 64) * 64
        for first in range(wanted.start - wanted.start % step, wanted.stop, step):
            yield range(first, min(first + step, self.rows))

    def read_rows(self, first: int, rows: NDArray[np.uint8]) -> None:
        if not self.file.read_into(rows.data, self.offset + first * self.row_bytes):
            raise ModelError(f"{self.file.path} ends inside the tensor {brief(self.name)}.")

    def floats(self) -> NDArray[np.float32]:
        """Returns all of the tensor's values as a flat float32 array."""
        return np.concatenate([widen(slab, self.dtype) for _, slab in self.slabs()])


def widen(data: NDArray[np.uint8], dtype: str) -> NDArray[np.float32]:
    """Converts the bytes of BF16, F16 or F32 values to float32, exactly."""
    if dtype == "BF16":
        return np.asarray(np.left_shift(data.view("<u2"), 16, dtype=np.uint32)).view(np.float32)
    return data.view("<f2" if dtype == "F16" else "<f4").astype(np.float32)


def shard_names(folder: Path) -> list[str]:
    if not (folder / INDEX_FILE).exists():
        return ["model.safetensors"]
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ModelError(f"{folder / INDEX_FILE} has no weight_map.")
    for name in weight_map.values():
        if not isinstance(name, str) or not _FILE_NAME.fullmatch(name.encode(errors="replace")):
            raise ModelError(f"{INDEX_FILE} names {brief(name)}, which is not a file beside it.")
    return sorted(set(weight_map.values()))


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Reads the headers only. The files stay open until a `WeightLoader` has read them."""
    tensors: dict[str, StoredTensor] = {}
    for shard in shard_names(folder):
        if not (folder / shard).is_file():
            raise ModelError(f"{folder} has no {shard}. Weights are read from safetensors only.")
        for tensor in read_safetensors(folder / shard):
            if (first := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ModelError(
                    f"{brief(tensor.name)} is in both {first.file.path.name} and {shard}."
                )
    return tensors


def read_safetensors(path: Path) -> list[StoredTensor]:
    try:
        file = OpenFile(path)
        with safe_open(f"/dev/fd/{file.descriptor}", "numpy") as parsed:
            slices = [(name, parsed.get_slice(name)) for name in parsed.offset_keys()]
            headers = [(name, part.get_dtype(), (*part.get_shape(),)) for name, part in slices]
    except (SafetensorError, OSError) as error:
        raise ModelError(
            f"{path} is not a whole safetensors file: {error}.{download_hint(path)}"
        ) from error
    # safetensors has checked that the tensors are contiguous and end where the file ends.
    tensors, offset = [], os.fstat(file.descriptor).st_size
    for name, dtype, shape in reversed(headers):
        if dtype not in _ITEM_BYTES:
            raise ModelError(f"The tensor {brief(name)} has the unsupported type {dtype}.")
        offset -= math.prod(shape) * _ITEM_BYTES[dtype]
        tensors.append(StoredTensor(name, dtype, shape, file, offset))
    return tensors
