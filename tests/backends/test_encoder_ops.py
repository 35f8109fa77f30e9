"""Every kernel set gives the specification's bits in the ops of encoders."""

from functools import cache
from typing import get_args

import numpy as np
import pytest
from scipy.special import ndtr

from samebit import arithmetic
from samebit.backends.base import Activation, Reduction
from samebit.step import Chunk, ModelInput
from tests.support.answers import same_bits
from tests.support.arrays import normal


@cache
def attention_case(length, heads, head_dim, reach):
    given = (*normal(length, 3, length, heads, head_dim, scale=2), None)
    if reach is not None:
        given = (*given[:3], normal(0, heads, 2 * reach + 1))
    return given, arithmetic.encoder_attention(*given)


@pytest.mark.parametrize(
    "case",
    [(1, 1, 1, None), (16, 2, 32, 0), (49, 3, 18, 100), (65, 1, 80, None), (301, 1, 3, 20)],
)
def test_encoder_attention(ops, case):
    given, expected = attention_case(*case)
    assert same_bits(ops.encoder_attention(*given), expected)


@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations(ops, kind):
    x = np.hstack([normal(0, 3, 99, scale=scale) for scale in (1e-40, 1, 5, 1e30)])
    x[0, :2] = -0.0, 0.0
    assert same_bits(ops.activate(kind, x), arithmetic.activate(kind, x))


def test_gelu_is_accurate():
    x = np.linspace(-8, 8, 20001, dtype=np.float32)
    error = np.abs(arithmetic.activate("gelu", x) - x * ndtr(x.astype(np.float64)))
    assert (error / np.maximum(1, x)).max() < 2e-7


@pytest.mark.parametrize("kind", get_args(Reduction))
def test_pooling_keeps_a_nan_in_its_column(ops, kind):
    x = normal(0, 150, 37)
    x[:, 0], x[70, 1] = -0.0, np.nan
    pooled = ops.pool(kind, x)
    assert np.isnan(pooled[1])
    assert same_bits(np.delete(pooled, 1), np.delete(arithmetic.pool(kind, x), 1))


def chunk(ids, start=0, **more):
    return Chunk(0, ModelInput(start, tuple(ids), **more), (0,), ())


@pytest.mark.parametrize(
    ("by", "padding_id", "rows"),
    [
        ("token", None, [5, 1, 7, 4, 4]),
        ("position", None, [0, 1, 2, 0, 1]),
        ("position", 1, [2, 1, 3, 2, 3]),
        ("token_type", None, [0, 0, 1, 0, 0]),
    ],
)
def test_tables_are_read_by_token_position_and_type(backend, by, padding_id, rows):
    table = normal(0, 8, 3)
    forward = backend.compile(lambda ops: ops.look_up(table, by, padding_id), 16)
    forward.run([chunk([5, 1, 7], second_text=2), chunk([4, 4])], 16, {})
    assert same_bits(forward.output(range(5)), table[rows])


@pytest.mark.parametrize(
    ("given", "message"), [(chunk([0] * 7), "outside its table"), (chunk([0], 1), "a whole text")]
)
def test_a_text_out_of_bounds_is_refused_before_any_kernel_runs(backend, given, message):
    forward = backend.compile(lambda ops: ops.look_up(normal(0, 8, 3), "position", 1), 16)
    with pytest.raises(ValueError, match=message):
        forward.run([given], 16, {})
