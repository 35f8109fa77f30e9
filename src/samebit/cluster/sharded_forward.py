"""Runs an unmodified model tensor-parallel, by wrapping its ops.

A matmul with a `ShardedMatrix` gives each rank some of the output columns. Ops that work per column
or per head run on those columns. Any other op first gathers the whole row, and every rank then
computes the same bits.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch

from samebit.backends.base import (
    Activation,
    Adapter,
    AttentionSpec,
    Backend,
    CacheLayer,
    Collective,
    DeltaRule,
    Elementwise,
    Floats,
    Forward,
    KeyBias,
    Linear,
    Matrix,
    Norm,
    Ops,
    Rotary,
    Routing,
    Tensor,
)
from samebit.cluster.all_gather import Gatherer
from samebit.loading.sharding import ShardedMatrix, ShardPlan, Split, split_evenly
from samebit.models.base import Heads
from samebit.sampling import SamplerOutput
from samebit.step import Chunk, LogitsRequest


@dataclass
class _Columns:
    """This rank's columns of a tensor that is split across ranks."""

    own: Tensor
    split: Split
    runs: int = 1  # a row has this many runs that are split alike: one for each chosen expert
    whole: Tensor = field(default=None, init=False)  # once it has been gathered


@dataclass
class _Routes:
    """The experts of each row, which every rank knows."""

    tensor: Tensor
    chosen: int


class ShardedForward:
    """One rank's `Forward`, which inserts the all-gathers that tensor parallelism needs.

    All ranks must make the same calls. Each reports only the non-finite rows in its own shard.
    """

    def __init__(
        self,
        backend: Backend,
        gatherer: Gatherer,
        plan: ShardPlan,
        forward: Callable[[Ops], Tensor],
        max_rows: int,
    ) -> None:
        self._gatherer = gatherer
        self._embedding = _ShardedEmbedding(gatherer, max_rows)

        def split(ops: Ops) -> Tensor:
            split_ops = _ShardedOps(ops, gatherer, plan, self._embedding)
            return split_ops.whole(forward(split_ops))

        self._inner: Forward = backend.compile(split, max_rows, requested_rows_only=True)

    def run(
        self, chunks: Sequence[Chunk], block_size: int, adapters: Mapping[str, Adapter]
    ) -> Sequence[int]:
        return self._inner.run(self._embedding.with_local_ids(chunks), block_size, adapters)

    def sample(
        self,
        head: Matrix,
        queries: Sequence[LogitsRequest],
        join: Collective | None = None,
        cap: float | None = None,
    ) -> Sequence[SamplerOutput | None]:
        assert isinstance(head, ShardedMatrix) and join is None
        return self._inner.sample(head.own, queries, _all_gather(self._gatherer, head.split), cap)

    def output(self, rows: Sequence[int]) -> Floats:
        return self._inner.output(rows)


class _ShardedEmbedding:
    """An embedding lookup whose vocabulary is split across ranks.

    A rank that lacks a token looks up row 0. After an all-gather, each row is taken from its owner.
    """

    split: Split

    def __init__(self, gatherer: Gatherer, max_rows: int) -> None:
        self._gatherer = gatherer
        self._owners = torch.zeros(max_rows, dtype=torch.int64, device=gatherer.device)

    def with_local_ids(self, chunks: Sequence[Chunk]) -> list[Chunk]:
        own, local = self.split.own, []
        ids = [i for chunk in chunks for i in chunk.input.token_ids]
        stops = [part.stop for part in self.split.parts]
        self._owners[: len(ids)] = torch.tensor([bisect_right(stops, i) for i in ids])
        for chunk in chunks:
            rows = tuple(i - own.start if i in own else 0 for i in chunk.input.token_ids)
            local.append(chunk._replace(input=replace(chunk.input, token_ids=rows)))
        return local

    def select_rows(self, given: Any, out: Any) -> None:
        """Keeps each row's copy from its owner. Prompt embeddings are equal on every rank."""
        own, ranks = torch.as_tensor(given), len(self.split.parts)
        rows, width = own.shape
        candidates = own.new_empty(rows, ranks, width)
        self._gatherer.gather(
            split_evenly(range(ranks * width), ranks), own, candidates.view(rows, -1)
        )
        owners = self._owners[:rows, None, None].expand(rows, 1, width)
        torch.gather(candidates, 1, owners, out=torch.as_tensor(out)[:, None])


