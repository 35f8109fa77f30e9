"""Shards matrices by output for tensor parallelism. No sum is split, so no bit changes."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from samebit.backends.base import AttentionSpec, CacheSpec, Floats, Matrix, RecurrentSpec
from samebit.errors import ConfigError
from samebit.models.base import Heads
from samebit.models.config import ModelConfig

_PANEL = 32  # the most outputs that a kernel computes together


class Split(NamedTuple):
    """How one matrix's outputs are divided among the ranks, and which rank this is."""

    parts: tuple[
        range, ...
    ]  # one per rank; they overlap only for keys and values, and for a tiny matrix
    rank: int

    @property
    def own(self) -> range:
        return self.parts[self.rank]

    @property
    def width(self) -> int:
        return self.parts[-1].stop

    def scaled(self, numerator: int, denominator: int = 1) -> "Split":
        """Returns the split after each `denominator` outputs have become `numerator`."""
        edges = ((part.start // denominator, part.stop // denominator) for part in self.parts)
        return Split(tuple(range(a * numerator, b * numerator) for a, b in edges), self.rank)

    def keeps_whole(self, run: int) -> bool:
        """Returns whether no run of that many outputs is cut."""
        return all(part.start % run == part.stop % run == 0 for part in self.parts)


@dataclass(frozen=True)
class ShardedMatrix:
    """One rank's shard of a `Matrix`. The `fill` methods count rows from the shard's start."""

    own: Matrix
    split: Split

    @property
    def outputs(self) -> int:
        return self.split.width

    @property
    def inputs(self) -> int:
        return self.own.inputs

    @property
    def size_bytes(self) -> int:
        return self.own.size_bytes

    def fill(self, first_output: int, rows: NDArray[np.uint8], /) -> None:
        self.own.fill(first_output, rows)

    def fill_scales(self, first_output: int, rows: Floats, /) -> None:
        self.own.fill_scales(first_output, rows)

    def fill_integers(
        self,
        first_output: int,
        codes: NDArray[np.uint8],
        factors: NDArray[np.uint8],
        smalls: NDArray[np.uint8],
        /,
    ) -> None:
        self.own.fill_integers(first_output, codes, factors, smalls)

    def order_inputs(self, order: NDArray[np.int32], /) -> None:
        self.own.order_inputs(order)

    def fill_quantized(self, first_output: int, rows: Floats, /) -> None:
        self.own.fill_quantized(first_output, rows)

    def finalize(self) -> None:
        self.own.finalize()


class ShardPlan:
    """Which outputs of each matrix one tensor-parallel rank holds.

    A rank has whole KV heads with their query heads, or some query heads of one KV head.
    """

    def __init__(self, config: ModelConfig, rank: int, ranks: int) -> None:
        if ranks > (limit := config.max_ranks):
            raise ConfigError(f"--tensor-parallel-size is {ranks}, and this model allows {limit}.")
        self.rank, self.ranks = rank, ranks

    def split(self, outputs: int, heads: Heads | None = None) -> Split:
        if heads is None and outputs < self.ranks:
            return Split((range(outputs),) * self.ranks, self.rank)
        if heads is None:
            unit = _PANEL if outputs >= _PANEL * self.ranks else 1
            return Split(split_evenly(range(outputs), self.ranks, unit), self.rank)
        size, parts = heads.spec.head_dim, self._heads(heads)
        return Split(tuple(range(p.start * size, p.stop * size) for p in parts), self.rank)

    def value_heads(self, spec: RecurrentSpec) -> Split:
        return Split(split_evenly(range(spec.value_heads), self.ranks), self.rank)

    def local_spec(self, spec: CacheSpec) -> CacheSpec:
        """The part of a layer's heads that this rank computes."""
        if not isinstance(spec, AttentionSpec):
            return spec._replace(value_heads=len(self.value_heads(spec).own))
        return spec._replace(
            num_heads=len(self._heads(Heads("query", spec))[self.rank]),
            num_kv_heads=len(self._heads(Heads("kv", spec))[self.rank]),
        )

    def _heads(self, heads: Heads) -> tuple[range, ...]:
        """Returns each rank's range of query heads or of KV heads."""
        num_heads, num_kv_heads = heads.spec.num_heads, heads.spec.num_kv_heads
        group = num_heads // num_kv_heads
        if self.ranks <= num_kv_heads:
            parts = split_evenly(range(num_heads), self.ranks, group)
        else:
            parts = tuple(
                part
                for head, ranks in enumerate(split_evenly(range(self.ranks), num_kv_heads))
                for part in split_evenly(range(head * group, (head + 1) * group), len(ranks))
            )
        if heads.kind == "query":
            return parts
        return tuple(range(part.start // group, -(-part.stop // group)) for part in parts)


def split_evenly(whole: range, count: int, unit: int = 1) -> tuple[range, ...]:
    """Splits a range as evenly as multiples of `unit` allow. The last part takes the remainder."""
    edges = [len(whole) // unit * index // count * unit for index in range(count)]
    return tuple(whole[start:stop] for start, stop in pairwise([*edges, len(whole)]))
