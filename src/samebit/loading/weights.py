"""Loads a checkpoint's tensors into a back end, and refuses missing or unused ones."""

import logging
import pickle
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import Floats, Linear, Matrix, MatrixMaker
from samebit.errors import ModelError, brief
from samebit.loading import weight_cache
from samebit.loading.checkpoint import StoredTensor, widen
from samebit.loading.digests import Digests, SlabDigests
from samebit.loading.experts import unstack_experts
from samebit.loading.formats.base import FP8, WEIGHT_TYPES, LoadPlan, StreamingReader, discard
from samebit.loading.formats.fp8 import Fp8Layout, fp8_matrix
from samebit.loading.formats.online_quantization import (
    HEAD_QUANTIZATIONS,
    OnlineQuantization,
    quantized_matrix,
)
from samebit.loading.formats.packed import CODE_NAMES, PackedLayout, packed_matrix
from samebit.loading.formats.stored import block_matrix, float_matrix
from samebit.loading.ggml_types import GGML_TYPES
from samebit.loading.quantization import UNUSED_SCALES, Layout
from samebit.loading.sharding import ShardPlan
from samebit.loading.weight_cache import CachedMatrices, WeightCache
from samebit.models.base import Heads
from samebit.models.config import ExpertShape

logger = logging.getLogger(__name__)

MAX_READERS = 16


