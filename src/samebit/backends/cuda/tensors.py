"""Weights, LoRA adapters and KV caches in GPU memory, and pinned host memory for swapping."""

import errno
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samebit.backends.base import Floats, KVFormat, KVShape, LowRankUpdate, Matrix, WeightType
from samebit.backends.cuda.kernels import linear
from samebit.backends.cuda.kernels.kv_cache import MAX_HEAD_DIM, Cache
from samebit.errors import ConfigError

_WEIGHT_TYPES = {
    "bfloat16": torch.int16,
    "float16": torch.float16,
    "float32": torch.float32,
    "fp8": torch.uint8,
}
_CACHE_TYPES = {"float16": torch.float16, "fp8": torch.uint8}
_PINNED_BYTES = 2**26  # pinned memory is allocated in slabs of this size


class CudaMatrix:
    """A float or FP8 weight `Matrix` in GPU memory."""

    def __init__(
        self,
        device: torch.device,
        weight_type: WeightType,
        outputs: int,
        inputs: int,
        group: int | None,
    ) -> None:
        if not isinstance(weight_type, str):
            raise ConfigError(
                f"--device cuda lacks {weight_type.bits}-bit integer weights. Use the CPU."
            )
        if group and group < linear.MIN_GROUP:
            raise ConfigError(
                f"--device cuda lacks FP8 blocks of {group} columns. It needs {linear.MIN_GROUP}."
            )
        self.outputs, self.inputs, self._group = outputs, inputs, group
        self._device, self._dtype = device, _WEIGHT_TYPES[weight_type]
        self._groups = -(-inputs // (group or inputs)) if weight_type == "fp8" else 0
        self.size_bytes: int = outputs * (inputs * self._dtype.itemsize + 4 * self._groups)

    @cached_property
    def data(self) -> torch.Tensor:
        """The weights, allocated on first use so that an oversized model is refused before that."""
        return torch.zeros(self.outputs, self.inputs, dtype=self._dtype, device=self._device)

    @cached_property
    def _scales(self) -> torch.Tensor:
        return torch.empty(self.outputs, self._groups, dtype=torch.float32, device=self._device)

    def fill(self, first_output: int, rows: NDArray[np.uint8], /) -> None:
        _copy(rows, self.data[first_output:].view(torch.uint8))

    def fill_scales(self, first_output: int, rows: Floats, /) -> None:
        _copy(rows, self._scales[first_output:])

    def fill_integers(
        self,
        first_output: int,
        codes: NDArray[np.uint8],
        factors: NDArray[np.uint8],
        smalls: NDArray[np.uint8],
        /,
    ) -> None:
        raise AssertionError("no matrix here holds integers")

    def order_inputs(self, order: NDArray[np.int32], /) -> None:
        raise AssertionError("no matrix here holds integers")

    def fill_quantized(self, first_output: int, rows: Floats, /) -> None:
        """Quantizes to FP8 on the host, giving the same bytes as the CPU back end."""
        rows = rows.reshape(-1, self.inputs)
        scales = np.maximum(np.abs(rows).max(axis=1) / np.float32(448), np.float32(2.0**-40))
        numbers = torch.from_numpy(rows / scales[:, None]).to(torch.float8_e4m3fn)
        self.fill(first_output, numbers.view(torch.uint8).numpy())
        self.fill_scales(first_output, scales)

    def finalize(self) -> None:
        """Does nothing, because the kernels read the rows as they were filled."""

    def free(self) -> None:
        for name in ("data", "_scales"):
            vars(self).pop(name, None)

    def times(self, operand: torch.Tensor) -> torch.Tensor:
        return linear.multiply(
            operand, self.data, self._scales if self._groups else None, self._group
        )


def cuda_matrix(matrix: Matrix) -> CudaMatrix:
    assert isinstance(matrix, CudaMatrix), "the matrix belongs to another back end"
    return matrix


class CudaAdapter:
    """A LoRA adapter that is loaded on a GPU."""

    def __init__(self, updates: Sequence[LowRankUpdate]) -> None:
        self._updates = {
            base: (cuda_matrix(a), cuda_matrix(b), scale) for base, a, b, scale in updates
        }

    def apply(self, base: Matrix, x: torch.Tensor, rows: range, out: torch.Tensor) -> None:
        if base in self._updates:
            a, b, scale = self._updates[base]
            narrow = linear.total(a.times(linear.operand(x, rows)))
            linear.add_total(b.times(linear.operand(narrow)), scale, out, rows.start)


class CudaKVLayer:
    """One layer's KV cache in GPU memory. Implements `CacheLayer`."""

    def __init__(
        self, device: torch.device, shape: KVShape, kv_format: KVFormat, slots: int
    ) -> None:
        self._slot_bytes = slot_bytes(shape, kv_format)
        self.is_fp8, self.slots = kv_format == "fp8", slots
        self.cache = Cache(
            torch.empty(slots, 2, *shape, dtype=_CACHE_TYPES[kv_format], device=device),
            torch.empty(slots, 2, shape.heads, dtype=torch.float32, device=device),
        )

    def save(self, first_slot: int, out: NDArray[np.uint8], /) -> None:
        for own, saved in self._pieces(first_slot, out):
            saved.copy_(own)

    def restore(self, first_slot: int, saved: NDArray[np.uint8], /) -> None:
        for own, piece in self._pieces(first_slot, saved):
            own.copy_(piece)

    def discard(self, begin: int, end: int, /) -> None:
        """Does nothing, because the GPU's KV cache stays fully allocated."""

    def free(self) -> None:
        vars(self).pop("cache", None)

    def _pieces(self, first_slot: int, saved: NDArray[np.uint8]) -> list[tuple[torch.Tensor, ...]]:
        slots = slice(first_slot, first_slot + len(saved) // self._slot_bytes)
        own = [tensor[slots].view(torch.uint8).flatten() for tensor in self.cache]
        return [*zip(own, torch.from_numpy(saved).split([*map(len, own)]), strict=True)]


def slot_bytes(shape: KVShape, kv_format: KVFormat) -> int:
    if shape.head_dim > MAX_HEAD_DIM:
        raise ConfigError(f"--device cuda lacks a head_dim of over {MAX_HEAD_DIM}.")
    return 2 * shape.heads * (shape.head_dim * int(_CACHE_TYPES[kv_format].itemsize) + 4)


class PinnedPages:
    """A `PageStore` in pinned host memory, which grows as pages are written."""

    def __init__(self, page_bytes: int, *, pinned: bool) -> None:
        self._shape = (max(1, _PINNED_BYTES // page_bytes), page_bytes)
        self._pinned = pinned
        self._slabs: dict[int, NDArray[np.uint8]] = {}

    def buffer(self, page: int) -> NDArray[np.uint8]:
        slab, index = divmod(page, self._shape[0])
        if slab not in self._slabs:
            try:
                memory = torch.empty(self._shape, dtype=torch.uint8, pin_memory=self._pinned)
            except RuntimeError as error:
                raise OSError(errno.ENOMEM, "no more memory can be pinned") from error
            self._slabs[slab] = memory.numpy()
        return self._slabs[slab][index]  # type: ignore[no-any-return]

    def keep(self, page: int) -> None:
        """Does nothing, because the page was written in place."""

    def read(self, page: int) -> NDArray[np.uint8]:
        return self.buffer(page)

    def clear(self) -> None:
        self._slabs.clear()


def _copy(values: NDArray[Any], to: torch.Tensor) -> None:
    to.view(-1)[: values.size].copy_(
        torch.from_numpy(np.require(values, requirements=["C", "W"])).view(-1)
    )
