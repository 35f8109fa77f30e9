"""Specifies elementwise ops, activations and norms. A function's name is its op's `kind`."""

import math

import numpy as np

from samebit.arithmetic.numbers import Floats, exp, f32, fma, lane_sum

# log Phi(t) for t from -6 to 0, highest power first. It is fitted so that GELU is within 2e-7.
_LOG_TAIL = "1.456a5ap-16 1.06b53ep-11 1.67e21ep-8 1.2dd5acp-5 -1.45c50ap-2 1.988706p-1 -1.62e43p-1"


def sigmoid(x: Floats) -> Floats:
    decay = exp(-np.abs(x))
    return f32(np.where(x < 0, decay, f32(1)) / (f32(1) + decay))


def add(a: Floats, b: Floats) -> Floats:
    return a + b


def multiply(a: Floats, b: Floats) -> Floats:
    return a * b


def sigmoid_gate(gate: Floats, x: Floats) -> Floats:
    return f32(sigmoid(gate) * x)


def swiglu(gate: Floats, up: Floats) -> Floats:
    return f32(gate * sigmoid(gate) * up)


def gelu_tanh(x: Floats) -> Floats:
    """GELU in its tanh form, with (1 + tanh(x)) / 2 = sigmoid(2 * x)."""
    factor = 2 * math.sqrt(2 / math.pi)
    return f32(x * sigmoid(x * fma(x * x, factor * 0.044715, factor)))


def geglu(gate: Floats, up: Floats) -> Floats:
    return f32(gelu_tanh(gate) * up)


def clamped_swiglu(gate: Floats, up: Floats) -> Floats:
    """gpt-oss's activation."""
    gate = np.minimum(gate, f32(7))
    return f32(gate * sigmoid(gate * f32(1.702)) * (np.clip(up, f32(-7), f32(7)) + f32(1)))


def scale(x: Floats, factor: float) -> Floats:
    return f32(x * f32(factor))


def soft_cap(x: Floats, cap: float) -> Floats:
    """cap * tanh(x / cap)."""
    decay = exp(-np.abs(x) * (f32(2) / f32(cap)))
    size = (f32(1) - decay) / (f32(1) + decay) * f32(cap)
    return fma(x, 0, np.where(x < 0, f32(0) - size, size))


def tanh(x: Floats) -> Floats:
    return soft_cap(x, 1)


def gelu(x: Floats) -> Floats:
    """GELU in its erf form, as max(x, 0) - |x| * Phi(-|x|)."""
    t = np.maximum(np.where(x < 0, x, f32(0) - x), f32(-6))
    series, *rest = map(f32, map(float.fromhex, _LOG_TAIL.split()))
    for coefficient in rest:
        series = fma(series, t, coefficient)
    return fma(t, exp(series), np.where(x < 0, f32(0), x))


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    """Normalizes each run of len(weight) channels."""
    groups = x.reshape(-1, len(weight))
    inverse = f32(1) / np.sqrt(lane_sum(groups * groups) / f32(len(weight)) + f32(epsilon))
    return f32(groups * inverse[:, None] * weight).reshape(x.shape)


def layer_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    groups = x.reshape(-1, len(weight))
    centered = groups - (lane_sum(groups) / f32(len(weight)))[:, None]
    return rms_norm(centered, weight, epsilon).reshape(x.shape)


ELEMENTWISE = {
    function.__name__: function
    for function in (add, multiply, sigmoid_gate, swiglu, geglu, clamped_swiglu)
}
NORMS = {function.__name__: function for function in (rms_norm, layer_norm)}
ACTIVATIONS = {function.__name__: function for function in (gelu, gelu_tanh, tanh)}


def elementwise(kind: str, a: Floats, b: Floats) -> Floats:
    return ELEMENTWISE[kind](a, b)


def activate(kind: str, x: Floats) -> Floats:
    return ACTIVATIONS[kind](x)


def norm(
    kind: str, x: Floats, weight: Floats, epsilon: float, bias: Floats | None = None
) -> Floats:
    out = NORMS[kind](x, weight, epsilon)
    return out if bias is None else (out.reshape(-1, len(bias)) + bias).reshape(x.shape)
