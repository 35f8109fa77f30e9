"""Sizes the KV pool and the swap space, and derives `max_model_len` from the pool."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from samebit.backends.base import Memory
from samebit.backends.cpu import machine
from samebit.engine.args import EngineArgs
from samebit.engine.startup.pools import MAX_POOL_TOKENS, PoolLayout
from samebit.engine.startup.worker import MemoryRequirements, kv_format_of
from samebit.errors import ConfigError, brief
from samebit.step import MemoryPlan, PerKind

KV_SPACE_VARIABLE = "VLLM_CPU_KVCACHE_SPACE"

logger = logging.getLogger(__name__)

_DEFAULT_UTILIZATION = {"cpu": None, "cuda": 0.9}
_CONTEXTS = 2  # a CPU's default pool holds this many whole contexts, or a full batch
_MORE_MEMORY = "Free some memory, or raise the container's limit or ulimit."


def check_context_limit(args: EngineArgs, model_limit: int) -> None:
    if args.max_model_len is not None and args.max_model_len > model_limit:
        raise ConfigError(
            f"--max-model-len {args.max_model_len} is beyond the model's limit of {model_limit}. "
            "Lower it, give --rope-scaling, or raise max_position_embeddings with --hf-overrides."
        )


def pool_layout(
    args: EngineArgs, block_bytes: PerKind, window: int | None, model_limit: int
) -> PoolLayout:
    context, max_rows = args.max_model_len or model_limit, args.max_num_batched_tokens
    return PoolLayout(block_bytes, window, context, args.block_size, max_rows, args.max_num_seqs)


def size_pool(
    args: EngineArgs, memory: Memory, *, weight_bytes: int, layout: PoolLayout
) -> MemoryPlan:
    """Returns a plan without swap space. `memory` is measured before the weights are loaded."""
    wanted = layout.context
    blocks, remedy = _blocks(args, memory, weight_bytes, layout)
    _, window_blocks, state_slots = layout.capacities(blocks)
    plan = MemoryPlan(
        *(kv_format_of(args), blocks, args.block_size, args.max_num_batched_tokens, wanted),
        window=layout.window if window_blocks else None,
        window_blocks=window_blocks,
        state_slots=state_slots,
    )
    if (tokens := blocks * args.block_size) >= wanted:
        return plan
    if args.max_model_len is not None:
        raise ConfigError(
            f"The KV pool holds {tokens} tokens, fewer than --max-model-len {wanted}. "
            f"Lower that, or raise {remedy}."
        )
    logger.warning(
        "The KV pool holds %d tokens, and the model's context is %d. A request that needs more "
        "than the pool holds gets an error. Raise %s for a larger pool.",
        tokens,
        wanted,
        remedy,
    )
    return plan._replace(max_model_len=tokens)


def encoder_plan(args: EngineArgs, own: MemoryRequirements, model_limit: int) -> MemoryPlan:
    """An encoder has no cache, so its blocks take no memory, and are enough for any step."""
    _require_room(own.memory, own.weight_bytes, 0)
    longest = args.max_model_len or model_limit
    rows = max(args.max_num_batched_tokens, longest)
    blocks = rows // args.block_size + args.max_num_seqs
    return MemoryPlan(kv_format_of(args), blocks, args.block_size, rows, longest)


def _require_room(memory: Memory, weight_bytes: int, pool_bytes: int) -> None:
    if memory.available_bytes < weight_bytes + pool_bytes:
        raise ConfigError(
            f"The model does not fit: its weights take {size(weight_bytes)}, and "
            f"{size(memory.available_bytes)} of memory is available. {_MORE_MEMORY}"
        )


def _blocks(
    args: EngineArgs, memory: Memory, weight_bytes: int, layout: PoolLayout
) -> tuple[int, str]:
    """Returns the number of blocks, and the name of the setting that would raise it."""
    free = memory.available_bytes - weight_bytes
    _require_room(memory, weight_bytes, layout.pool_bytes(1))
    if exact := _exact_size(args, layout):
        blocks, asked_bytes, setting, value = exact
        is_too_many = blocks * args.block_size > MAX_POOL_TOKENS
        if is_too_many or asked_bytes > memory.total_bytes - weight_bytes:
            raise ConfigError(
                f"{setting} {value} asks for {size(asked_bytes)}, which "
                f"does not fit beside the weights in {size(memory.total_bytes)} of memory."
            )
        return blocks, setting
    if (fraction := args.gpu_memory_utilization or _DEFAULT_UTILIZATION[args.device]) is None:
        return _default_blocks(layout, free), "--gpu-memory-utilization"
    budget = min(free, int(fraction * memory.total_bytes) - weight_bytes)
    if not (blocks := layout.blocks_within(budget)):
        raise ConfigError(
            f"--gpu-memory-utilization {fraction} allows "
            f"{size(int(fraction * memory.total_bytes))}, "
            f"which leaves no room for a KV pool beside {size(weight_bytes)} of weights."
        )
    return blocks, "--gpu-memory-utilization"


def _exact_size(args: EngineArgs, layout: PoolLayout) -> tuple[int, int, str, str] | None:
    """Returns the blocks and the bytes if a setting fixes them, with that setting and its value."""
    gib = kv_space_gib() if args.device == "cpu" else 0
    if (blocks := args.num_gpu_blocks_override) is not None:
        return blocks, layout.pool_bytes(blocks), "--num-gpu-blocks-override", str(blocks)
    if count := args.kv_cache_memory_bytes:
        setting, value = "--kv-cache-memory-bytes", f"{count}"
    elif count := math.ceil(gib * 2**30):
        setting, value = KV_SPACE_VARIABLE, f"{gib} GiB"
    else:
        return None
    if count < (least := layout.pool_bytes(1)):
        states = ", with the fewest recurrent states" if layout.sizes.state else ""
        raise ConfigError(f"{setting} {value} is less than a block of {least} bytes{states}.")
    return layout.blocks_within(count), count, setting, value


def _default_blocks(layout: PoolLayout, free_bytes: int) -> int:
    """Returns a CPU's default: at most a quarter of free memory, or half for one context."""
    context = layout.context_blocks
    wanted = max(_CONTEXTS * context, layout.max_sequences * layout.sequence_blocks)
    quarter, half = (layout.blocks_within(free_bytes // parts) for parts in (4, 2))
    return max(1, min(wanted, quarter), min(context, half))


def spare_bytes(args: EngineArgs, memory: Memory, used_bytes: int) -> int:
    """Returns how much a drafter that nobody asked for may take: half of what would be left."""
    allowed = (args.gpu_memory_utilization or 1) * memory.total_bytes
    return int(min((memory.available_bytes - used_bytes) / 2, allowed - used_bytes))


def kv_space_gib() -> float:
    """Returns each rank's pool size from vLLM's variable. As in vLLM, 0 means the default."""
    text = os.environ.get(KV_SPACE_VARIABLE) or "0"
    with suppress(ValueError):
        if 0 <= (gib := float(text)) <= 2**20:
            return gib
    raise ConfigError(f"{KV_SPACE_VARIABLE} must be a number of GiB, not {brief(text)}.")


@contextmanager
def loading_within_memory() -> Iterator[None]:
    """Turns a `MemoryError` into a `ConfigError`, and raises one at once if no memory is left."""
    machine.spare_address_space()
    if not (memory := machine.memory(1)).available_bytes:  # the tokenizer would abort the process
        raise ConfigError(
            f"Too little of {size(memory.total_bytes)} of memory is left to load a model. "
            f"{_MORE_MEMORY}"
        )
    try:
        yield
    except MemoryError as error:
        raise ConfigError(
            f"The model and its KV pool do not fit in {size(memory.total_bytes)} of memory. "
            f"Ask for a smaller pool, or raise the container's limit or ulimit."
        ) from error


def swap_pages(args: EngineArgs, layout: PoolLayout) -> PerKind:
    pages = layout.swap_pages(int(args.swap_space * 2**30))
    if args.swap_space and not any(pages):
        least = size(min(filter(None, layout.block_bytes)))
        raise ConfigError(f"--swap-space {args.swap_space} GiB is less than a block, {least}.")
    return pages if args.enable_prefix_caching else PerKind()


def size(count_bytes: int) -> str:
    return (
        f"{count_bytes / 2**30:.1f} GiB"
        if count_bytes >= 2**30
        else f"{count_bytes / 2**20:.1f} MiB"
    )
