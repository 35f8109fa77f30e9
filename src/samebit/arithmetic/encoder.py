"""Specifies the ops in which a row sees its whole text: an encoder's attention, and pooling."""

import numpy as np

from samebit.arithmetic.numbers import SEGMENT, Floats, chain, exp, f32, lane_sum


def encoder_attention(
    queries: Floats, keys: Floats, values: Floats, distance_bias: Floats | None = None
) -> Floats:
    """Two-way attention over one text. The arrays are [positions, heads, head_dim].

    `distance_bias` is [heads, 2 * reach + 1], by a key's position less the query's. Its ends stand
    for all greater distances.
    """
    length, heads, head_dim = queries.shape
    scaled, out = f32(queries * (f32(1) / np.sqrt(f32(head_dim)))), np.empty_like(queries)
    distances = np.arange(length) - np.arange(length)[:, None]
    for head in range(heads):
        scores = chain(scaled[:, head], keys[:, head].T)
        if distance_bias is not None:
            reach = distance_bias.shape[1] // 2
            scores += distance_bias[head, reach + distances.clip(-reach, reach)]
        weights = exp(scores - scores.max(axis=-1, keepdims=True))
        total = np.zeros((length, head_dim), np.float32)
        for start in range(0, length, SEGMENT):
            total += chain(weights[:, start:][:, :SEGMENT], values[start:][:SEGMENT, head])
        out[:, head] = total / lane_sum(weights)[:, None]
    return out


def pool(kind: str, x: Floats) -> Floats:
    """Reduces a text's rows to one. A mean adds them in order, in float64."""
    if kind == "max":
        return f32(x.max(axis=0) + f32(0))
    return f32(sum(x[1:].astype(np.float64), x[0].astype(np.float64)) / len(x))
