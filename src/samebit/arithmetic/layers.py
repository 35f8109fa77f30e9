"""Specifies linear layers, LoRA, RoPE and attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.arithmetic import fp8
from samebit.arithmetic.numbers import SEGMENT, Floats, chain, cos_sin, exp, f32, fma, lane_sum


def widen(weight: NDArray[Any]) -> Floats:
    """Converts to float32 exactly. NumPy has no bfloat16, so uint16 holds its bit patterns."""
    if weight.dtype == np.uint16:
        return (weight.astype(np.uint32) << 16).view(np.float32)
    return f32(weight)


def linear(x: Floats, weight: NDArray[Any], bias: Floats | None = None) -> Floats:
    """Returns x @ weight.T + bias. Each 128 inputs form an FMA chain, and these add in order."""
    columns = widen(weight).T
    total = np.zeros((len(x), len(weight)), np.float32)
    for start in range(0, len(columns), SEGMENT):
        total += chain(x[:, start : start + SEGMENT], columns[start : start + SEGMENT])
    return total if bias is None else total + bias


def linear_fp8(
    x: Floats, weight: NDArray[np.uint8], scales: Floats, group: int | None = None
) -> Floats:
    """Multiplies by FP8 weights that have a scale per `group` inputs, or by default per row."""
    columns, length = f32(fp8.decode(weight).T / fp8.FACTOR), min(SEGMENT, group or SEGMENT)
    total = np.zeros((len(x), len(weight)), np.float32)
    for start in range(0, len(columns), length):
        segment = chain(x[:, start : start + length], columns[start : start + length])
        total = fma(scales[:, start // group if group else 0] * fp8.FACTOR, segment, total)
    return total


def linear_quantized(x: Floats, weight: Floats) -> Floats:
    """Multiplies by `weight` as `--quantization fp8` quantizes it."""
    bits, scales = fp8.quantize(weight)
    return linear_fp8(x, bits, scales[:, None])


def linear_adapted(
    x: Floats, weight: NDArray[Any], a: NDArray[Any], b: NDArray[Any], scale: float
) -> Floats:
    """Applies a layer with LoRA. The update is added last, and never merged into the weight."""
    return fma(scale, linear(linear(x, a), b), linear(x, weight))


def rotations(start: int, count: int, turns: Sequence[float], magnitude: float) -> Floats:
    """Returns RoPE's factors as [cosine or sine, position, pair]."""
    angles = [[cos_sin((start + row) * rate) for rate in turns] for row in range(count)]
    return f32(np.array(angles) * magnitude).transpose(2, 0, 1)


def rope(x: Floats, start: int, turns: Sequence[float], magnitude: float) -> Floats:
    """Rotates [rows, heads, head_dim], whose first row is at position `start`.

    `turns` holds the turns per position of each pair of channels (i, i + len(turns)). Any further
    channels stay as they are.
    """
    cos, sin = rotations(start, len(x), turns, magnitude)[:, :, None]
    a, b, rest = np.split(x, [len(turns), 2 * len(turns)], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def grid_rope(
    x: Floats,
    coordinates: NDArray[Any],
    turns: Sequence[float],
    axes: Sequence[int],
    first: int = 0,
) -> Floats:
    """RoPE in an image, from channel `first` on. A pair turns with one of a row's coordinates."""
    pairs = [*zip(turns, axes, strict=True)]
    angles = [[cos_sin(int(own[axis]) * rate) for rate, axis in pairs] for own in coordinates]
    cos, sin = f32(np.array(angles)).transpose(2, 0, 1)[:, :, None]
    before, a, b, rest = np.split(x, [first + n * len(turns) for n in range(3)], axis=-1)
    return np.concatenate([before, a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


def quantize_kv(x: Floats, kv_format: str, *, is_key: bool) -> tuple[Floats, Floats]:
    """Quantizes [positions, head_dim] for the KV cache. Returns the values and a scale each.

    In float16, a position's scale is the power of two that brings its largest magnitude into [2^14,
    2^15), but at least 2^-40.
    """
    if kv_format == "fp8":
        bits, scales = fp8.quantize_closely(x) if is_key else fp8.quantize(x)
        return f32(fp8.decode(bits) / fp8.FACTOR), f32(scales * fp8.FACTOR)
    _, exponent = np.frexp(np.maximum(np.abs(x).max(axis=-1), f32(2.0**-26)))
    scale = f32(np.ldexp(1.0, exponent - 15))
    return f32((x / scale[:, None]).astype(np.float16)), scale


def bias_scores(queries: Floats, bias: Floats, angles: Floats) -> Floats:
    """Returns [queries, positions]: each query times the key bias, rotated to each position."""
    (a, b), (bias_a, bias_b) = np.split(queries, 2, axis=-1), np.split(bias, 2)
    coefficients = np.hstack([a * bias_a + b * bias_b, b * bias_a - a * bias_b])
    return chain(coefficients, np.hstack([*angles]).T)


def attention(
    queries: Floats,
    keys: Floats,
    values: Floats,
    window: int | None = None,
    kv_format: str = "float16",
    key_bias: tuple[Floats, Sequence[float], float] | None = None,
    scale: float | None = None,
    sinks: Floats | None = None,
    two_way: Sequence[range] = (),
) -> Floats:
    """Causal attention over one sequence. The arrays are [positions, heads, head_dim].

    `key_bias` holds the [heads, head_dim] bias that was added to the keys before RoPE, and RoPE's
    turns and magnitude. The FP8 cache stores the keys without the bias, and its contribution is
    added to the scores in float32. A head's sink is one more score, which has no value. A position
    in one of the `two_way` ranges also sees the rest of that range.
    """
    length, heads, head_dim = queries.shape
    group = heads // keys.shape[1]
    scaled = f32(queries * (f32(1) / np.sqrt(f32(head_dim)) if scale is None else f32(scale)))
    if key_bias := key_bias if kv_format == "fp8" else None:
        keys = keys - rope(np.broadcast_to(key_bias[0], keys.shape), 0, *key_bias[1:])
    out = np.empty_like(queries)
    for kv_head in range(keys.shape[1]):
        members = slice(kv_head * group, (kv_head + 1) * group)
        key_numbers, key_scales = quantize_kv(keys[:, kv_head], kv_format, is_key=True)
        value_numbers, value_scales = quantize_kv(values[:, kv_head], kv_format, is_key=False)
        own_queries = scaled[:, members].reshape(-1, head_dim)
        all_scores = chain(own_queries, key_numbers.T) * key_scales
        if key_bias:
            angles = rotations(0, length, *key_bias[1:])
            all_scores += bias_scores(own_queries, key_bias[0][kv_head], angles)
        for position, scores in enumerate(all_scores.reshape(length, group, length)):
            begin = max(0, position + 1 - (window or length))
            end = next((own.stop for own in two_way if position in own), position + 1)
            visible = scores[:, begin:end]
            weights = np.zeros_like(scores)
            sink = f32(-np.inf) if sinks is None else sinks[members]
            peak = np.maximum(visible.max(axis=-1), sink)
            weights[:, begin:end] = exp(visible - peak[:, None])
            total = np.zeros((group, head_dim), np.float32)
            for start in range(0, end, SEGMENT):  # segments lie at absolute positions
                part = slice(max(begin, start), min(end, start + SEGMENT))
                total += chain(weights[:, part] * value_scales[part], value_numbers[part])
            out[position, members] = total / (lane_sum(weights) + exp(sink - peak))[:, None]
    return out
