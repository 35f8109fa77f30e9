"""Specifies mixtures of experts. An expert's own products are ordinary linear layers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.arithmetic.layers import linear
from samebit.arithmetic.numbers import Floats, exp, f32, fma, lane_sum


def route(
    logits: Floats, chosen: int, renormalizes: bool = True, scales: Floats | None = None
) -> tuple[NDArray[np.intp], Floats]:
    """Returns each row's experts and their weights, from the largest logit down.

    A tie goes to the lower number. The softmax is over the chosen experts if `renormalizes`, and
    otherwise over all.
    """
    experts = np.argsort(-logits, axis=-1, kind="stable")[:, :chosen]
    every = exp(logits - logits.max(axis=-1, keepdims=True))
    own = np.take_along_axis(every, experts, axis=-1)
    weights = f32(own / lane_sum(own if renormalizes else every)[:, None])
    return experts, weights if scales is None else weights * scales[experts]


def combine(results: Floats, weights: Floats) -> Floats:
    """Adds up [rows, chosen, width] as one FMA chain, in the order in which `route` lists them."""
    total = np.zeros_like(results[:, 0])
    for place in range(weights.shape[1]):
        total = fma(weights[:, place, None], results[:, place], total)
    return total


def mixture(
    x: Floats,
    logits: Floats,
    matrices: Sequence[NDArray[Any]],
    chosen: int,
    renormalizes: bool = True,
    scales: Floats | None = None,
) -> Floats:
    """Applies experts that are one matrix each."""
    experts, weights = route(logits, chosen, renormalizes, scales)
    every = np.stack([linear(x, matrix) for matrix in matrices], axis=1)
    return combine(np.take_along_axis(every, experts[:, :, None], axis=1), weights)
