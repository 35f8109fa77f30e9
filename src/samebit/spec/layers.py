"""The ops of a forward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.spec.numbers import SEGMENT, Floats, chain, cos_sin, exp, f32, lane_sum


def widen(weight: NDArray[Any]) -> Floats:
    """Exact. NumPy has no bfloat16, so uint16 stands for its bits."""
    if weight.dtype == np.uint16:
        return (weight.astype(np.uint32) << 16).view(np.float32)
    return f32(weight)


def linear(x: Floats, weight: NDArray[Any], bias: Floats | None = None) -> Floats:
    """[rows, inputs] times [outputs, inputs] transposed: a chain a segment, added in order."""
    columns = widen(weight).T
    total = np.zeros((len(x), len(weight)), np.float32)
    for start in range(0, len(columns), SEGMENT):
        total += chain(x[:, start : start + SEGMENT], columns[start : start + SEGMENT])
    return total if bias is None else total + bias


def add(a: Floats, b: Floats) -> Floats:
    return a + b


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """Normalises each run of len(weight) channels."""
    groups = x.reshape(-1, len(weight))
    inverse = f32(1) / np.sqrt(lane_sum(groups * groups) / f32(len(weight)) + f32(epsilon))
    return f32(groups * inverse[:, None] * weight).reshape(x.shape)


def swiglu(gate: Floats, up: Floats) -> Floats:
    decay = exp(-np.abs(gate))
    sigmoid = np.where(gate < 0, decay, f32(1)) / (f32(1) + decay)
    return f32(gate * sigmoid * up)


def rope(x: Floats, start: int, turns: Sequence[float], magnitude: float) -> Floats:
    """Rotates [rows, heads, head_dim], whose first row is at position `start`.

    `turns` holds the turns per position of each pair of channels (i, i + head_dim / 2).
    """
    angles = [[cos_sin((start + row) * rate) for rate in turns] for row in range(len(x))]
    cos, sin = f32(np.array(angles) * magnitude).transpose(2, 0, 1)[:, :, None]
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def narrow(x: Floats) -> tuple[Floats, Floats]:
    """What the float16 cache keeps of [positions, head_dim]: rounded numbers, and their scales.

    A scale is the power of two that brings its position's largest magnitude into [2^14, 2^15),
    but at least 2^-40.
    """
    _, exponent = np.frexp(np.maximum(np.abs(x).max(axis=-1), f32(2.0**-26)))
    scale = f32(np.ldexp(1.0, exponent - 15))
    return f32((x / scale[:, None]).astype(np.float16)), scale


def attention(queries: Floats, keys: Floats, values: Floats, window: int | None = None) -> Floats:
    """Causal attention over one sequence. Each argument is [positions, heads, head_dim]."""
    length, heads, head_dim = queries.shape
    group = heads // keys.shape[1]
    scaled = f32(queries * (f32(1) / np.sqrt(f32(head_dim))))
    out = np.empty_like(queries)
    for kv_head in range(keys.shape[1]):
        members = slice(kv_head * group, (kv_head + 1) * group)
        key_numbers, key_scales = narrow(keys[:, kv_head])
        value_numbers, value_scales = narrow(values[:, kv_head])
        all_scores = chain(scaled[:, members].reshape(-1, head_dim), key_numbers.T) * key_scales
        for position, scores in enumerate(all_scores.reshape(length, group, length)):
            begin, end = max(0, position + 1 - (window or length)), position + 1
            visible = scores[:, begin:end]
            weights = np.zeros_like(scores)
            weights[:, begin:end] = exp(visible - visible.max(axis=-1, keepdims=True))
            total = np.zeros((group, head_dim), np.float32)
            for start in range(0, end, SEGMENT):  # segments lie at absolute positions
                part = slice(max(begin, start), min(end, start + SEGMENT))
                total += chain(weights[:, part] * value_scales[part], value_numbers[part])
            out[position, members] = total / lane_sum(weights)[:, None]
    return out
