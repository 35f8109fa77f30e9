"""Rows of logits, and settings to draw from them with."""

import numpy as np
from hypothesis import strategies as st


@st.composite
def logit_rows(draw):
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    row = generator.normal(size=draw(st.integers(2, 700))) * draw(st.sampled_from([0.01, 1, 4, 50]))
    return (row.round() if draw(st.booleans()) else row).astype(np.float32) + np.float32(0)


@st.composite
def draws(draw):
    logits = draw(logit_rows())
    ids = st.lists(st.integers(1, len(logits) - 1), max_size=30)
    optional = {
        "temperature": st.sampled_from([0.0, 1e-50, 1e-42, 1e6]) | st.floats(0.1, 3),
        "top_k": st.integers(1, 800),
        "top_p": st.floats(0, 1, exclude_min=True),
        "min_p": st.floats(0, 1),
        "repetition_penalty": st.floats(1e-6, 3),
        "frequency_penalty": st.floats(-2, 2),
        "presence_penalty": st.floats(-2, 2),
        "prompt_ids": ids,
        "output_ids": ids,
        "biases": st.lists(st.tuples(st.integers(0, len(logits) - 1), st.floats(-100, 100))),
        "banned_ids": ids,
        "allowed_ids": ids.map(lambda some: [0, *some]),
        "allowed_bits": st.binary(max_size=100).map(lambda bits: b"\x65" + bits),
    }
    required = {"seed": st.integers(-(2**63), 2**63 - 1), "choice": st.integers(0, 99)}
    return logits, draw(st.fixed_dictionaries(required, optional=optional))
