"""Single ops on NumPy arrays, by way of a back end's ordinary compiled path.

The methods have the signatures of `samebit.spec`, so one piece of code can drive either.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import (
    Backend,
    Floats,
    Forward,
    KVShape,
    Linear,
    Matrix,
    Rotary,
    Tensor,
    WeightType,
)
from samebit.sampling.draw import Draw, Pick
from samebit.step import Chunk, ModelInput, Query

# NumPy has no bfloat16, so uint16 stands for its bits.
_WEIGHT_TYPES: dict[str, WeightType] = {"H": "bfloat16", "e": "float16", "f": "float32"}
_BLOCK_SIZE = 16


class ArrayOps:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def matrix(self, weight: NDArray[Any]) -> Matrix:
        rows = np.ascontiguousarray(weight).reshape(len(weight), -1)
        matrix = self._backend.matrix(_WEIGHT_TYPES[rows.dtype.char], *rows.shape)
        matrix.fill(0, rows.reshape(-1).view(np.uint8))
        return matrix

    def linear(self, x: Floats, weight: NDArray[Any], bias: Floats | None = None) -> Floats:
        layer = Linear(self.matrix(weight), bias)
        return self._run(lambda ops, x: ops.linear(x, layer)[0], x).output(len(x))

    def add(self, a: Floats, b: Floats) -> Floats:
        return self._like_first(lambda ops, a, b: ops.add(a, b), a, b)

    def rms_norm(self, x: Floats, weight: Floats, epsilon: float) -> Floats:
        return self._like_first(lambda ops, x: ops.rms_norm(x, weight, epsilon), x)

    def swiglu(self, gate: Floats, up: Floats) -> Floats:
        return self._like_first(lambda ops, gate, up: ops.swiglu(gate, up), gate, up)

    def rope(self, x: Floats, start: int, turns: Sequence[float], magnitude: float) -> Floats:
        rotary = Rotary(tuple(turns), magnitude)
        return self._like_first(lambda ops, x: ops.rope(x, ops.rotations(rotary)), x, start=start)

    def attention(
        self, queries: Floats, keys: Floats, values: Floats, window: int | None = None
    ) -> Floats:
        cache = self._backend.kv_layer(KVShape(*keys.shape[1:]), len(keys))
        return self._like_first(
            lambda ops, *qkv: ops.attention(*qkv, cache, window), queries, keys, values
        )

    def logprobs(self, logits: Floats) -> Floats:
        (pick,) = self.pick(logits, [Query(0, 0, len(logits))])
        assert pick is not None
        return np.array([logprob for _, logprob in sorted(pick.top)], np.float32)

    def draw(self, logits: Floats, **settings: Any) -> int:
        (pick,) = self.pick(logits, [Query(0, Draw(**settings), None)])
        assert pick is not None
        return pick.token_id

    def pick(self, logits: Floats, queries: Sequence[Query]) -> Sequence[Pick | None]:
        """Puts the queries to one row of logits."""
        one = np.ones((1, 1), np.float32)
        return self._run(lambda ops, x: x, one).pick(self.matrix(logits), queries)

    def _like_first(self, op: Callable[..., Tensor], *inputs: Floats, start: int = 0) -> Floats:
        return self._run(op, *inputs, start=start).output(len(inputs[0])).reshape(inputs[0].shape)

    def _run(self, op: Callable[..., Tensor], *inputs: Floats, start: int = 0) -> Forward:
        """Each input goes in as an embedding table whose rows are looked up in order."""
        rows, tables = len(inputs[0]), [self.matrix(x) for x in inputs]
        forward = self._backend.compile(lambda ops: op(ops, *map(ops.embed, tables)), rows)
        blocks = tuple(range((start + rows) // _BLOCK_SIZE + 1))
        forward.run([Chunk(0, ModelInput(start, tuple(range(rows))), blocks, ())], _BLOCK_SIZE)
        return forward
