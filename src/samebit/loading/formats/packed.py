"""Loads integer weights that are packed into int32 words: GPTQ, AWQ and compressed-tensors.

A weight is (code - zero point) * scale. The digest covers these numbers and not their packing, so
the same weights have the same fingerprint in each of the formats.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import Matrix
from samebit.backends.integers import INTEGER_SEGMENT, IntegerFormat, Integers
from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor
from samebit.loading.digests import SlabDigests, arrays_digest
from samebit.loading.formats.base import WEIGHT_TYPES, LoadPlan, fill_checked

Packing: TypeAlias = Literal["gptq", "awq", "compressed-tensors"]
# GPTQ v1 stores each zero point minus 1. Writers differ on a zero point of 0: the subtraction
# either wraps within its own field or borrows from the next field of the word.
ZeroShift: TypeAlias = Literal["none", "wraps", "borrows", "wraps or borrows"]
Codes: TypeAlias = NDArray[np.uint8]
Words: TypeAlias = NDArray[np.uint32]

CODE_NAMES = (".qweight", ".weight_packed")

_SLAB_WEIGHTS = 1 << 20  # fingerprints depend on where slabs begin
_BAND_BYTES, _MAX_BANDS = 4 << 20, 4
_AWQ_COLUMNS = (0, 2, 4, 6, 1, 3, 5, 7)  # the output in each field of a word
_NUMPY_TYPES = {"BF16": "<u2", "F16": "<u2", "F32": "<u4", "I8": "i1", "I32": "<i4", "I64": "<i8"}


class Scheme(NamedTuple):
    """The bit width, group size and symmetry with which a module was quantized."""

    bits: int
    group: int | None  # None means one group per row
    is_symmetric: bool
    needs_group_index: bool = False


class PackedLayout(NamedTuple):
    """How a GPTQ, AWQ or compressed-tensors checkpoint is packed, according to its config."""

    method: str  # as `--quantization` spells it
    packing: Packing
    schemes: tuple[tuple[re.Pattern[str], Scheme], ...]  # the first match applies
    zero_shift: ZeroShift = "none"

    def scheme_of(self, module: str) -> Scheme:
        for pattern, scheme in self.schemes:
            if pattern.match(module):
                return scheme
        raise ModelError(f"{module} is quantized, but no target in quantization_config names it.")


class _Parts(NamedTuple):
    """The tensors of one module."""

    codes: StoredTensor
    scales: StoredTensor
    zeros: StoredTensor | None
    group_index: StoredTensor | None
    shape: StoredTensor | None
    unused_bias: StoredTensor | None  # AutoGPTQ saves zeros for a layer that has no bias


def packed_matrix(
    plan: LoadPlan, layout: PackedLayout, module: str, shape: tuple[int, int], *, has_bias: bool
) -> Matrix:
    stored = next(plan.tensors[own] for end in CODE_NAMES if (own := module + end) in plan.tensors)
    scheme, (outputs, inputs) = layout.scheme_of(stored.spelling.rpartition(".")[0]), shape
    group = min(scheme.group or inputs, inputs)
    groups, per_word = -(-inputs // group), 32 // scheme.bits
    input_words, output_words = -(-inputs // per_word), -(-outputs // per_word)

    def find(name: str, size: tuple[int, ...], dtypes: Iterable[str] = ("I32",)) -> StoredTensor:
        return plan.find(f"{module}.{name}", size, dtypes)

    def has(name: str) -> bool:
        return f"{module}.{name}" in plan.tensors

    stated_shape = None
    if layout.packing == "compressed-tensors":
        codes = find("weight_packed", (outputs, input_words))
        scales = find("weight_scale", (outputs, groups), WEIGHT_TYPES)
        zeros_name, index_name = "weight_zero_point", "weight_g_idx"
        # Its early versions did not pack zero points.
        is_unpacked = has(zeros_name) and plan.tensors[f"{module}.{zeros_name}"].dtype == "I8"
        zeros_shape = (outputs if is_unpacked else output_words, groups)
        if has("weight_shape"):
            stated_shape = find("weight_shape", (2,), ("I64", "I32"))
    else:
        is_awq, is_unpacked = layout.packing == "awq", False
        codes = find("qweight", (inputs, output_words) if is_awq else (input_words, outputs))
        scales = find("scales", (groups, outputs), WEIGHT_TYPES)
        zeros_name, zeros_shape, index_name = "qzeros", (groups, output_words), "g_idx"
    zeros = index = bias = None
    if has(zeros_name) or not scheme.is_symmetric:
        zeros = find(zeros_name, zeros_shape, ["I8" if is_unpacked else "I32"])
    if has(index_name) or (scheme.needs_group_index and groups > 1):
        index = find(index_name, (inputs,), ("I32", "I64"))
    if has("bias") and not has_bias:
        bias = find("bias", (outputs,), WEIGHT_TYPES)

    form = IntegerFormat(
        scheme.bits,
        math.gcd(group, INTEGER_SEGMENT) if groups > 1 else INTEGER_SEGMENT,
        WEIGHT_TYPES[scales.dtype],
        zero=2 ** (scheme.bits - 1) if scheme.is_symmetric else 0,
        has_zero_points=not scheme.is_symmetric,
    )
    matrix, rows = plan.new_matrix(codes.name, form, outputs, inputs)
    parts = _Parts(codes, scales, zeros, index, stated_shape, bias)
    plan.readers[f"{module}.weight"] = _Packed(parts, layout, form, group, matrix, rows)
    return matrix


@dataclass(frozen=True)
class _Packed:
    """The `TensorReader` for one module's packed codes, scales and zero points."""

    parts: _Parts
    layout: PackedLayout
    form: IntegerFormat
    group: int  # the checkpoint's group size, which may be a multiple of `form.group`
    matrix: Matrix
    rows: range  # the outputs that this rank keeps

    @property
    def tensors(self) -> Iterable[StoredTensor]:
        return [tensor for tensor in self.parts if tensor]

    @property
    def size_bytes(self) -> int:
        return self.matrix.size_bytes

    def read(self) -> SlabDigests:
        self._check_shape_and_bias()
        parts, form, inputs = self.parts, self.form, self.matrix.inputs
        scales = _values(parts.scales)
        scales = scales if self.layout.packing == "compressed-tensors" else scales.T
        zeros, order = self._zero_points(scales.shape), self._order()
        if order is not None:
            self.matrix.order_inputs(order)
        header = ["packed", form.bits, self.group, parts.scales.dtype, self.matrix.outputs, inputs]
        ordering = [] if order is None else [order]
        spread = np.arange(0, inputs, form.group) // self.group
        digests = {}
        for first, codes in self._slabs():
            slab = slice(first, first + len(codes))
            digests[first] = arrays_digest(header, codes, scales[slab], zeros[slab], *ordering)
            start, stop = max(first, self.rows.start), min(slab.stop, self.rows.stop)
            own = codes[start - first : stop - first]
            integers = Integers(
                own if order is None else own.take(order, axis=1),
                scales[start:stop, spread],
                zeros[start:stop, spread] if form.has_zero_points else None,
            )
            fill_checked(self.matrix, start - self.rows.start, form, integers, parts.scales.name)
        return digests

    def _check_shape_and_bias(self) -> None:
        shape, bias = self.parts.shape, self.parts.unused_bias
        implied = [self.matrix.outputs, self.matrix.inputs]
        if shape and (stated := _values(shape).tolist()) != implied:
            raise ModelError(f"{shape.name} holds {stated}, but the config implies {implied}.")
        if bias and bias.floats().any():
            raise ModelError(f"{bias.name} is not zero, but the config gives that layer no bias.")

    def _order(self) -> NDArray[np.int32] | None:
        """Returns the input indices sorted by group (act-order), or None if already sorted."""
        if (tensor := self.parts.group_index) is None:
            return None
        index, in_order = _values(tensor), np.arange(self.matrix.inputs) // self.group
        if np.array_equal(index, in_order):
            return None
        order = np.argsort(index, kind="stable").astype("<i4")
        if not np.array_equal(index[order], in_order):
            raise ModelError(f"{tensor.name} does not put the inputs into groups of {self.group}.")
        return order

    def _zero_points(self, shape: tuple[int, ...]) -> Codes:
        """Returns the zero points as [outputs, groups]."""
        tensor, middle = self.parts.zeros, 2 ** (self.form.bits - 1)
        if tensor is None:
            return np.broadcast_to(np.uint8(middle), shape)
        if tensor.dtype == "I8":
            signed = _values(tensor)
            if signed.min() < -middle or signed.max() >= middle:
                raise ModelError(f"{tensor.name} does not fit in {self.form.bits} bits.")
            stored = signed.view(np.uint8) + np.uint8(middle)
        else:
            words = _values(tensor).view("<u4")
            words = words if self.layout.packing == "compressed-tensors" else words.T
            stored = self._by_output(words)[: shape[0]]
        if not self.form.has_zero_points:
            # Symmetric weights have a known zero point, so accept both GPTQ v1's and v2's value.
            allowed = (middle, middle - 1) if self.layout.packing == "gptq" else (middle,)
            if not any((stored == zero).all() for zero in allowed):
                raise ModelError(
                    f"quantization_config says that the weights are symmetric, but {tensor.name} "
                    "holds other zero points."
                )
            return np.broadcast_to(np.uint8(middle), shape)
        if (shift := self.layout.zero_shift) == "none":
            return stored
        wrapped = (stored + np.uint8(1)) & np.uint8(15)
        if shift == "wraps":
            return wrapped
        borrowed = self._by_output(words + np.uint32(0x11111111))[: shape[0]]
        if shift != "borrows" and not np.array_equal(wrapped, borrowed):
            raise ModelError(
                f"{tensor.name} holds a zero point of 0, which versions of GPTQModel from 7 on "
                "store in two ways in the format gptq. Save the model as gptq_v2."
            )
        return borrowed

    def _by_output(self, words: Words) -> Codes:
        """Unpacks words that run along the first axis."""
        bits, per_word = self.form.bits, 32 // self.form.bits
        words = np.ascontiguousarray(words)
        codes = np.empty((len(words), per_word, words.shape[1]), np.uint8)
        columns = _AWQ_COLUMNS if self.layout.packing == "awq" else range(per_word)
        for field, column in enumerate(columns):
            codes[:, column] = words >> np.uint32(field * bits)
        codes &= np.uint8(2**bits - 1)
        return codes.reshape(-1, words.shape[1])

    def _by_input(self, words: Words) -> Codes:
        """Unpacks words that run along the second axis."""
        codes = np.ascontiguousarray(words).view(np.uint8)
        if self.form.bits == 4:
            pairs = codes.astype("<u2")
            pairs |= pairs << np.uint16(4)
            pairs &= np.uint16(0x0F0F)
            codes = pairs.view(np.uint8)
        return codes[:, : self.matrix.inputs]

    def _slabs(self) -> Iterator[tuple[int, Codes]]:
        """Yields (first output, codes [outputs, inputs]) for the slabs that cover the kept rows.

        GPTQ and AWQ store outputs as columns, so reading any band of outputs takes a pass over the
        whole tensor. Using a few bands keeps both the memory and the number of passes small.
        """
        tensor, packing, outputs = self.parts.codes, self.layout.packing, self.matrix.outputs
        step = max(1, _SLAB_WEIGHTS // self.matrix.inputs // 64) * 64
        firsts = range(self.rows.start - self.rows.start % step, self.rows.stop, step)
        per_column = 32 // self.form.bits if packing == "awq" else 1
        slab_bytes = step * self.matrix.inputs * self.form.bits // 8
        count = max(_BAND_BYTES // slab_bytes, -(-len(firsts) // _MAX_BANDS))
        for band in (firsts[i : i + count] for i in range(0, len(firsts), count)):
            start, stop = band[0], min(band[-1] + step, outputs)
            if packing == "compressed-tensors":
                words = _values(tensor, rows=range(start, stop))
            else:
                columns = range(start // per_column, -(-stop // per_column))
                words = _values(tensor, columns=columns).T
            for first in band:
                own = words[(first - start) // per_column :][: step // per_column].view("<u4")
                codes = self._by_output(own) if packing == "awq" else self._by_input(own)
                yield first, codes[: outputs - first]
            del words, own  # before the next band is read


def _values(
    tensor: StoredTensor, rows: range | None = None, columns: range | None = None
) -> NDArray[Any]:
    """Reads a vector, or a part of a matrix. Floats are returned as their bit patterns."""
    width, dtype = math.prod(tensor.shape[1:]), _NUMPY_TYPES[tensor.dtype]
    rows, columns = rows or range(tensor.rows), columns or range(width)
    values = np.empty((len(rows), len(columns)), dtype)
    for first, slab in tensor.slabs(rows):
        own = slab.view(dtype).reshape(-1, width)[max(0, rows.start - first) : rows.stop - first]
        values[max(0, first - rows.start) :][: len(own)] = own[:, columns.start : columns.stop]
    return values if len(tensor.shape) > 1 else values[:, 0]
