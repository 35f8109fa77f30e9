"""Loads matrices that are stored as FP8 with scales."""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import Floats, Matrix
from samebit.errors import ModelError
from samebit.loading.formats.base import (
    FP8,
    WEIGHT_TYPES,
    LoadPlan,
    StreamingReader,
    discard,
    finite,
)


class Block(NamedTuple):
    """The shape of a block of FP8 weights that share one scale. None spans a whole dimension."""

    rows: int | None
    columns: int | None

    def grid(self, outputs: int, inputs: int) -> tuple[int, int]:
        return -(-outputs // (self.rows or outputs)), -(-inputs // (self.columns or inputs))

    def fits(self, scale_shape: tuple[int, ...], outputs: int, inputs: int) -> bool:
        rows, columns = self.grid(outputs, inputs)
        return (*scale_shape, 1, 1)[: max(2, len(scale_shape))] == (rows, columns)

    def by_output(self, scales: Floats, outputs: int, inputs: int) -> Floats:
        """Expands the scales to [outputs, groups of inputs]. The last blocks may be partial."""
        grid = scales.reshape(self.grid(outputs, inputs))
        return np.repeat(grid, min(self.rows or outputs, outputs), axis=0)[:outputs]


class Fp8Layout(NamedTuple):
    """How an FP8 checkpoint stores its scales, according to its `quantization_config`.

    A weight is always the stored value times its scale, even if the scale is named `scale_inv`.
    """

    method: str
    scale_name: str
    blocks: tuple[Block, ...]  # each matrix uses one of these
    skipped: tuple[str, ...]  # modules that the config excludes from FP8

    def skips(self, module: str) -> bool:
        return any(
            re.match(entry.removeprefix("re:"), module)
            if entry.startswith("re:")
            else entry == module
            for entry in self.skipped
        )


def fp8_matrix(plan: LoadPlan, layout: Fp8Layout, module: str, outputs: int, inputs: int) -> Matrix:
    weight = plan.find(f"{module}.weight", (outputs, inputs), [FP8])
    scale = plan.find(f"{module}.{layout.scale_name}", None, WEIGHT_TYPES)
    if layout.skips(weight.spelling.removesuffix(".weight")):
        raise ModelError(f"{weight.name} is FP8, but quantization_config says to skip it.")
    block = next((b for b in layout.blocks if b.fits(scale.shape, outputs, inputs)), None)
    if block is None:
        shapes = " or ".join(str(list(b.grid(outputs, inputs))) for b in layout.blocks)
        raise ModelError(
            f"{scale.name} has the shape {list(scale.shape)}, but the config implies {shapes}."
        )
    matrix, rows = plan.new_matrix(weight.name, "fp8", outputs, inputs, block.columns)

    def consume(first: int, data: NDArray[np.uint8]) -> None:
        if (data & 0x7F).max() == 0x7F:
            raise ModelError(f"{weight.name} holds a NaN.")
        matrix.fill(first, data)
        if first == 0:  # the scales are few, and a block's rows may span slabs
            scales = finite(scale.floats(), scale.name)
            own = block.by_output(scales, outputs, inputs)[rows.start : rows.stop]
            matrix.fill_scales(0, own.reshape(-1))

    plan.readers[weight.name] = StreamingReader(
        weight, consume, matrix.size_bytes, block, matrix, rows
    )
    plan.readers[scale.name] = StreamingReader(scale, discard, 0)
    return matrix
