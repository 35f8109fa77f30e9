"""The code that runs in each tensor-parallel rank's process."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import NamedTuple

from samebit.backends.base import Adapter
from samebit.cluster.affinity import CpuAssignment
from samebit.cluster.settings import RendezvousAddress, require_version
from samebit.engine.args import EngineArgs
from samebit.engine.startup.devices import open_backend
from samebit.engine.startup.memory import loading_within_memory
from samebit.engine.startup.worker import LoadResult, LocalWorker, MemoryRequirements
from samebit.loading.adapter_data import AdapterData
from samebit.loading.model_config import ModelSettings
from samebit.loading.sharding import ShardPlan
from samebit.runner.runner import FailedTransfers
from samebit.step import CacheKind, MemoryPlan, StepPlan, StepResult

# How long a rank waits for the others in a step of up to this many rows.
_GATHER_TIMEOUT, _GATHER_TIMEOUT_ROWS = timedelta(seconds=30), 512


class RankInfo(NamedTuple):
    """What a rank reports after checking the checkpoint, before it loads any weights."""

    requirements: MemoryRequirements
    description: str
    arithmetic: str


class Rank:
    """One tensor-parallel rank: a `Runner` over one shard of the model.

    `RankGroup` calls its methods remotely, by name.
    """

    def __init__(self, number: int, assignment: CpuAssignment, host: str) -> None:
        self._number, self._assignment, self._host = number, assignment, host

    @loading_within_memory()
    def open(self, version: str, args: EngineArgs, settings: ModelSettings) -> RankInfo:
        require_version(version)
        args = replace(args, threads=self._assignment.apply(args.threads))
        import torch  # slow, and only a rank's own process needs it

        from samebit.cluster.rendezvous import Rendezvous

        torch.set_num_threads(1)
        self._shard_plan = shard_plan = ShardPlan(
            settings.config, self._number, args.tensor_parallel_size
        )
        self._backend = backend = open_backend(args, settings.config, self._number)
        self._worker = LocalWorker(
            args, settings, backend, backend.memory(self._assignment.sharers), shard_plan
        )
        self._rendezvous = Rendezvous(self._number, args.tensor_parallel_size, self._host)
        return RankInfo(self._worker.requirements[0], backend.description, backend.arithmetic)

    def listen(self) -> RendezvousAddress | None:
        return None if self._number else self._rendezvous.listen()

    @loading_within_memory()
    def load(self, address: RendezvousAddress, plan: MemoryPlan) -> LoadResult:
        from samebit.cluster.sharded_forward import ShardedForward

        timeout = _GATHER_TIMEOUT * max(1, plan.max_rows / _GATHER_TIMEOUT_ROWS)
        gatherer = self._rendezvous.connect(address, timeout, self._backend.torch_device)
        compiler = partial(ShardedForward, self._backend, gatherer, self._shard_plan)
        self._adapters: dict[str, Adapter] = {}
        loaded, self._runner = self._worker.load(plan, compiler)
        return loaded

    def change_adapters(self, new: Sequence[AdapterData], removed: Collection[str]) -> None:
        for digest in removed:
            del self._adapters[digest]
        for data in new:
            self._adapters[data.digest] = self._worker.prepare(data)
        self._runner.adapters.update(self._adapters)

    def discard(self, blocks: Mapping[CacheKind, Sequence[range]]) -> None:
        self._runner.discard(blocks)

    def close(self) -> None:
        self._runner.close()

    def transfer(self, plan: StepPlan) -> FailedTransfers:
        return self._runner.transfer(plan)

    def compute(
        self, plan: StepPlan, failed_transfers: FailedTransfers, keeps_hidden: bool
    ) -> StepResult:
        """Runs a step without retries: a rank that retried alone would gather the wrong rows."""
        self._runner.keeps_hidden = keeps_hidden
        return self._runner.compute(plan, failed_transfers, isolate_failures=False)
