"""Every kernel set matches the specification bit for bit, including on partial tiles."""

import ctypes
import ctypes.util
import hashlib
import pickle
import platform
from itertools import pairwise
from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from samebit import arithmetic
from samebit.arithmetic import fp8
from samebit.backends.arrays import ArrayOps
from samebit.backends.base import (
    AttentionSpec,
    Elementwise,
    KeyBias,
    KVShape,
    Linear,
    LowRankUpdate,
    Norm,
    Rotary,
)
from samebit.backends.cpu.backend import CpuBackend
from samebit.backends.cpu.self_check import failing_kernels
from samebit.step import Chunk, LogitsRequest, ModelInput
from tests.support.answers import same_bits
from tests.support.arrays import normal, seeds, stored

kv_formats = st.sampled_from(["float16", "fp8"])
_SPECIFIED = {}


def specified_attention(*arguments):
    """The specification is slow, and each kernel set is given the same examples."""
    key = hashlib.sha256(pickle.dumps(arguments)).digest()
    if key not in _SPECIFIED:
        _SPECIFIED[key] = arithmetic.attention(*arguments)
    return _SPECIFIED[key]


@given(
    seeds,
    st.integers(1, 60),
    st.integers(1, 300),
    st.integers(1, 150),
    st.sampled_from([ml_dtypes.bfloat16, np.float16, np.float32]),
    st.booleans(),
)
@example(0, 270, 385, 35, ml_dtypes.bfloat16, True)  # two tasks' worth of rows
@example(0, 250, 300, 17, np.float16, False)  # activations that exceed the L2 cache budget
@example(0, 1, 129, 3300, ml_dtypes.bfloat16, True)  # the widest tasks
def test_linear(ops, seed, rows, inputs, outputs, dtype, has_bias):
    x, weight = normal(seed, rows, inputs), stored(normal(seed + 1, outputs, inputs), dtype)
    bias = normal(seed, outputs) if has_bias else None
    assert same_bits(ops.linear(x, weight, bias), arithmetic.linear(x, weight, bias))


def test_layers_that_share_an_input_get_their_own_results(backend, ops):
    x = normal(0, 5, 70)
    weights = [
        stored(normal(1, n, 70), t)
        for n, t in ((33, np.float16), (900, np.float32), (1, ml_dtypes.bfloat16))
    ]
    table, layers = ops.matrix(x), [Linear(ops.matrix(weight)) for weight in weights]
    for index, weight in enumerate(weights):
        forward = backend.compile(lambda o, i=index: o.linear(o.embed(table), *layers)[i], 5)
        forward.run([Chunk(0, ModelInput(0, tuple(range(5))), (0,), ())], 16, {})
        assert same_bits(forward.output(range(5)), arithmetic.linear(x, weight))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_every_finite_narrow_weight_widens_exactly(ops, dtype):
    values = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    values = values[np.isfinite(values)]
    out = ops.linear(np.ones((1, 1), np.float32), stored(values[:, None], dtype))
    assert same_bits(out[0], values + np.float32(0))


@given(
    seeds,
    st.integers(1, 40),
    st.integers(1, 3),
    st.integers(1, 300),
    st.sampled_from([1e-22, 1, 1e12]),
)
@pytest.mark.parametrize("kind", get_args(Norm))
def test_norm(ops, kind, seed, rows, groups, width, scale):
    x, weight = normal(seed, rows, groups * width, scale=scale), normal(seed, width)
    assert same_bits(ops.norm(kind, x, weight, 1e-6), arithmetic.norm(kind, x, weight, 1e-6))


@given(seeds, st.integers(1, 40), st.integers(1, 500), st.sampled_from([1e-40, 1, 50, 1e30]))
@pytest.mark.parametrize("kind", get_args(Elementwise))
def test_elementwise(ops, kind, seed, rows, width, scale):
    gate, up = normal(seed, rows, width, scale=scale), normal(seed + 1, rows, width)
    gate[0, 0] = -0.0
    assert same_bits(ops.elementwise(kind, gate, up), arithmetic.elementwise(kind, gate, up))


@given(seeds, st.integers(1, 9), st.integers(1, 4), st.integers(1, 70), st.integers(0, 200_000))
def test_rope(ops, seed, rows, heads, pairs, start):
    x, turns = normal(seed, rows, heads, 2 * pairs), [0.159 * 0.8**i for i in range(pairs)]
    assert same_bits(ops.rope(x, start, turns, 1.1), arithmetic.rope(x, start, turns, 1.1))


