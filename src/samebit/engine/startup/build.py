"""Builds an engine from its `EngineArgs`."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import mul
from typing import NamedTuple, TypeAlias

from samebit.backends.base import Backend, Memory
from samebit.backends.cpu.backend import CpuBackend
from samebit.backends.cpu.machine import usable_cores
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.cache.disk import DiskTier
from samebit.disk.places import kv_folder
from samebit.engine.args import EngineArgs
from samebit.engine.core import Engine
from samebit.engine.inputs.processor import InputProcessor
from samebit.engine.startup.devices import OpenCpu, open_backend
from samebit.engine.startup.memory import (
    check_context_limit,
    encoder_plan,
    loading_within_memory,
    pool_layout,
    size,
    size_pool,
    spare_bytes,
    swap_pages,
)
from samebit.engine.startup.metadata import ModelMetadata, tokenizer_source
from samebit.engine.startup.pools import PoolLayout
from samebit.engine.startup.speculation import Speculation, speculative_config
from samebit.engine.startup.vision import PendingEncoder, unusable
from samebit.engine.startup.worker import (
    LoadResult,
    LocalWorker,
    MemoryRequirements,
    Worker,
    kv_format_of,
)
from samebit.errors import ModelError
from samebit.loading.model_config import ModelSettings
from samebit.loading.sources import find_model
from samebit.models.config import EncoderConfig
from samebit.policy.screening import log_once
from samebit.runner.disk import file_name
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.budget import SchedulerLimits
from samebit.scheduler.scheduler import Scheduler
from samebit.speculation.config import SpeculativeConfig
from samebit.speculation.defaults import LocalTarget
from samebit.speculation.setup import PendingDrafter, TargetModel
from samebit.step import DiskPlan, MemoryPlan, PerKind
from samebit.version import __version__

OpenWorker: TypeAlias = Callable[[EngineArgs, ModelSettings, Backend, Memory], Worker]


class BuiltEngine(NamedTuple):
    """A new engine, with its input processor and the facts of its start-up."""

    input_processor: InputProcessor
    engine: Engine
    plan: MemoryPlan
    loaded: LoadResult
    summary: str  # for the log


@loading_within_memory()
def build_engine(
    args: EngineArgs,
    open_worker: OpenWorker = LocalWorker,
    sharers: int = 1,
    open_cpu: OpenCpu = open_cpu_backend,
) -> BuiltEngine:
    """Builds an engine from settings that have passed `checked`.

    `sharers` is the number of engines that share this machine's memory. The cheap checks come
    first, so that an error does not wait for the weights to load.
    """
    drafting = speculative_config(args)
    source = find_model(args.model, args.revision, args.hub)
    with source.watch(), tokenizer_source(args, source).watch():
        return _build(
            replace(args, revision=source.commit), drafting, open_worker, sharers, open_cpu
        )


def _build(
    args: EngineArgs,
    drafting: SpeculativeConfig | None,
    open_worker: OpenWorker,
    sharers: int,
    open_cpu: OpenCpu,
) -> BuiltEngine:
    started = time.monotonic()
    metadata, cores = ModelMetadata(args), usable_cores()
    config = metadata.settings.config
    check_context_limit(args, config.context_limit)
    # A drafter runs in this process while the ranks are idle, so it may use their threads.
    threads = args.threads or cores
    threads = max(threads, min(threads * args.tensor_parallel_size, cores))
    backend = open_backend(replace(args, threads=threads), config, open_cpu=open_cpu)
    memory, encoder = backend.memory(sharers), _open_encoder(args, metadata, backend)
    worker = open_worker(args, metadata.settings, backend, memory)
    encoder_bytes = encoder.weights.size_bytes if encoder else 0

    kv_format, block_size = kv_format_of(args), args.block_size
    max_rows = args.max_num_batched_tokens
    weight_bytes = sum(requirements.weight_bytes for requirements in worker.requirements)
    speculation = None
    if drafting and not metadata.settings.pooling:
        read_bytes = weight_bytes - sum(own.unused_bytes for own in worker.requirements)
        target = TargetModel(
            config, metadata.tokenizer_source, read_bytes, backend, kv_format, block_size, max_rows
        )
        speculation = Speculation(args, drafting, target)
    elif drafting and drafting != SpeculativeConfig():
        log_once("Speculation changes nothing: this model generates no tokens.")
    if is_encoder := isinstance(config, EncoderConfig):
        plan = encoder_plan(args, worker.requirements[0], metadata.context_limit)
    else:
        drafter = speculation.named if speculation else None
        beside = [
            own._replace(weight_bytes=own.weight_bytes + encoder_bytes)
            for own in worker.requirements
        ]
        uncut = 0 if isinstance(metadata.vision, str) else metadata.vision.config.longest_uncut
        # Such an image may overrun a step.
        roomy = replace(args, max_num_batched_tokens=max_rows + uncut)
        plan = _plan_memory(roomy, beside, drafter, metadata.context_limit)
    weight_bytes += encoder_bytes
    counts = plan.capacities._replace(window=plan.window_blocks or plan.blocks)
    pool_bytes = sum(sum(map(mul, counts, own.block_bytes)) for own in worker.requirements)
    if speculation and isinstance(worker, LocalWorker) and args.device == "cpu":
        spare = spare_bytes(args, worker.requirements[0].memory, weight_bytes + pool_bytes)
        layout = metadata.settings.layout
        speculation.choose(LocalTarget(worker.opened, layout, backend, plan, threads, spare))

    loaded, runner = worker.load(plan)
    loaded = loaded._replace(vision_digest=encoder.read() if encoder else None)
    input_processor = metadata.input_processor(loaded, plan.max_model_len, worker.prepare)
    tables = BlockTables(
        plan,
        caching=args.enable_prefix_caching and not is_encoder,
        message_end_ids=input_processor.model.eos_token_ids,
        disk=_disk_tier(args, plan),
    )
    limits = SchedulerLimits(
        args.max_num_seqs, max_rows, loaded.costs.token_time, keeps_prompts_whole=is_encoder
    )
    engine = Engine(
        input_processor.model,
        Scheduler(limits, tables),
        runner,
        speculation.finish(plan, runner, tables, threads) if speculation else None,
        encoder.features(loaded.costs) if encoder else None,
        backend,
    )
    states = f" and {plan.state_slots} recurrent states" if plan.state_slots else ""
    pool = (
        f"{kv_format} KV pool of {plan.blocks * block_size} tokens{states} "
        f"(up to {size(pool_bytes)}), "
    )
    summary = (
        f"Loaded {args.model} ({size(weight_bytes)}) in {time.monotonic() - started:.1f} s: "
        f"{worker.description}, {pool * (not is_encoder)}"
        f"fingerprint {input_processor.model.fingerprint}."
    )
    if pooling := metadata.settings.pooling:
        summary += (
            f" It {pooling.task}s up to {plan.max_model_len} tokens, with {pooling.mode} pooling."
        )
    summary += " It reads images." * bool(encoder)
    if speculation:
        summary += f" {speculation.description}"
    return BuiltEngine(input_processor, engine, plan, loaded, summary)


def _open_encoder(
    args: EngineArgs, metadata: ModelMetadata, backend: Backend
) -> PendingEncoder | None:
    """Checks the vision encoder's tensors, and tells `metadata` whether it will be used."""
    if isinstance(vision := metadata.vision, str):
        return None
    assert isinstance(backend, CpuBackend)
    try:
        encoder = PendingEncoder(args, vision, metadata.settings, backend)
    except ModelError as error:
        metadata.vision = unusable(args, error)
        return None
    metadata.settings = metadata.settings._replace(image_parts=vision.config.parts)
    return encoder


