"""Moves a checkpoint's tensors into a back end, accounting for every one of them."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import Backend, Floats, Linear, Matrix, WeightType
from samebit.errors import ModelError, brief
from samebit.loading.checkpoint import StoredTensor

logger = logging.getLogger(__name__)

WEIGHT_TYPES: dict[str, WeightType] = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
MAX_READERS = 16

Sink = Callable[[int, NDArray[np.uint8]], None]


class WeightLoader:
    """Implements `Weights`. What it hands out is empty until `read` has returned.

    Names and shapes are thus all checked before the slow part begins.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor], backend: Backend) -> None:
        self._tensors = tensors
        self._backend = backend
        self._sinks: dict[str, Sink] = {}
        self._copies: dict[str, str] = {}

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        tensor = self._find(name, (outputs, inputs))
        matrix = self._backend.matrix(WEIGHT_TYPES[tensor.dtype], outputs, inputs)
        self._sinks[name] = matrix.fill
        return matrix

    def vector(self, name: str, length: int) -> Floats:
        tensor = self._find(name, (length,))
        vector = np.empty(length, np.float32)

        def fill(first: int, data: NDArray[np.uint8]) -> None:
            values = widen(data, tensor.dtype)
            vector[first : first + len(values)] = values

        self._sinks[name] = fill
        return vector

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> Linear:
        weight = self.matrix(f"{name}.weight", outputs, inputs)
        return Linear(weight, self.vector(f"{name}.bias", outputs) if bias else None)

    def tie(self, name: str, original: str) -> None:
        if name in self._tensors:
            self._find(name, self._tensors[original].shape)
            self._copies[name] = original

    @property
    def size_bytes(self) -> int:
        """Of the tensors that were asked for."""
        return sum(self._tensors[name].size_bytes for name in self._sinks)

    def refuse_leftovers(self) -> None:
        leftovers = self._tensors.keys() - self._sinks.keys() - self._copies.keys()
        derived = {name for name in leftovers if name.endswith(".rotary_emb.inv_freq")}
        if unknown := leftovers - derived:
            raise ModelError(
                f"The checkpoint holds tensors that its config has no use for: {listed(unknown)}."
            )
        if derived:
            logger.info("Skipping %s: RoPE's frequencies follow from the config.", listed(derived))

    def read(self, threads: int) -> str:
        """Fills all that was handed out. Returns a digest that ignores how it was sharded."""
        names = [*self._sinks, *self._copies]
        executor = ThreadPoolExecutor(min(threads, MAX_READERS))
        try:
            digests = dict(zip(names, executor.map(self._read_one, names), strict=True))
        finally:
            executor.shutdown(cancel_futures=True)
        for name, original in self._copies.items():
            if digests.pop(name) != digests[original]:
                raise ModelError(f"tie_word_embeddings is set, but {name} differs from {original}.")
        return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()

    def _read_one(self, name: str) -> str:
        tensor, sink = self._tensors[name], self._sinks.get(name)
        digest = hashlib.sha256(json.dumps([tensor.dtype, tensor.shape]).encode())
        for first, slab in tensor.slabs():
            digest.update(slab.data)
            if sink:
                sink(first, slab)
        return digest.hexdigest()

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (tensor := self._tensors.get(name)) is None:
            raise ModelError(f"The checkpoint lacks the tensor {name}.")
        if tensor.dtype not in WEIGHT_TYPES:
            raise ModelError(f"{name} is {tensor.dtype}, not one of {', '.join(WEIGHT_TYPES)}.")
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)}, but the config implies {list(shape)}."
            )
        return tensor


def widen(data: NDArray[Any], dtype: str) -> Floats:
    """The exact values of some stored bytes."""
    if dtype == "BF16":
        return (data.view("<u2").astype(np.uint32) << 16).view(np.float32)
    return data.view("<f2" if dtype == "F16" else "<f4").astype(np.float32)


def listed(names: Iterable[str], most: int = 3) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - most} more" if len(ordered) > most else ""
    return ", ".join(brief(name, 120) for name in ordered[:most]) + more
