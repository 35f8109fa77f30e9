"""Specifies the resizing of pictures. It is Pillow's method, with a sine that is our own."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from samebit.arithmetic.numbers import cos_sin

_ONE = 2**22  # of a weight


def _sinc(x: float) -> float:
    return cos_sin(x / 2)[1] / (x * math.pi) if x else 1.0


def _bicubic(x: float) -> float:
    return (1.5 * x - 2.5) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * -0.5


# Each filter's reach, and its weight at a distance within that.
_FILTERS: dict[str, tuple[int, Callable[[float], float]]] = {
    "bilinear": (1, lambda x: 1 - x),
    "bicubic": (2, _bicubic),
    "lanczos": (3, lambda x: _sinc(x) * _sinc(x / 3)),
}


def resize(pixels: NDArray[np.uint8], height: int, width: int, kind: str) -> NDArray[np.uint8]:
    """Resizes [height, width, 3] bytes across and then down, with bytes between the two."""
    across = _resize_first_axis(pixels.swapaxes(0, 1), width, kind).swapaxes(0, 1)
    return _resize_first_axis(across, height, kind)


def _resize_first_axis(pixels: NDArray[np.uint8], size: int, kind: str) -> NDArray[np.uint8]:
    if size == len(pixels):
        return pixels
    (reach, weight_at), step, rows = _FILTERS[kind], len(pixels) / size, []
    width = max(step, 1.0)  # shrinking widens the filter
    for center in ((output + 0.5) * step for output in range(size)):
        first, end = (int(center + side * (reach * width) + 0.5) for side in (-1, 1))
        inputs, total = range(max(0, first), min(len(pixels), end)), 0.0
        distances = (abs((i - center + 0.5) * (1 / width)) for i in inputs)
        weights = [weight_at(x) if x < reach else 0.0 for x in distances]
        for weight in weights:
            total += weight
        whole = [int(weight / total * _ONE + (-0.5 if weight < 0 else 0.5)) for weight in weights]
        sums = np.tensordot(whole, pixels[inputs].astype(np.int64), 1)
        rows.append(np.clip((sums + _ONE // 2) // _ONE, 0, 255))
    return np.array(rows, np.uint8)
