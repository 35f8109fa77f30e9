"""Presents a model's tensor-parallel ranks to the engine as one worker and executor."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Protocol, Self
from weakref import WeakValueDictionary

from samebit.backends.base import Adapter, Backend, Memory
from samebit.cluster.processes import RankProcesses
from samebit.cluster.rank import RankInfo
from samebit.cluster.settings import portable
from samebit.engine.args import EngineArgs
from samebit.engine.startup.build import BuiltEngine, build_engine
from samebit.engine.startup.worker import LoadResult
from samebit.errors import ConfigError, SamebitError
from samebit.loading.adapter_data import AdapterData
from samebit.loading.model_config import ModelSettings
from samebit.loading.sharding import ShardPlan
from samebit.loading.sources import find_model
from samebit.runner.runner import FailedTransfers
from samebit.step import CacheKind, ChunkResult, MemoryPlan, StepPlan, StepResult
from samebit.version import __version__


class Ranks(Protocol):
    """The interface for calling a method on all of a model's ranks, in processes or on Ray."""

    def call(self, method: str, *arguments: object) -> list[Any]:
        """Calls a method on all ranks at once, and raises at the first failure without waiting."""

    def check_health(self) -> None:
        """Raises `EngineDeadError` if a rank has died. It is quick and thread-safe."""

    def close(self) -> None: ...


class RankGroup:
    """Presents all ranks to the engine as one `Worker` and `Executor`. Each gets every step."""

    def __init__(
        self, ranks: Ranks, args: EngineArgs, settings: ModelSettings, arithmetic: str
    ) -> None:
        self.adapters: WeakValueDictionary[str, Adapter] = WeakValueDictionary()
        self.keeps_hidden = False
        self.ranks = ranks
        self._installed: set[str] = set()
        self._must_flush = False  # whether the ranks are idle, and may be writing to a cache
        infos: list[RankInfo] = ranks.call("open", __version__, portable(args), settings)
        for other in {rank.arithmetic for rank in infos} - {arithmetic}:
            raise ConfigError(
                f"The ranks' GPUs must be of one model, not {arithmetic} and {other}."
            )
        self.requirements = [rank.requirements for rank in infos]
        kinds = dict.fromkeys(rank.description for rank in infos)
        self.description = f"{len(infos)} ranks with {' or '.join(kinds)}"

    def load(self, plan: MemoryPlan) -> tuple[LoadResult, Self]:
        address, *_ = self.ranks.call("listen")
        shards: list[LoadResult] = self.ranks.call("load", address, plan)
        self._must_flush = True
        weight_bytes = sum(shard.costs.weight_bytes for shard in shards)
        costs = shards[0].costs.model_copy(update={"weight_bytes": weight_bytes})
        digests = [digests for shard in shards for digests in shard.digests]
        return shards[0]._replace(digests=digests, costs=costs), self

    def prepare(self, adapter: AdapterData) -> Adapter:
        return adapter

    def execute(self, plan: StepPlan) -> StepResult:
        """Runs a step. A lost swap page or a non-finite value on one rank counts for all."""
        self._send_adapters(plan)
        failed_transfers = FailedTransfers()
        self._must_flush = False  # until this step has ended well
        if plan.spills or plan.used_files or any(chunk.restores for chunk in plan.chunks):
            each = zip(*self.ranks.call("transfer", plan), strict=True)
            failed_transfers = FailedTransfers(*(frozenset().union(*lost) for lost in each))
        results: list[StepResult] = self.ranks.call(
            "compute", plan, failed_transfers, self.keeps_hidden
        )
        self._must_flush = True
        chunks = zip(*(result.chunks for result in results), strict=True)
        return results[0]._replace(chunks=tuple(min(same, key=_worst_first) for same in chunks))

    def discard(self, blocks: Mapping[CacheKind, Sequence[range]]) -> None:
        self.ranks.call("discard", blocks)

    def check_health(self) -> None:
        self.ranks.check_health()

    def close(self) -> None:
        if self._must_flush:
            with suppress(SamebitError):
                self.ranks.check_health()
                self.ranks.call("close")
        self.ranks.close()

    def _send_adapters(self, plan: StepPlan) -> None:
        new = {c.input.adapter for c in plan.chunks if c.input.adapter} - self._installed
        removed = {digest for digest in self._installed if digest not in self.adapters}
        if new or removed:
            self.ranks.call("change_adapters", [self.adapters[digest] for digest in new], removed)
            self._installed = self._installed - removed | new


def _worst_first(result: ChunkResult) -> tuple[bool, int]:
    return result.error is None, len(result.samples)


def build_on_ranks(
    args: EngineArgs, start: Callable[[], Ranks] | None = None, sharers: int = 1
) -> BuiltEngine:
    """Builds a tensor-parallel engine. `start` starts the ranks, by default as local processes."""
    with ExitStack() as on_failure:

        def open_group(
            args: EngineArgs, settings: ModelSettings, backend: Backend, _: Memory
        ) -> RankGroup:
            count = args.tensor_parallel_size
            ShardPlan(settings.config, 0, count)  # rejects too many ranks before any starts
            if start is None:
                # once, for all ranks
                find_model(args.model, args.revision, args.hub).fetch_weights()
            ranks = start() if start else RankProcesses(count, sharers)
            on_failure.callback(ranks.close)
            return RankGroup(ranks, args, settings, backend.arithmetic)

        built = build_engine(args, open_group, sharers)
        on_failure.pop_all()
    return built
