"""Routing and grouped products match the specification, and an expert's own linear layer."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samebit import arithmetic
from samebit.arithmetic.experts import combine, route
from samebit.backends.arrays import numbers
from samebit.backends.base import Linear
from samebit.backends.integers import INT4, INT16
from samebit.loading.ggml_types import GGML_TYPES
from tests.support.answers import same_bits
from tests.support.blocks import random_blocks


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 20), st.booleans())
@example(rows=270, experts=2, chosen=2, renormalizes=False)  # more than one task has
@example(rows=1, experts=150, chosen=18, renormalizes=False)
def test_a_mixture(ops, rows, experts, chosen, renormalizes):
    x, matrices = numbers(rows, 9), [*numbers(experts, 140, 9)]
    logits = np.round(numbers(rows, experts, scale=8))
    arguments = (x, logits, matrices, min(chosen, experts), renormalizes, numbers(experts))
    assert same_bits(ops.mixture(*arguments), arithmetic.mixture(*arguments))


def test_a_tie_goes_to_the_lower_expert(ops):
    matrices = [np.full((1, 1), 2.0**number, np.float32) for number in range(4)]
    logits = np.array([[1, 3, 3, 3], [0, 0, 0, 0]], np.float32)
    assert ops.mixture(np.ones((2, 1), np.float32), logits, matrices, 2).tolist() == [[3], [1.5]]


def test_an_expert_that_is_not_chosen_is_not_read(ops):
    matrices = [np.full((3, 2), value, np.float32) for value in (np.nan, 1)]
    out = ops.mixture(np.ones((1, 2), np.float32), np.array([[0, 1]], np.float32), matrices, 1)
    assert out.tolist() == [[2, 2, 2]]


@pytest.mark.parametrize("logit", [np.nan, np.inf, -np.inf])
def test_a_logit_that_is_not_finite_spoils_only_its_row(ops, logit):
    x, logits, matrices = numbers(3, 5), numbers(3, 4), [*numbers(4, 6, 5)]
    expected = arithmetic.mixture(x, logits, matrices, 2)
    logits[1, 3] = logit
    out = ops.mixture(x, logits, matrices, 2)
    assert np.isnan(out[1]).all() and same_bits(out[::2], expected[::2])


def matrix_of(ops, kind, seed):
    name = kind.removesuffix(", reordered") if isinstance(kind, str) else None
    if name not in GGML_TYPES:
        return ops.quantized(numbers(40, 256, scale=seed + 1), kind)
    integers = GGML_TYPES[name].unpack(random_blocks(name, seed, 40, 256).reshape(-1), 256)
    order = np.roll(np.arange(256, dtype=np.int32), seed + 1) if name != kind else None
    return ops.integers(GGML_TYPES[name].format, integers, order)


@pytest.mark.parametrize(
    "kinds",
    [
        *([kind] * 3 for kind in ("fp8", "int8", INT4, INT16, "Q4_K", "Q6_K", "MXFP4")),
        ["Q4_K", "fp8", "Q5_0"],
        ["Q4_0, reordered"] * 3,
    ],
    ids=range(9),
)
def test_every_weight_format_gives_the_bits_of_its_linear_layer(ops, kinds):
    matrices = [matrix_of(ops, kind, seed) for seed, kind in enumerate(kinds)]
    for rows in (1, 11):
        x, logits = numbers(rows, 256), numbers(rows, 3)
        every = np.stack([ops._product(x, Linear(matrix)) for matrix in matrices], axis=1)
        experts, weights = route(logits, 2)
        expected = combine(np.take_along_axis(every, experts[:, :, None], axis=1), weights)
        assert same_bits(ops.mixture(x, logits, matrices, 2), expected)