def _plan_memory(
    args: EngineArgs,
    requirements: Sequence[MemoryRequirements],
    drafter: PendingDrafter | None,
    model_limit: int,
) -> MemoryPlan:
    """Sizes the KV pool for the process that has room for the fewest blocks."""

    def layout_of(own: MemoryRequirements, args: EngineArgs = args) -> PoolLayout:
        return pool_layout(args, own.block_bytes, own.window, model_limit)

    own = min(
        requirements,
        key=lambda own: layout_of(own).blocks_within(own.memory.available_bytes - own.weight_bytes),
    )
    plan = size_pool(args, own.memory, weight_bytes=own.weight_bytes, layout=layout_of(own))
    if drafter:  # it may shrink the pool, but not the context, which could change an answer
        args, sizes = replace(args, max_model_len=plan.max_model_len), own.block_bytes
        both = own._replace(block_bytes=sizes._replace(full=sizes.full + drafter.block_bytes))
        weight_bytes = own.weight_bytes + drafter.fixed_bytes
        plan = size_pool(args, own.memory, weight_bytes=weight_bytes, layout=layout_of(both, args))
    largest = PerKind(*map(max, zip(*(own.block_bytes for own in requirements), strict=True)))
    layout = layout_of(own._replace(block_bytes=largest), args)
    if args.kv_cache_dir and args.enable_prefix_caching:
        plan = plan._replace(disk=DiskPlan(args.kv_cache_dir, args.kv_cache_dir_gib))
    return plan._replace(swap_pages=swap_pages(args, layout))


def _disk_tier(args: EngineArgs, plan: MemoryPlan) -> DiskTier | None:
    """A block's key covers the fingerprint and the block's size. The layout has the rest."""
    if plan.disk is None:
        return None
    layout = f"ranks={args.tensor_parallel_size} frees_windows={plan.window is not None}"
    if args.device != "cpu":  # whose bits may change under one fingerprint
        layout += f" version={__version__}"
    folder = kv_folder(*plan.disk)
    return DiskTier(layout, lambda name: folder.has(file_name(name)), sum(plan.capacities))