@given(
    seeds,
    st.integers(1, 40),
    st.sampled_from([(1, 1), (3, 1), (4, 2), (7, 1), (2, 2), (26, 1)]),
    st.integers(1, 140),
    st.none() | st.integers(1, 50),
    st.sampled_from([1e-30, 1e-9, 1, 1e6]),
)
@example(0, 270, (3, 1), 64, None, 1)
@example(0, 300, (1, 1), 18, 131, 1)
def test_attention(ops, seed, length, heads, head_dim, window, scale):
    q = normal(seed, length, heads[0], head_dim, scale=3 / scale)
    k, v = (normal(seed + i, length, heads[1], head_dim, scale=scale) for i in (1, 2))
    assert same_bits(ops.attention(q, k, v, window), specified_attention(q, k, v, window))


def test_the_cache_rounds_to_nearest_even_down_to_its_denormals(ops):
    halves = np.arange(0x7800, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.concatenate(
        [ties, np.nextafter(ties, np.float32(0)), -np.nextafter(ties, np.float32(np.inf))]
    )
    v = np.pad(values, (0, -len(values) % 127)).reshape(-1, 1, 127)
    v = np.concatenate([v, np.full((len(v), 1, 1), 2**14, np.float32)], axis=2)  # so the scale is 1
    out = ops.attention(np.zeros_like(v), np.zeros_like(v), v, 1)
    assert same_bits(out, v.astype(np.float16).astype(np.float32) + np.float32(0))


class PagedRun:
    """Attention over one sequence, in a cache that starts full of NaNs."""

    def __init__(
        self, backend, q, k, v, window, block_size, blocks, kv_format="float16", key_bias=None
    ):
        self.block_size, self.blocks = block_size, tuple(blocks)
        spec = AttentionSpec(q.shape[1], *k.shape[1:], window)
        cache = backend.kv_layer(spec.kv_shape, kv_format, (max(blocks) + 1) * block_size)
        cache.view()[:] = 0xFF
        tables = [ArrayOps(backend).matrix(x) for x in (q, k, v)]
        self.forward = backend.compile(
            lambda o: o.attention(*map(o.embed, tables), cache, spec, key_bias), len(q)
        )

    def chunk(self, start, end):
        chunk = Chunk(0, ModelInput(start, tuple(range(start, end))), self.blocks, ())
        return self.forward.run([chunk], self.block_size, {}), self.forward.output(
            range(end - start)
        )


@given(
    seeds,
    st.integers(1, 50),
    st.lists(st.integers(1, 299)),
    st.none() | st.integers(1, 200),
    kv_formats,
)
def test_attention_ignores_chunks_blocks_and_whatever_else_the_cache_holds(
    backend, ops, seed, block_size, cuts, window, kv_format
):
    q, k, v = normal(seed, 300, 4, 24), normal(seed + 1, 300, 2, 24), normal(seed + 2, 300, 2, 24)
    blocks = np.random.default_rng(seed).permutation(300 // block_size + 5).tolist()
    bias = (normal(seed, 2, 24), tuple(0.159 * 0.6**i for i in range(12)), 1.1)
    key_bias = KeyBias(bias[0].reshape(-1), Rotary(*bias[1:]))
    paged = PagedRun(backend, q, k, v, window, block_size, blocks, kv_format, key_bias)
    out = np.vstack([paged.chunk(*pair)[1] for pair in pairwise(sorted({0, *cuts, 300}))])
    assert same_bits(out.reshape(q.shape), ops.attention(q, k, v, window, kv_format, bias))


@pytest.mark.parametrize(
    ("kv_format", "window", "block_size"),
    [("float16", None, 16), ("float16", 600, 7), ("fp8", None, 24), ("fp8", 777, 16)],
)
def test_threads_that_share_a_long_context_give_the_bits_of_one(
    kernel_set, kv_format, window, block_size
):
    q, k, v = normal(0, 1100, 2, 6), normal(1, 1100, 1, 6), normal(2, 1100, 1, 6)
    blocks = np.random.default_rng(0).permutation(1100 // block_size + 1).tolist()
    bias = KeyBias(normal(3, 6), Rotary((0.1, 0.01, 0.001)))
    cuts = list(pairwise([0, 1020, 1023, 1024, 1025, 1026, 1050, 1099, 1100]))
    outputs = []
    for threads in (1, 2, 5):
        backend = CpuBackend(kernel_set, threads)
        paged = PagedRun(backend, q, k, v, window, block_size, blocks, kv_format, bias)
        outputs.append(np.vstack([paged.chunk(*cut)[1] for cut in cuts]))
    assert same_bits(outputs[0], outputs[1]) and same_bits(outputs[0], outputs[2])


def test_rows_without_a_logits_request_can_skip_what_follows_the_last_attention(backend, ops):
    x, weight = normal(0, 9, 8), normal(1, 8, 8)
    table, layer = ops.matrix(x), Linear(ops.matrix(weight))
    update = LowRankUpdate(layer.weight, ops.matrix(weight[:2]), ops.matrix(weight[:, :2]), 0.5)
    cache = backend.kv_layer(KVShape(1, 8), "float16", 48)

    def model(o):
        rows = o.embed(table)
        return o.elementwise(
            "add",
            rows,
            *o.linear(o.attention(rows, rows, rows, cache, AttentionSpec(1, 1, 8)), layer),
        )

    def outputs(asked, **options):
        forward, chunks = backend.compile(model, 9, **options), []
        for i, adapter in enumerate(["a", None, "a"]):
            queries = tuple(LogitsRequest(row % 3, 0, None) for row in asked if row // 3 == i)
            given = ModelInput(0, tuple(range(3 * i, 3 * i + 3)), adapter=adapter)
            chunks.append(Chunk(i, given, (i,), queries))
        forward.run(chunks, 16, {"a": backend.adapter([update])})
        return forward.output(asked)

    for asked in ([], [8], [1, 2, 4], [3, 7, 8], list(range(9))):
        assert same_bits(outputs(asked, requested_rows_only=True), outputs(asked))


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("victim", [1, 2])
def test_a_row_that_is_not_finite_is_reported_and_harms_no_earlier_row(backend, victim, poison):
    qkv = [normal(i, 12, 1, 16) for i in range(3)]
    expected = arithmetic.attention(*qkv)[:9, 0]
    qkv[victim][9, 0, 3] = poison
    non_finite, out = PagedRun(backend, *qkv, None, 16, [0]).chunk(0, 12)
    assert non_finite == [9]
    assert same_bits(out[:9], expected)


@pytest.mark.parametrize("threads", [1, 2, 5, 16])
def test_thread_count_changes_nothing(kernel_set, threads):
    assert failing_kernels(CpuBackend(kernel_set, threads)) == []


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets the x86 control register")
def test_kernels_ignore_the_float_mode_of_the_calling_thread(kernel_set):
    libm, saved = ctypes.CDLL(ctypes.util.find_library("m")), (ctypes.c_uint32 * 8)()
    x, weight = normal(0, 9, 200, scale=1e-39), normal(1, 300, 200)
    expected, smallest = arithmetic.linear(x, weight), np.float32(1e-45)
    libm.fegetenv(saved)
    hostile = (ctypes.c_uint32 * 8)(*saved[:7], saved[7] | 0xE040)  # flush to zero, and truncate
    libm.fesetenv(hostile)
    try:
        out = ArrayOps(CpuBackend(kernel_set, 2)).linear(x, weight)
        flushed = smallest + smallest
    finally:
        libm.fesetenv(saved)
    assert flushed == 0, "the caller's mode was in force, and was handed back"
    assert same_bits(out, expected)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ((0, (4,), (0,)), "outside the vocabulary"),
        ((0, (-1,), (0,)), "outside the vocabulary"),
        ((0, (0,), (1,)), "outside the cache"),
        ((16, (0,), (0,)), "too short"),
        ((0, (0,) * 5, (0,)), "more rows"),
    ],
)
def test_a_batch_out_of_bounds_is_refused_before_any_kernel_runs(backend, chunk, message):
    x = normal(0, 4, 1, 8)
    paged, (start, ids, blocks) = PagedRun(backend, x, x, x, None, 16, [0]), chunk
    with pytest.raises(ValueError, match=message):
        paged.forward.run([Chunk(0, ModelInput(start, ids), blocks, ())], 16, {})


def test_the_specifications_fp8_is_e4m3():
    finite = np.array([bits for bits in range(256) if bits & 0x7F != 0x7F], np.uint8)
    assert same_bits(fp8.decode(finite), finite.view(ml_dtypes.float8_e4m3fn).astype(np.float32))
    x = around_every_fp8_tie()
    assert np.array_equal(fp8.encode(x), x.astype(ml_dtypes.float8_e4m3fn).view(np.uint8))


def around_every_fp8_tie():
    ties = (fp8.MAGNITUDES[:-1] + fp8.MAGNITUDES[1:]) / 2
    near = np.concatenate([ties, *(np.nextafter(ties, np.float32(side)) for side in (0, 999))])
    return np.concatenate([near, -near, fp8.MAGNITUDES])


def test_quantizing_rounds_to_nearest_even(ops):
    row = around_every_fp8_tie()[None]  # it holds 448, so its scale is 1
    identity = np.eye(row.size, dtype=np.float32)
    assert same_bits(
        ops.linear_quantized(identity, row), arithmetic.linear_quantized(identity, row)
    )


@given(
    seeds,
    st.integers(1, 60),
    st.integers(1, 300),
    st.integers(1, 80),
    st.sampled_from([None, 16, 64, 128, 256]),
)
def test_linear_fp8(ops, seed, rows, inputs, outputs, group):
    x, (weight, _) = (
        normal(seed, rows, inputs),
        fp8.quantize(normal(seed + 1, outputs, inputs) ** 5),
    )
    scales = normal(seed, outputs, -(-inputs // (group or inputs)))
    assert same_bits(
        ops.linear_fp8(x, weight, scales, group), arithmetic.linear_fp8(x, weight, scales, group)
    )


@given(seeds, st.integers(1, 200), st.sampled_from([0, 1e-30, 1, 1e20]), st.integers(1, 40))
def test_linear_quantized_and_adapted(ops, seed, inputs, scale, rank):
    x, weight = normal(seed, 3, inputs), normal(seed + 1, 37, inputs, scale=scale)
    update = (normal(seed + 2, rank, inputs), normal(seed + 3, 37, rank), 0.7)
    assert same_bits(ops.linear_quantized(x, weight), arithmetic.linear_quantized(x, weight))
    assert same_bits(
        ops.linear_adapted(x, weight, *update), arithmetic.linear_adapted(x, weight, *update)
    )


@settings(max_examples=settings.default.max_examples // 2)
@given(
    seeds,
    st.integers(1, 40),
    st.integers(1, 7),
    st.integers(1, 40),
    st.none() | st.integers(1, 50),
    st.booleans(),
)
@example(0, 200, 2, 32, 131, True)
def test_fp8_attention(ops, seed, length, group, pairs, window, biased):
    q = normal(seed, length, 2 * group, 2 * pairs)
    k, v = (normal(seed + i, length, 2, 2 * pairs) for i in (1, 2))
    bias = (normal(seed, 2, 2 * pairs, scale=5), [0.159 * 0.7**i for i in range(pairs)], 1.1)
    arguments = (q, k, v, window, "fp8", bias if biased else None)
    assert same_bits(ops.attention(*arguments), specified_attention(*arguments))


def test_a_key_bias_costs_the_fp8_cache_no_precision():
    turns, bias = [0.159 * 0.5**i for i in range(8)], normal(3, 1, 16, scale=30)
    q, k, v = (normal(i, 60, 1, 16, scale=0.3) for i in range(3))
    q, k = arithmetic.rope(q, 0, turns, 1), arithmetic.rope(k + bias, 0, turns, 1)
    wide = arithmetic.attention(q, k, np.sign(v))
    kept, ruined = (
        arithmetic.attention(q, k, np.sign(v), None, "fp8", b) for b in ((bias, turns, 1), None)
    )
    assert np.abs(kept - wide).mean() < 0.002 < 0.02 < np.abs(ruined - wide).mean()


@pytest.mark.parametrize(("length", "window"), [(40, 7), (600, None)])
def test_attention_with_sinks_and_its_own_scale(ops, length, window):
    """One sink is far above every score. The long context is shared among threads."""
    q, k, v = normal(0, length, 3, 4), normal(1, length, 1, 4), normal(2, length, 1, 4)
    arguments = (q, k, v, window, "float16", None, 0.7, np.array([-90, 1, 90], np.float32))
    assert same_bits(ops.attention(*arguments), specified_attention(*arguments))


def test_a_cap_on_logits_hides_no_infinity(ops):
    logits, request = normal(0, 70, scale=30), [LogitsRequest(0, 0, 0)]
    assert same_bits(ops.logprobs(logits, 30.0), arithmetic.logprobs(logits, 30.0))
    logits[5] = np.inf
    assert ops.sample(logits, request, 30.0) == [None]