class WeightLoader:
    """Gives a model its weights by name (the `Weights` protocol), and then reads them from disk.

    The matrices and vectors are empty until `read` has returned, so all names and shapes are
    checked before the slow part begins.

    `layout` describes a quantized checkpoint. `quantize` quantizes the linear layers of a float
    checkpoint, and for integer formats the LM head too. With a `shard_plan`, every matrix is a
    `ShardedMatrix` that keeps only this rank's rows. A LoRA adapter's matrices are checked for the
    NaNs that a diverged training run leaves, and are not finalized, so that each can be freed
    separately.
    """

    def __init__(
        self,
        tensors: Mapping[str, StoredTensor],
        backend: MatrixMaker,
        layout: Layout | None = None,
        *,
        quantize: OnlineQuantization | None = None,
        is_adapter: bool = False,
        shard_plan: ShardPlan | None = None,
    ) -> None:
        self.linears: dict[str, Linear] = {}
        self._plan = LoadPlan(tensors, backend, shard_plan)
        self._layout = layout
        self.holds_fp8 = any(tensor.dtype == FP8 for tensor in tensors.values())
        self._holds_packed = any(name.endswith(CODE_NAMES) for name in tensors)
        self._quantize = None if self.holds_fp8 else quantize
        self._is_adapter = is_adapter
        self._copies: dict[str, str] = {}
        self._skipped: list[str] = []
        self._unadapted: list[tuple[Matrix, float]] = []  # with the share of tokens that use it
        self._files = {tensor.file for tensor in tensors.values()}
        self.cached: CachedMatrices | None = None

    def matrix(self, name: str, outputs: int, inputs: int, *, is_head: bool = False) -> Matrix:
        if is_head and (quantization := HEAD_QUANTIZATIONS.get(self._quantize)):
            return quantized_matrix(self._plan, quantization, name, outputs, inputs)
        tensor = self._plan.find(name, (outputs, inputs), [*WEIGHT_TYPES, *GGML_TYPES])
        if tensor.dtype in GGML_TYPES:
            return block_matrix(self._plan, tensor)
        return float_matrix(self._plan, tensor, must_be_finite=self._is_adapter)

    def vector(self, name: str, *shape: int) -> Floats:
        tensor = self._plan.find(name, shape, WEIGHT_TYPES)
        vector = np.empty(shape, np.float32)

        def consume(first: int, data: NDArray[np.uint8]) -> None:
            values = widen(data, tensor.dtype).reshape(-1, *shape[1:])
            vector[first : first + len(values)] = values

        self._plan.readers[name] = StreamingReader(tensor, consume, vector.nbytes)
        return vector

    def head(self, name: str, outputs: int, inputs: int) -> Matrix:
        quantized = self._already_quantized(name, outputs, inputs, has_bias=False)
        return quantized or self.matrix(f"{name}.weight", outputs, inputs, is_head=True)

    def linear(
        self,
        name: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool,
        heads: Heads | None = None,
        is_gate: bool = False,
    ) -> Linear:
        if heads:
            self._plan.heads[name] = heads
        self.linears[name] = self._linear(name, outputs, inputs, bias=bias, rounds=not is_gate)
        return self.linears[name]

    def router(self, name: str, outputs: int, inputs: int) -> Matrix:
        weight, _ = self._linear(name, outputs, inputs, bias=False, rounds=False)
        self._unadapted.append((weight, 1.0))
        return weight

    def experts(self, name: str, shape: ExpertShape, *, bias: bool) -> Sequence[Sequence[Linear]]:
        number, chosen, hidden, inner, _ = shape
        if chosen > number:
            raise ModelError(f"The config has each token choose {chosen} of {number} experts.")
        unstack_experts(self._plan, name, shape)
        sizes = {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner)}
        layers = [
            [
                self._linear(f"{name}.{expert}.{part}_proj", *size, bias=bias, rounds=True)
                for expert in range(number)
            ]
            for part, size in sizes.items()
        ]
        self._unadapted += ((own.weight, chosen / number) for layer in layers for own in layer)
        return layers

    def skip(self, *prefixes: str) -> None:
        self._skipped += prefixes

    def tie(self, name: str, original: str) -> None:
        if name in self._plan.tensors:
            reader = self._plan.readers[original]
            assert isinstance(reader, StreamingReader)
            copy = self._plan.find(name, reader.tensor.shape, [*WEIGHT_TYPES, *GGML_TYPES])
            self._plan.readers[name] = replace(
                reader, tensor=copy, consume=discard, size_bytes=0, matrix=None
            )
            self._copies[name] = original

    @property
    def size_bytes(self) -> int:
        """An upper estimate of the memory that the requested tensors take once loaded."""
        return sum(reader.size_bytes for reader in self._plan.readers.values())

    @property
    def unused_bytes(self) -> int:
        """The part of `size_bytes` in the experts that one token does not use."""
        return round(sum(matrix.size_bytes * (1 - share) for matrix, share in self._unadapted))

    def usage(self) -> list[tuple[Matrix, float]]:
        """Returns the matrices of all layers, each with the share of tokens that use it."""
        return [*((linear.weight, 1.0) for linear in self.linears.values()), *self._unadapted]

    def refuse_unused_tensors(self) -> None:
        used = {tensor.name for reader in self._plan.readers.values() for tensor in reader.tensors}
        skipped = tuple(self._skipped)
        unused = {name for name in self._plan.tensors.keys() - used if not name.startswith(skipped)}
        derived = {name for name in unused if name.endswith(".rotary_emb.inv_freq")}
        scales = {name for name in unused if self._layout and UNUSED_SCALES.fullmatch(name)}
        if unknown := unused - derived - scales:
            raise ModelError(
                f"The checkpoint holds tensors that its config has no use for: {listed(unknown)}."
            )
        if derived:
            logger.info("Skipping %s: RoPE's frequencies follow from the config.", listed(derived))
        is_fp8 = isinstance(self._layout, Fp8Layout)
        if self._layout and not (self.holds_fp8 if is_fp8 else self._holds_packed):
            kind = "FP8" if is_fp8 else "packed integers"
            logger.warning(
                "The config has a quantization_config, but no weight is stored as %s.", kind
            )
        if scales:
            activations = "stay float32" if is_fp8 else "are scaled as they come"
            reason = f"activations {activations}, and the KV cache is scaled token by token"
            logger.info("Skipping %s: %s.", listed(scales), reason)

    def use_cache(self, cache: WeightCache, title: str, settings: object, threads: int) -> None:
        """Lets `read` take the matrices from the weight cache, or else store them there.

        Call it once the model is built. `settings` has all else that decides their contents.
        """
        if self.size_bytes >= weight_cache.MIN_BYTES and not weight_cache.has_been_upgraded():
            files = {str(file.path.resolve()): file.version for file in self._files}
            layout = pickle.dumps(self._layout).hex()  # `repr` would shorten its patterns
            identity = [sorted(files), settings, layout, list(self._plan.readers)]
            self.cached = CachedMatrices(cache, title, identity, files)
            self.cached.begin(min(threads, MAX_READERS))

    def read(self, threads: int, *, closes_files: bool = True) -> Digests:
        """Reads all requested tensors, and returns the digests.

        Raises `ModelError` if a file changed meanwhile.
        """
        readers = self._plan.readers
        matrices = {name: own.matrix for name, own in readers.items() if own.matrix}
        with ExitStack() as stack:
            for file in self._files if closes_files else ():
                stack.enter_context(file)
            if stored := self.cached and self.cached.load(matrices, self._vectors_agree):
                return {name: dict(slabs) for name, slabs in stored.items()}
            executor = ThreadPoolExecutor(min(threads, MAX_READERS))
            stack.callback(executor.shutdown, cancel_futures=True)
            digests = dict(zip(readers, executor.map(self._read_one, readers), strict=True))
        for name, original in self._copies.items():
            if digests.pop(name) != digests[original]:
                raise ModelError(f"The config ties them, but {name} differs from {original}.")
        if self.cached:
            self.cached.store(matrices, {name: [*own.items()] for name, own in digests.items()})
        return digests

    def _vectors_agree(self, digests: Mapping[str, Any]) -> bool:
        """Reads the vectors, which are not cached. They show a change that stamps hide."""
        readers = self._plan.readers.items()
        vectors = ((name, own) for name, own in readers if own.size_bytes and not own.matrix)
        return all(own.read() == dict(digests[name]) for name, own in vectors)

    def _read_one(self, name: str) -> SlabDigests:
        reader = self._plan.readers[name]
        digests = reader.read()
        if reader.matrix and not self._is_adapter:
            reader.matrix.finalize()
        return digests

    def _linear(self, name: str, outputs: int, inputs: int, *, bias: bool, rounds: bool) -> Linear:
        if quantized := self._already_quantized(name, outputs, inputs, has_bias=bias):
            weight = quantized
        elif self._quantize and rounds:
            weight = quantized_matrix(self._plan, self._quantize, f"{name}.weight", outputs, inputs)
        else:
            weight = self.matrix(f"{name}.weight", outputs, inputs)
        if (stored := self._plan.tensors.get(f"{name}.weight")) and stored.input_order:
            weight.order_inputs(np.array(stored.input_order, np.int32))
        return Linear(weight, self.vector(f"{name}.bias", outputs) if bias else None)

    def _already_quantized(
        self, module: str, outputs: int, inputs: int, *, has_bias: bool
    ) -> Matrix | None:
        """Returns the matrix if it is stored as FP8 or as packed integers, or else None."""
        plan, layout = self._plan, self._layout
        if (weight := plan.tensors.get(f"{module}.weight")) and weight.dtype == FP8:
            if isinstance(layout, Fp8Layout):
                return fp8_matrix(plan, layout, module, outputs, inputs)
            found = f"{weight.name} is {FP8}"
        elif any(module + suffix in plan.tensors for suffix in CODE_NAMES):
            if isinstance(layout, PackedLayout):
                return packed_matrix(plan, layout, module, (outputs, inputs), has_bias=has_bias)
            found = f"{module} is stored as packed integers"
        else:
            return None
        raise ModelError(f"{found}, but the config has no quantization_config for that.")


def listed(names: Iterable[str], limit: int = 3) -> str:
    ordered = sorted(names)
    more = f" and {len(ordered) - limit} more" if len(ordered) > limit else ""
    return ", ".join(brief(name, 120) for name in ordered[:limit]) + more
