"""Runs a vision encoder on one tile at a time, in pieces."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np

from samebit.backends.base import Floats
from samebit.backends.cpu.backend import CpuBackend
from samebit.backends.cpu.stages import StagedForward
from samebit.loading.weight_cache import CachedMatrices
from samebit.models.vision.base import Pixels, Projector, Tower

_KEPT_PATCHES = 4096  # the buffers of a larger tile are given back after it
_PIECE_PRODUCTS = 2**34  # attention is cut into pieces of about so many multiply-adds


class ImageEncoder:
    """Turns tiles into features. A new tile abandons the one before."""

    def __init__(
        self,
        tower: Tower[Any],
        backend: CpuBackend,
        layer_weights: int,
        cached_weights: CachedMatrices | None,
    ) -> None:
        self._cached_weights = cached_weights
        self._tower, self._backend = tower, backend
        self._weights_per_layer = layer_weights / len(tower.layers)
        self._kept: dict[object, StagedForward] = {}

    def encode(self, pixels: Pixels) -> Generator[float, None, Floats]:
        """Yields the multiply-adds of each piece that it has done, and returns a row a position."""
        tower, found = self._tower, dict[int, Floats]()
        rows, coordinates = tower.inputs(pixels)
        forward = self._compiled(tower, rows, len(rows))
        forward.begin(rows, coordinates)
        count, attention = len(rows), 2 * len(rows) ** 2 * tower.config.hidden_size
        parts = math.ceil(attention / _PIECE_PRODUCTS)
        del rows
        for layers in range(len(tower.layers) + 1):
            for number, projector in enumerate(tower.projectors):
                if projector.layers == layers:
                    found[number] = self._project(projector, forward.output(2 * layers))
            if layers == len(tower.layers):
                break
            yield count * self._weights_per_layer
            for part in range(parts):
                forward.resume(2 * layers + 1, part, parts)
                yield attention / parts
            forward.resume(2 * layers + 2)
        if self._cached_weights:
            self._cached_weights.check_unchanged()
        return np.hstack([found[number] for number in sorted(found)])

    def close(self) -> None:
        if self._cached_weights:
            self._cached_weights.close()

    def _project(self, projector: Projector, states: Floats) -> Floats:
        group = self._tower.config.merge_size**2
        rows = projector.merge(states.reshape(-1, group, states.shape[1]))
        forward = self._compiled(projector.forward, rows, len(states))
        forward.begin(rows)
        return forward.output(0).copy()

    def _compiled(self, function: Any, rows: Floats, patches: int) -> StagedForward:
        if (forward := self._kept.get(function)) is None or forward.max_rows < len(rows):
            forward = StagedForward(self._backend, function, rows.shape[1], len(rows))
            if patches <= _KEPT_PATCHES:
                self._kept[function] = forward
        return forward