class _ShardedOps:
    """The `Ops` that a model sees on a rank. They gather only where an op needs whole rows."""

    def __init__(
        self, ops: Ops, gatherer: Gatherer, plan: ShardPlan, embedding: _ShardedEmbedding
    ) -> None:
        self._ops, self._gatherer, self._plan, self._embedding = ops, gatherer, plan, embedding

    def whole(self, x: Tensor) -> Tensor:
        if not isinstance(x, _Columns):
            return x
        if x.whole is None and len(set(x.split.parts)) == 1:
            x.whole = x.own
        elif x.whole is None:
            x.whole = self._ops.collective(x.own, _all_gather(self._gatherer, x.split, x.runs))
        return x.whole

    def embed(self, table: Matrix, scale: float = 1.0) -> Tensor:
        assert isinstance(table, ShardedMatrix)
        self._embedding.split = table.split
        select_rows = Collective(table.inputs, self._embedding.select_rows)
        return self._ops.collective(self._ops.embed(table.own, scale), select_rows)

    def linear(self, x: Tensor, *layers: Linear) -> Sequence[Tensor]:
        outputs = self._ops.linear(self.whole(x), *map(_own_linear, layers))
        return list(map(_Columns, outputs, map(_split_of, layers)))

    def norm(
        self, kind: Norm, x: Tensor, weight: Floats, epsilon: float, bias: Floats | None = None
    ) -> Tensor:
        return self._by_run(
            x, len(weight), lambda x: self._ops.norm(kind, x, weight, epsilon, bias)
        )

    def activate(self, kind: Activation, x: Tensor) -> Tensor:
        return self._by_run(x, 1, lambda x: self._ops.activate(kind, x))

    def elementwise(self, kind: Elementwise, a: Tensor, b: Tensor) -> Tensor:
        if isinstance(a, _Columns) and isinstance(b, _Columns) and a.split == b.split:
            return replace(a, own=self._ops.elementwise(kind, a.own, b.own))
        return self._ops.elementwise(kind, self.whole(a), self.whole(b))

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._by_run(x, 1, lambda x: self._ops.scale(x, factor))

    def columns(self, x: Tensor, taken: range, period: int) -> Tensor:
        out = self._by_run(x, period, lambda x: self._ops.columns(x, taken, period))
        if isinstance(out, _Columns):
            out.split = out.split.scaled(len(taken), period)
        return out

    def rope(self, x: Tensor, rotary: Rotary, head_dim: int) -> Tensor:
        return self._by_run(x, head_dim, lambda x: self._ops.rope(x, rotary, head_dim))

    def attention(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cache: CacheLayer,
        spec: AttentionSpec,
        key_bias: KeyBias | None = None,
        sinks: Floats | None = None,
    ) -> Tensor:
        q = self._plan.split(spec.num_heads * spec.head_dim, Heads("query", spec))
        kv = self._plan.split(spec.num_kv_heads * spec.head_dim, Heads("kv", spec))
        keys, values = (None if x is None else self._shard(x, kv) for x in (keys, values))
        bias = key_bias and key_bias._replace(values=_own(key_bias.values, kv))
        sinks = None if sinks is None else _own(sinks, q.scaled(1, spec.head_dim))
        own = self._ops.attention(self._shard(queries, q), keys, values, cache, spec, bias, sinks)
        return _Columns(own, q)

    def gated_delta(
        self, mixed: Tensor, steps: Tensor, strengths: Tensor, state: CacheLayer, rule: DeltaRule
    ) -> Tensor:
        heads = self._plan.value_heads(rule.spec)
        inputs = (self.whole(mixed), self.whole(steps), self.whole(strengths))
        own = self._ops.gated_delta(*inputs, state, rule._replace(heads=heads.own))
        return _Columns(own, heads.scaled(rule.spec.value_dim))

    def route(self, logits: Tensor, routing: Routing) -> Tensor:
        return _Routes(self._ops.route(self.whole(logits), routing), routing.chosen)

    def expert_linear(
        self, x: Tensor, routes: _Routes, *layers: Sequence[Linear]
    ) -> Sequence[Tensor]:
        own = ([*map(_own_linear, experts)] for experts in layers)
        outputs = self._ops.expert_linear(self.whole(x), routes.tensor, *own)
        return [
            _Columns(output, _split_of(experts[0]), routes.chosen)
            for output, experts in zip(outputs, layers, strict=True)
        ]

    def combine(self, x: _Columns, routes: _Routes) -> Tensor:
        return _Columns(self._ops.combine(x.own, routes.tensor), x.split)

    def look_up(self, *_: object) -> NoReturn:
        raise AssertionError("an encoder has one rank")

    encoder_attention = pool = look_up

    def collective(self, x: Tensor, collective: Collective) -> Tensor:
        return self._ops.collective(self.whole(x), collective)

    def image_features(self, x: Tensor, part: int, parts: int) -> Tensor:
        return self._ops.image_features(self.whole(x), part, parts)

    def _by_run(self, x: Tensor, run: int, op: Callable[[Tensor], Tensor]) -> Tensor:
        """Applies an op that treats each run of so many channels alone."""
        if isinstance(x, _Columns) and x.split.keeps_whole(run):
            return replace(x, own=op(x.own))
        return op(self.whole(x))

    def _shard(self, x: Tensor, split: Split) -> Tensor:
        if isinstance(x, _Columns) and x.split == split:
            return x.own
        return self._ops.columns(self.whole(x), split.own, split.width)


def _split_of(layer: Linear) -> Split:
    assert isinstance(layer.weight, ShardedMatrix)
    return layer.weight.split


def _own_linear(layer: Linear) -> Linear:
    weight, bias = layer
    assert isinstance(weight, ShardedMatrix)
    return Linear(weight.own, None if bias is None else _own(bias, weight.split))


def _own(vector: Floats, split: Split) -> Floats:
    return vector[split.own.start : split.own.stop]


def _all_gather(gatherer: Gatherer, split: Split, runs: int = 1) -> Collective:
    def gather(own: Any, whole: Any) -> None:
        gatherer.gather(
            split.parts, own.reshape(len(own) * runs, -1), whole.reshape(-1, split.width)
        )

    return Collective(runs * split.width, gather)
