"""The specification of `f32-v1`, the CPU kernels' exact arithmetic, in slow NumPy.

The kernels must match it bit for bit, and the digests that the engine checks at start-up come from
it. It shares no code with the engine, and uses only operations that IEEE 754 defines exactly. A
released definition never changes: a new one gets a new name.
"""

from samebit.arithmetic.encoder import encoder_attention, pool
from samebit.arithmetic.experts import mixture
from samebit.arithmetic.int8 import embed_int8, linear_int8
from samebit.arithmetic.int16 import embed_int16, linear_int16
from samebit.arithmetic.integers import embed_integers, linear_int4, linear_integers
from samebit.arithmetic.layers import (
    attention,
    grid_rope,
    linear,
    linear_adapted,
    linear_fp8,
    linear_quantized,
    rope,
)
from samebit.arithmetic.recurrence import gated_delta
from samebit.arithmetic.resize import resize
from samebit.arithmetic.rowwise import activate, elementwise, norm, scale
from samebit.arithmetic.sampler import draw, logprobs, processed_logprobs

__all__ = [
    "activate",
    "attention",
    "draw",
    "elementwise",
    "embed_int8",
    "embed_int16",
    "embed_integers",
    "encoder_attention",
    "gated_delta",
    "grid_rope",
    "linear",
    "linear_adapted",
    "linear_fp8",
    "linear_int4",
    "linear_int8",
    "linear_int16",
    "linear_integers",
    "linear_quantized",
    "logprobs",
    "mixture",
    "norm",
    "pool",
    "processed_logprobs",
    "resize",
    "rope",
    "scale",
]
