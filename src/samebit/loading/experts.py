"""Presents experts that are stacked in one tensor as a tensor for each.

The layout follows from the family and the tensors' names. It is never guessed from a shape, which
would fit a square expert either way round.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from samebit.loading.checkpoint import StoredTensor
from samebit.loading.formats.base import WEIGHT_TYPES, LoadPlan
from samebit.loading.ggml_types import GGML_TYPES
from samebit.loading.views import DerivedTensor, byte_rows, part_of
from samebit.models.config import ExpertShape

_MX_BLOCK = 32  # weights, in 16 bytes


def unstack_experts(plan: LoadPlan, name: str, shape: ExpertShape) -> None:
    """Replaces each stacked tensor under `name` in the plan by those of single experts."""
    hidden, inner = shape.hidden, shape.inner
    for stem, parts, outputs, inputs in (
        ("gate_up_proj", ("gate_proj", "up_proj"), inner, hidden),
        ("gate_proj", ("gate_proj",), inner, hidden),
        ("up_proj", ("up_proj",), inner, hidden),
        ("down_proj", ("down_proj",), hidden, inner),
    ):
        stack = _Stack(plan, name, f"{name}.{stem}", parts, shape.number, outputs)
        found = [*stack.plain(".weight", "weight", inputs), *stack.plain(".bias", "bias")]
        if shape.is_interleaved:
            found += [*stack.transposed(inputs), *stack.mxfp4(inputs), *stack.interleaved_biases()]
        else:
            found += stack.plain("", "weight", inputs)
        for tensor in found:
            plan.add(tensor)


class _Stack:
    """The tensors of one projection, or of two fused ones, for all experts of a layer."""

    def __init__(
        self, plan: LoadPlan, name: str, stem: str, parts: tuple[str, ...], count: int, outputs: int
    ) -> None:
        self._plan, self._name, self._stem = plan, name, stem
        self._parts, self._count, self._outputs = parts, count, outputs
        self._fused = len(parts) * outputs

    def plain(self, suffix: str, kind: str, *inputs: int) -> Iterator[StoredTensor]:
        """[expert, output, input], with the gate's outputs before the others."""
        if stored := self._take(suffix, (self._fused, *inputs), (*WEIGHT_TYPES, *GGML_TYPES)):
            for expert, part, name in self._each(kind):
                index = expert * len(self._parts) + part
                yield part_of(stored, name, index, (self._outputs, *inputs))

    def transposed(self, inputs: int) -> Iterator[StoredTensor]:
        """[expert, input, output], with the fused outputs in turns."""
        if stored := self._take("", (inputs, self._fused), tuple(WEIGHT_TYPES)):
            for expert, part, name in self._each("weight"):
                own = part_of(stored, name, expert, stored.shape[1:])

                def derive(own: StoredTensor = own, part: int = part) -> NDArray[np.uint8]:
                    items = byte_rows(own).view(f"<u{own.row_bytes // self._fused}")
                    return np.ascontiguousarray(self._own(items.T, part)).view(np.uint8)

                yield DerivedTensor.of(own, derive, shape=(self._outputs, inputs))

    def interleaved_biases(self) -> Iterator[StoredTensor]:
        if stored := self._take("_bias", (self._fused,), tuple(WEIGHT_TYPES)):
            for expert, part, name in self._each("bias"):
                own = part_of(stored, name, expert, stored.shape[1:])

                def derive(own: StoredTensor = own, part: int = part) -> NDArray[np.uint8]:
                    return self._own(byte_rows(own), part)

                yield DerivedTensor.of(own, derive, shape=(self._outputs,))

    def mxfp4(self, inputs: int) -> Iterator[StoredTensor]:
        """Codes and exponents in two tensors, which become GGUF's blocks without loss."""
        grid = (self._fused, inputs // _MX_BLOCK)
        if inputs % _MX_BLOCK or not (blocks := self._take("_blocks", (*grid, 16), ("U8",))):
            return
        scales = self._plan.take(f"{self._stem}_scales", (self._count, *grid), ("U8",))
        for expert, part, name in self._each("weight"):
            own = [part_of(whole, name, expert, whole.shape[1:]) for whole in (blocks, scales)]

            def derive(own: list[StoredTensor] = own, part: int = part) -> NDArray[np.uint8]:
                return _ggml_blocks(*(self._own(byte_rows(tensor), part) for tensor in own))

            tensor = DerivedTensor.of(own[0], derive)
            row_bytes = grid[1] * GGML_TYPES["MXFP4"].block.itemsize
            shape = (self._outputs, inputs)
            yield replace(tensor, dtype="MXFP4", shape=shape, bytes_per_row=row_bytes)

    def _own(self, rows: NDArray[np.uint8], part: int) -> NDArray[np.uint8]:
        return rows[part :: len(self._parts)]

    def _take(
        self, suffix: str, shape: tuple[int, ...], dtypes: tuple[str, ...]
    ) -> StoredTensor | None:
        if (name := self._stem + suffix) not in self._plan.tensors:
            return None
        return self._plan.take(name, (self._count, *shape), dtypes)

    def _each(self, kind: str) -> Iterator[tuple[int, int, str]]:
        for expert in range(self._count):
            for index, part in enumerate(self._parts):
                yield expert, index, f"{self._name}.{expert}.{part}.{kind}"


def _ggml_blocks(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """A byte of `codes` holds two neighbours, and a byte of GGUF's holds weights 16 apart."""
    halves = codes.reshape(*exponents.shape, 2, 8)
    first, second = halves[:, :, 0], halves[:, :, 1]
    blocks = np.empty((*exponents.shape, 17), np.uint8)
    blocks[..., 0] = exponents
    blocks[..., 1::2] = first & 15 | second << 4
    blocks[..., 2::2] = first >> 4 | second & 0xF0
    return blocks
