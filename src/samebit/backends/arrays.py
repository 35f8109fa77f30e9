"""Runs single back-end ops on NumPy arrays, for self-checks and tests.

The ops take the ordinary compiled path. The methods have the signatures of `samebit.arithmetic`, so
the same code can drive either.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import (
    Activation,
    Adapter,
    AttentionSpec,
    Backend,
    DeltaRule,
    Elementwise,
    Floats,
    Forward,
    KeyBias,
    KVFormat,
    Linear,
    LowRankUpdate,
    Matrix,
    Norm,
    Ops,
    RecurrentSpec,
    Reduction,
    Rotary,
    Routing,
    Tensor,
    WeightType,
)
from samebit.backends.integers import INT4, INT16, INT16_FROM_BFLOAT16, IntegerFormat, Integers
from samebit.sampling import SamplerInput, SamplerOutput
from samebit.step import Chunk, LogitsRequest, ModelInput, StateSlots, StateWrite

# NumPy has neither bfloat16 nor FP8, so uint16 and uint8 hold their bit patterns.
_WEIGHT_TYPES: dict[str, WeightType] = {"H": "bfloat16", "e": "float16", "f": "float32", "B": "fp8"}
_BLOCK_SIZE = 16
_NO_STATES = StateSlots()


def numbers(*shape: int, scale: int = 1) -> Floats:
    """Returns fixed pseudo-random multiples of 2^-23 in [-1, 1), times `scale`.

    They come from SHAKE, because NumPy's generators may change between releases.
    """
    stream = hashlib.shake_128(repr((shape, scale)).encode()).digest(4 * math.prod(shape))
    integers: Floats = (np.frombuffer(stream, "<i4") >> 8).astype(np.float32)
    return np.asarray(integers * np.float32(scale / 2**23), np.float32).reshape(shape)


class ArrayOps:
    """Runs one op at a time on a back end, taking and returning NumPy arrays."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def matrix(
        self, weight: NDArray[Any], scales: Floats | None = None, group: int | None = None
    ) -> Matrix:
        rows = np.ascontiguousarray(weight).reshape(len(weight), -1)
        matrix = self._backend.matrix(
            _WEIGHT_TYPES[rows.dtype.char], len(rows), rows.shape[1], group
        )
        matrix.fill(0, rows.reshape(-1).view(np.uint8))
        if scales is not None:
            matrix.fill_scales(0, scales.reshape(-1))
        matrix.finalize()
        return matrix

    def quantized(self, weight: Floats, weight_type: WeightType) -> Matrix:
        matrix = self._backend.matrix(weight_type, *weight.shape)
        matrix.fill_quantized(0, weight.reshape(-1))
        matrix.finalize()
        return matrix

    def integers(
        self, form: IntegerFormat, integers: Integers, order: NDArray[np.int32] | None = None
    ) -> Matrix:
        matrix = self._backend.matrix(form, *integers.codes.shape)
        matrix.fill_integers(0, *integers.flat())
        if order is not None:
            matrix.order_inputs(order)
        matrix.finalize()
        return matrix

    def linear(self, x: Floats, weight: NDArray[Any], bias: Floats | None = None) -> Floats:
        return self._product(x, Linear(self.matrix(weight), bias))

    def linear_fp8(
        self, x: Floats, weight: NDArray[np.uint8], scales: Floats, group: int | None = None
    ) -> Floats:
        return self._product(x, Linear(self.matrix(weight, scales, group)))

    def linear_quantized(self, x: Floats, weight: Floats) -> Floats:
        return self._product(x, Linear(self.quantized(weight, "fp8")))

    def linear_int8(self, x: Floats, weight: Floats) -> Floats:
        return self._product(x, Linear(self.quantized(weight, "int8")))

    def linear_int4(self, x: Floats, weight: Floats) -> Floats:
        return self._product(x, Linear(self.quantized(weight, INT4)))

    def linear_int16(self, x: Floats, weight: Floats) -> Floats:
        return self._product(x, Linear(self._int16(weight)))

    def linear_integers(self, x: Floats, form: IntegerFormat, integers: Integers) -> Floats:
        return self._product(x, Linear(self.integers(form, integers)))

    def embed(self, table: NDArray[Any]) -> Floats:
        return self._like_first(lambda _, x: x, table)

    def embed_int8(self, table: Floats) -> Floats:
        return self._rows_of(self.quantized(table, "int8"))

    def embed_int16(self, table: Floats) -> Floats:
        return self._rows_of(self._int16(table))

    def embed_integers(self, form: IntegerFormat, integers: Integers) -> Floats:
        return self._rows_of(self.integers(form, integers))

    def linear_adapted(
        self, x: Floats, weight: NDArray[Any], a: NDArray[Any], b: NDArray[Any], scale: float
    ) -> Floats:
        update = LowRankUpdate(self.matrix(weight), self.matrix(a), self.matrix(b), scale)
        return self._product(x, Linear(update.base), self._backend.adapter([update]))

    def elementwise(self, kind: Elementwise, a: Floats, b: Floats) -> Floats:
        return self._like_first(lambda ops, b, a: ops.elementwise(kind, a, b), b, a)

    def scale(self, x: Floats, factor: float) -> Floats:
        return self._like_first(lambda ops, x: ops.scale(x, factor), x)

    def norm(
        self, kind: Norm, x: Floats, weight: Floats, epsilon: float, bias: Floats | None = None
    ) -> Floats:
        return self._like_first(lambda ops, x: ops.norm(kind, x, weight, epsilon, bias), x)

    def activate(self, kind: Activation, x: Floats) -> Floats:
        return self._like_first(lambda ops, x: ops.activate(kind, x), x)

    def encoder_attention(
        self, queries: Floats, keys: Floats, values: Floats, distance_bias: Floats | None = None
    ) -> Floats:
        def op(ops: Ops, queries_: Tensor, keys_: Tensor, values_: Tensor) -> Tensor:
            return ops.encoder_attention(queries_, keys_, values_, keys.shape[2], distance_bias)

        return self._like_first(op, queries, keys, values)

    def pool(self, kind: Reduction, x: Floats) -> Floats:
        return self._run(lambda ops, x: ops.pool(kind, x), x).output([0]).reshape(-1)

    def rope(self, x: Floats, start: int, turns: Sequence[float], magnitude: float) -> Floats:
        rotary, head_dim = Rotary(tuple(turns), magnitude), x.shape[-1]
        return self._like_first(lambda ops, x: ops.rope(x, rotary, head_dim), x, start=start)

    def attention(
        self,
        queries: Floats,
        keys: Floats,
        values: Floats,
        window: int | None = None,
        kv_format: KVFormat = "float16",
        key_bias: tuple[Floats, Sequence[float], float] | None = None,
        scale: float | None = None,
        sinks: Floats | None = None,
    ) -> Floats:
        spec = AttentionSpec(queries.shape[1], keys.shape[1], keys.shape[2], window, scale)
        cache = self._backend.kv_layer(spec.kv_shape, kv_format, len(keys) + _BLOCK_SIZE)
        bias = key_bias and KeyBias(key_bias[0].reshape(-1), Rotary((*key_bias[1],), key_bias[2]))
        forward = self._run(
            lambda ops, *qkv: ops.attention(*qkv, cache, spec, bias, sinks), queries, keys, values
        )
        out = forward.output(rows := range(len(keys)))
        # Run the last rows again, at other offsets in their tiles and on the decode paths.
        for some in filter(None, (rows[-18:], rows[-2:-1], rows[-1:])):
            forward.run([_chunk(ModelInput(some.start, (*some,)))], _BLOCK_SIZE, {})
            if forward.output(range(len(some))).tobytes() != out[some].tobytes():
                out[some] = np.nan  # at most one of the two is right
        return out.reshape(queries.shape)

    def gated_delta(
        self,
        mixed: Floats,
        steps: Floats,
        strengths: Floats,
        filters: Floats,
        rates: Floats,
        step_biases: Floats,
        key_heads: int,
        key_dim: int,
    ) -> Floats:
        """Runs the rows as one chunk, and then the last few again, each from a state before it."""
        length, heads = steps.shape
        value_dim = (mixed.shape[1] - 2 * key_heads * key_dim) // heads
        spec = RecurrentSpec(key_heads, heads, key_dim, value_dim, len(filters))
        rule, rows = DeltaRule(spec, filters, rates, step_biases), range(length)
        writes = [StateWrite(row + 1, slot) for slot, row in enumerate(rows[-4:])]
        state = self._backend.state_layer(spec, len(writes) + 1)
        forward = self._run(
            lambda ops, *given: ops.gated_delta(*given, state, rule),
            *(mixed, steps, strengths),
            states=StateSlots(None, tuple(writes)),
        )
        out = forward.output(rows)
        for start, slot in writes[:-1]:
            states = StateSlots(slot, (StateWrite(length, len(writes)),))
            forward.run([_chunk(ModelInput(start, (*rows[start:],)), states)], _BLOCK_SIZE, {})
            if forward.output(range(length - start)).tobytes() != out[start:].tobytes():
                out[start:] = np.nan
        return out

    def mixture(
        self,
        x: Floats,
        logits: Floats,
        matrices: Sequence[Any],
        chosen: int,
        renormalizes: bool = True,
        scales: Floats | None = None,
    ) -> Floats:
        """`matrices` are arrays, or else matrices of the back end."""
        experts = [Linear(self.matrix(m) if isinstance(m, np.ndarray) else m) for m in matrices]

        def op(ops: Ops, x: Tensor, logits: Tensor) -> Tensor:
            routes = ops.route(logits, Routing(chosen, renormalizes, scales))
            return ops.combine(ops.expert_linear(x, routes, experts)[0], routes)

        return self._run(op, x, logits).output(range(len(x)))

    def logprobs(self, logits: Floats, cap: float | None = None) -> Floats:
        return self._all_logprobs(logits, 0, cap)

    def processed_logprobs(self, logits: Floats, **settings: Any) -> Floats:
        return self._all_logprobs(logits, SamplerInput(**settings, processed_logprobs=True))

    def draw(self, logits: Floats, **settings: Any) -> int:
        (sample,) = self.sample(logits, [LogitsRequest(0, SamplerInput(**settings), None)])
        assert sample is not None
        return sample.token_id

    def sample(
        self, logits: Floats, requests: Sequence[LogitsRequest], cap: float | None = None
    ) -> Sequence[SamplerOutput | None]:
        """Answers each of `requests` from the same row of logits."""
        one = np.ones((1, 1), np.float32)
        return self._run(lambda ops, x: x, one).sample(self.matrix(logits), requests, cap=cap)

    def _int16(self, weight: Floats) -> Matrix:
        is_bfloat16 = not (weight.view(np.uint32) & 0xFFFF).any()
        return self.quantized(weight, INT16_FROM_BFLOAT16 if is_bfloat16 else INT16)

    def _rows_of(self, table: Matrix) -> Floats:
        rows = np.zeros((table.outputs, table.inputs), np.float32)
        return self._like_first(lambda ops, _: ops.embed(table), rows)

    def _all_logprobs(
        self, logits: Floats, token: int | SamplerInput, cap: float | None = None
    ) -> Floats:
        (sample,) = self.sample(logits, [LogitsRequest(0, token, len(logits))], cap)
        assert sample is not None
        return np.array([logprob for _, logprob in sorted(sample.top)], np.float32)

    def _product(self, x: Floats, layer: Linear, adapter: Adapter = None) -> Floats:
        return self._run(lambda ops, x: ops.linear(x, layer)[0], x, adapter=adapter).output(
            range(len(x))
        )

    def _like_first(self, op: Callable[..., Tensor], *inputs: Floats, start: int = 0) -> Floats:
        out = self._run(op, *inputs, start=start).output(range(len(inputs[0])))
        return out.reshape(inputs[0].shape)

    def _run(
        self,
        op: Callable[..., Tensor],
        *inputs: Floats,
        start: int = 0,
        adapter: Adapter = None,
        states: StateSlots = _NO_STATES,
    ) -> Forward:
        """Runs `op`, feeding it each input as an embedding table whose rows are read in order."""
        rows, tables = len(inputs[0]), [self.matrix(x) for x in inputs]
        forward = self._backend.compile(lambda ops: op(ops, *map(ops.embed, tables)), rows)
        given = ModelInput(start, tuple(range(rows)), adapter=adapter and "only")
        forward.run([_chunk(given, states)], _BLOCK_SIZE, {"only": adapter})
        return forward


def _chunk(given: ModelInput, states: StateSlots = _NO_STATES) -> Chunk:
    return Chunk(0, given, tuple(range(given.end // _BLOCK_SIZE + 1)), (), states=states)
