"""Writes a trainer's tensors as a checkpoint, and checks that a checkpoint's numbers are finite."""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import INDEX_FILE, StoredTensor, read_checkpoint

Tensors: TypeAlias = Iterable[tuple[str, Any]] | Mapping[str, Any]

_SHARD_BYTES = 2**26  # a shard is held in memory, and has at least one tensor
_DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3"}
_DTYPES |= {"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8"}
# Each float type as unsigned integers, and the least magnitude that is not finite.
_NOT_FINITE = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}
_NOT_FINITE |= {"F8_E4M3": ("u1", 0x7F)}


class _Copied(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


def write_tensors(tensors: Tensors, folder: Path) -> None:
    """Each is copied as it comes, so the caller may then reuse its memory."""
    places: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors)):
        header, end = {}, 0
        for name, (dtype, shape, data) in shard:
            if name in places:
                raise ModelError(f"The tensor {brief(name)} is given twice.")
            places[name], offsets = f"model-{number}.safetensors", [end, end := end + len(data)]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
        text = json.dumps(header).encode()
        with (folder / f"model-{number}.safetensors").open("wb") as file:
            file.writelines([struct.pack("<Q", len(text)), text, *(own.data for _, own in shard)])
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": places}))


def require_finite(folder: Path, threads: int) -> None:
    """A scalar may be infinite, since some stand for a limit that is turned off."""
    tensors = read_checkpoint(folder).values()
    floats = [own for own in tensors if own.dtype in _NOT_FINITE and own.size_bytes]
    with ThreadPoolExecutor(threads) as executor:
        for tensor, excess in zip(floats, executor.map(_excess, floats), strict=True):
            if excess > 0 or (excess == 0 and tensor.shape):
                raise ModelError(f"The tensor {brief(tensor.name)} holds a NaN or an infinity.")


def _excess(tensor: StoredTensor) -> int:
    """Returns zero if the largest magnitude is the least that is not finite, and more for a NaN."""
    kind, least = _NOT_FINITE[tensor.dtype]
    unsigned = np.iinfo(np.dtype(kind)).max >> 1
    slabs = (slab.view(kind) for _, slab in tensor.slabs())
    return max(int(np.bitwise_and(bits, unsigned, out=bits).max()) for bits in slabs) - least


def _shards(tensors: Tensors) -> Iterator[list[tuple[str, _Copied]]]:
    shard, size = list[tuple[str, _Copied]](), 0
    for pair in tensors.items() if isinstance(tensors, Mapping) else tensors:
        match pair:
            case (str(name), tensor):
                shard.append((name, _copied(name, tensor)))
            case _:
                raise ModelError(f"Expected a name and a tensor, not {brief(pair)}.")
        if (size := size + len(shard[-1][1].data)) >= _SHARD_BYTES:
            yield shard
            shard, size = [], 0
    yield shard


def _copied(name: str, tensor: Any) -> _Copied:
    kind = str(getattr(tensor, "dtype", type(tensor).__name__)).removeprefix("torch.")
    if kind not in _DTYPES:
        raise ModelError(f"{brief(name)} is {kind}, and not a tensor of {', '.join(_DTYPES)}.")
    shape = [*tensor.shape]
    if hasattr(tensor, "detach"):
        import torch  # the caller has it

        tensor = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return _Copied(_DTYPES[kind], shape, np.asarray(tensor).tobytes())
