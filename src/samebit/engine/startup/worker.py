"""Loads a model's weights and allocates its KV cache, in this process or on several ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from samebit.backends.base import Adapter, Backend, KVFormat, Memory
from samebit.backends.cpu.machine import usable_cores
from samebit.engine.args import EngineArgs
from samebit.loading.adapter_data import AdapterData
from samebit.loading.digests import Digests
from samebit.loading.model_config import ModelSettings
from samebit.loading.model_loader import open_model
from samebit.loading.sharding import ShardPlan
from samebit.loading.sources import find_model
from samebit.models.costs import ModelCosts
from samebit.runner.caches import cache_bytes, freed_window
from samebit.runner.runner import Compiler, Executor, Runner
from samebit.step import MemoryPlan, PerKind


class MemoryRequirements(NamedTuple):
    """One process's memory: what its weights and each KV block need, and what is available."""

    weight_bytes: int
    block_bytes: PerKind
    memory: Memory  # measured before anything is loaded
    window: int | None = None  # behind which windowed layers need no blocks
    unused_bytes: int = 0  # of the weights, in the experts that one token does not use


class LoadResult(NamedTuple):
    """What is known about a model only after its weights have been read."""

    arithmetic: str  # the name of the back end's arithmetic, as a fingerprint shows it
    digests: Sequence[Digests]  # one entry for each process
    costs: ModelCosts
    linear_shapes: Mapping[str, tuple[int, int]]


class Worker(Protocol):
    """Loads a model's weights, and creates the executor that owns them and the KV cache.

    The constructor checks tensor names and shapes. Only `load` reads the weights.
    """

    @property
    def description(self) -> str: ...

    @property
    def requirements(self) -> Sequence[MemoryRequirements]: ...

    def load(self, plan: MemoryPlan) -> tuple[LoadResult, Executor]: ...

    def prepare(self, adapter: AdapterData) -> Adapter:
        """Converts a LoRA adapter to the form that this worker's executor takes."""


class LocalWorker:
    """A `Worker` that loads the model, or one rank's shard of it, into this process."""

    def __init__(
        self,
        args: EngineArgs,
        settings: ModelSettings,
        backend: Backend,
        memory: Memory,
        shard_plan: ShardPlan | None = None,
    ) -> None:
        source = find_model(args.model, args.revision, args.hub)
        model, weights = open_model(source, settings, backend, args.quantization, shard_plan)
        self._cache_specs = (
            [*map(shard_plan.local_spec, model.cache_specs)] if shard_plan else model.cache_specs
        )
        block_bytes = cache_bytes(self._cache_specs, backend, kv_format_of(args), args.block_size)
        self.requirements = [
            MemoryRequirements(
                weights.size_bytes,
                block_bytes,
                memory,
                freed_window(model.cache_specs, backend),
                weights.unused_bytes,
            )
        ]
        self.description = backend.description
        self._model, self._weights, self._backend = model, weights, backend
        self._context_limit = settings.config.context_limit
        self._readers = args.threads or usable_cores()

    def load(self, plan: MemoryPlan, compiler: Compiler | None = None) -> tuple[LoadResult, Runner]:
        model, backend = self._model, self._backend
        digests = self._weights.read(self._readers)
        layers = {name: linear.weight for name, linear in self._weights.linears.items()}
        shapes = {name: (weight.outputs, weight.inputs) for name, weight in layers.items()}
        costs = ModelCosts.of(
            model, self._weights.usage(), self._context_limit, backend, plan.kv_format
        )
        runner = Runner(model, backend, plan, cache_specs=self._cache_specs, compiler=compiler)
        return LoadResult(backend.arithmetic, [digests], costs, shapes), runner

    def prepare(self, adapter: AdapterData) -> Adapter:
        return adapter.install(self._weights.linears, self._backend)


def kv_format_of(args: EngineArgs) -> KVFormat:
    return "fp8" if args.kv_cache_dtype.startswith("fp8") else "float16"
