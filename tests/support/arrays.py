"""Inputs for the kernels."""

import ml_dtypes
import numpy as np
from hypothesis import strategies as st

seeds = st.integers(0, 2**32)


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) * scale).astype(np.float32)


def stored(weight, dtype):
    narrow = weight.astype(dtype)
    return narrow.view(np.uint16) if dtype is ml_dtypes.bfloat16 else narrow
