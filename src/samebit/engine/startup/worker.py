"""Loads a model's weights and allocates its KV cache, in this process or on several ranks."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from samebit.backends.base import Adapter, Backend, KVFormat, Memory
from samebit.backends.cpu.backend import CpuBackend
from samebit.backends.cpu.machine import usable_cores
from samebit.disk.places import weight_folder
from samebit.engine.args import EngineArgs
from samebit.loading.adapter_data import AdapterData
from samebit.loading.digests import Digests
from samebit.loading.model_config import ModelSettings
from samebit.loading.model_loader import open_model
from samebit.loading.sharding import ShardPlan
from samebit.loading.sources import find_model
from samebit.loading.weight_cache import WeightCache
from samebit.loading.weights import WeightLoader
from samebit.models.costs import ModelCosts
from samebit.runner.caches import LayerCaches, cache_bytes, freed_window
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
    vision_digest: str | None = None  # of the vision encoder's weights, if it has been loaded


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
        self.opened = open_model(source, settings, backend, args.quantization, shard_plan)
        model, weights, _ = self.opened
        self._rank, self._readers = (
            shard_plan.rank if shard_plan else 0,
            args.threads or usable_cores(),
        )
        shard = shard_plan and [shard_plan.rank, shard_plan.ranks]
        config = settings.config.model_dump(mode="json")
        decisive = [config, repr(settings.pooling), args.quantization, shard]
        use_weight_cache(args, backend, weights, _title(args, shard_plan), decisive)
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

    def load(self, plan: MemoryPlan, compiler: Compiler | None = None) -> tuple[LoadResult, Runner]:
        model, backend = self._model, self._backend
        digests = self._weights.read(self._readers)
        layers = {name: linear.weight for name, linear in self._weights.linears.items()}
        shapes = {name: (weight.outputs, weight.inputs) for name, weight in layers.items()}
        costs = ModelCosts.of(
            model, self._weights.usage(), self._context_limit, backend, plan.kv_format
        )
        caches, cached = (
            LayerCaches(self._cache_specs, backend, plan, self._rank),
            self._weights.cached,
        )
        runner = Runner(
            model, backend, plan, caches=caches, compiler=compiler, cached_weights=cached
        )
        return LoadResult(backend.arithmetic, [digests], costs, shapes), runner

    def prepare(self, adapter: AdapterData) -> Adapter:
        return adapter.install(self._weights.linears, self._backend)


def use_weight_cache(
    args: EngineArgs, backend: Backend, weights: WeightLoader, title: str, settings: object
) -> None:
    """`settings` has all that decides the matrices, besides the files and the tensors' names."""
    if isinstance(backend, CpuBackend) and args.weight_cache != "off":
        copies = args.weight_cache == "copy" or backend.spans_nodes
        folder = weight_folder(args.weight_cache_gib)
        cache = WeightCache(folder, backend.kernel_set, copies, args.rehash_weights)
        weights.use_cache(cache, title, settings, backend.threads)


def _title(args: EngineArgs, shard_plan: ShardPlan | None) -> str:
    """Describes the weights, for `samebit cache`."""
    rounded = f" as {args.quantization}" if args.quantization else ""
    rank = f", rank {shard_plan.rank} of {shard_plan.ranks}" if shard_plan else ""
    return f"{args.model}{rounded}{rank}"


def kv_format_of(args: EngineArgs) -> KVFormat:
    return "fp8" if args.kv_cache_dtype.startswith("fp8") else "float16"
