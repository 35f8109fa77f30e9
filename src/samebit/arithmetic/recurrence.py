"""Specifies the gated delta rule (Yang et al., 2024), one position at a time."""

import numpy as np

from samebit.arithmetic.numbers import Floats, exp, f32, fma, lane_sum
from samebit.arithmetic.rowwise import sigmoid


def softplus(x: Floats) -> Floats:
    """max(x, 0) + log(1 + y) for y = e^-|x|, by eight terms of 2 * atanh(y / (2 + y))."""
    decay = exp(-np.abs(x))
    ratio = decay / (f32(2) + decay)
    series = f32(2 / 15)
    for odd in range(13, 0, -2):
        series = fma(series, ratio * ratio, 2 / odd)
    return fma(series, ratio, np.where(x < 0, f32(0), x))


def causal_convolution(x: Floats, filters: Floats) -> Floats:
    """Each channel is an FMA chain over [taps, channels] from its oldest input, and then SiLU."""
    padded, total = np.pad(x, [(len(filters) - 1, 0), (0, 0)]), np.zeros_like(x)
    for tap, weights in enumerate(filters):
        total = fma(weights, padded[tap : tap + len(x)], total)
    return f32(total * sigmoid(total))


def _with_length(x: Floats, length: float) -> Floats:
    return f32(x * (f32(length) / np.sqrt(lane_sum(x * x) + f32(1e-6)))[..., None])


def _recall(memory: Floats, keys: Floats) -> Floats:
    """Multiplies each head's key by its [key_dim, value_dim] memory, as one FMA chain."""
    total = np.zeros_like(memory[:, 0])
    for channel in range(keys.shape[1]):
        total = fma(keys[:, channel, None], memory[:, channel], total)
    return total


def gated_delta(
    mixed: Floats,
    steps: Floats,
    strengths: Floats,
    filters: Floats,
    rates: Floats,
    step_biases: Floats,
    key_heads: int,
    key_dim: int,
) -> Floats:
    """Runs one sequence from its start. A row of `mixed` has the queries, keys and values.

    `steps` and `strengths` are [positions, value heads]. Consecutive value heads share a key head.
    """
    (length, heads), width = steps.shape, key_heads * key_dim
    parts = np.split(causal_convolution(mixed, filters), [width, 2 * width], axis=1)
    queries, keys = (
        np.repeat(part.reshape(length, key_heads, key_dim), heads // key_heads, axis=1)
        for part in parts[:2]
    )
    queries = _with_length(queries, float(f32(1) / np.sqrt(f32(key_dim))))
    keys, values = _with_length(keys, 1), parts[2].reshape(length, heads, -1)
    decays = exp(softplus(steps + step_biases) * -rates)[..., None]
    memory, out = np.zeros((heads, key_dim, values.shape[2]), np.float32), np.empty_like(values)
    for position, strength in enumerate(sigmoid(strengths)[..., None]):
        key, decay = keys[position], decays[position]
        change = (values[position] - decay * _recall(memory, key)) * strength
        memory = fma(key[:, :, None], change[:, None], memory * decay[:, None])
        out[position] = _recall(memory, queries[position])
    return out.reshape(length, -1)
