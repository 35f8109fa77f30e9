"""The recurrence matches the specification, wherever a chunk begins."""

from functools import cache

import numpy as np
import pytest

from samebit import arithmetic
from samebit.arithmetic.recurrence import softplus
from samebit.backends.arrays import numbers
from samebit.backends.base import DeltaRule, RecurrentSpec
from samebit.step import Chunk, ModelInput, StateSlots, StateWrite
from tests.support.answers import same_bits


def arguments_of(length, spec, scale):
    key_heads, heads, key_dim, value_dim, taps = spec
    width = 2 * key_heads * key_dim + heads * value_dim
    gates = numbers(2, length, heads, scale=scale)
    weights = (numbers(taps, width), np.abs(numbers(heads)), numbers(heads, scale=2))
    return numbers(length, width, scale=2), *gates, *weights, key_heads, key_dim


@cache
def specified(*case):
    return arithmetic.gated_delta(*arguments_of(*case))


@pytest.mark.parametrize(
    "case",
    [
        (1, RecurrentSpec(1, 1, 1, 1, 1), 1),
        (3, RecurrentSpec(2, 6, 7, 65, 8), 4),
        (37, RecurrentSpec(2, 2, 17, 15, 2), 256),
        (5, RecurrentSpec(1, 2, 128, 128, 4), 4),
        (2, RecurrentSpec(1, 1, 256, 256, 4), 4),
    ],
    ids=str,
)
def test_gated_delta(ops, case):
    assert same_bits(ops.gated_delta(*arguments_of(*case)), specified(*case))


def test_softplus_is_accurate():
    x = np.linspace(-60, 100, 9999, dtype=np.float32)
    assert np.allclose(softplus(x), np.logaddexp(0, x.astype(np.float64)), rtol=5e-7, atol=0)


@pytest.mark.parametrize(
    ("start", "read", "writes"),
    [
        (0, None, ()),
        (0, 0, ((2, 1),)),
        (1, None, ((3, 1),)),
        (1, 1, ((3, 1),)),
        (1, 3, ((3, 1),)),
        (0, None, ((2, 3),)),
        (0, None, ((2, -1),)),
        (0, None, ((1, 0),)),
        (0, None, ((3, 0), (2, 1))),
    ],
)
def test_states_out_of_place_are_refused(backend, ops, start, read, writes):
    spec, one = RecurrentSpec(1, 1, 1, 1, 1), np.ones(1, np.float32)
    state, rule = backend.state_layer(spec, 3), DeltaRule(spec, numbers(1, 3), one, one)
    tables = [ops.matrix(numbers(1, width)) for width in (3, 1, 1)]
    forward = backend.compile(lambda o: o.gated_delta(*map(o.embed, tables), state, rule), 2)
    states = StateSlots(read, tuple(StateWrite(*write) for write in writes))
    with pytest.raises(ValueError, match="state"):
        forward.run([Chunk(0, ModelInput(start, (0, 0)), (0,), (), states=states)], 16, {})
