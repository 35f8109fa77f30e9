"""Sizes the KV pool, and with it the longest sequence."""

import logging
from typing import NamedTuple

from samebit.backends.base import Memory
from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError

logger = logging.getLogger(__name__)

MAX_POOL_TOKENS = 2**30  # the kernels number slots in 32 bits
_DEFAULT_SHARES = {"cpu": None, "cuda": 0.9}


class PoolSize(NamedTuple):
    blocks: int
    max_model_len: int


def size_pool(
    args: EngineArgs, memory: Memory, *, weight_bytes: int, block_bytes: int, model_limit: int
) -> PoolSize:
    """`memory` is read before the weights are loaded."""
    if args.max_model_len is not None and args.max_model_len > model_limit:
        raise ConfigError(
            f"--max-model-len {args.max_model_len} is beyond the model's limit of {model_limit}."
        )
    blocks, remedy = _blocks(args, memory, weight_bytes, block_bytes)
    tokens, wanted = blocks * args.block_size, args.max_model_len or model_limit
    if tokens >= wanted:
        return PoolSize(blocks, wanted)
    if args.max_model_len is not None:
        raise ConfigError(
            f"The KV pool holds {tokens} tokens, fewer than --max-model-len {wanted}. "
            f"Lower that, or raise {remedy}."
        )
    logger.warning(
        "The context is limited to the %d tokens that the KV pool holds; the model allows %d. "
        "Raise %s for more.",
        tokens,
        model_limit,
        remedy,
    )
    return PoolSize(blocks, tokens)


def _blocks(
    args: EngineArgs, memory: Memory, weight_bytes: int, block_bytes: int
) -> tuple[int, str]:
    """How many blocks, and the flag that would give more."""
    free = memory.available_bytes - weight_bytes
    if free < block_bytes:
        raise ConfigError(
            f"The model does not fit: its weights take {size(weight_bytes)}, and "
            f"{size(memory.available_bytes)} of memory is available."
        )
    most = MAX_POOL_TOKENS // args.block_size
    if (blocks := args.num_gpu_blocks_override) is not None:
        if blocks > min(most, (memory.total_bytes - weight_bytes) // block_bytes):
            raise ConfigError(
                f"--num-gpu-blocks-override {blocks} asks for {size(blocks * block_bytes)}, which "
                f"does not fit beside the weights in {size(memory.total_bytes)} of memory."
            )
        return blocks, "--num-gpu-blocks-override"
    if (share := args.gpu_memory_utilization or _DEFAULT_SHARES[args.device]) is None:
        budget = max(free // 2, block_bytes)
    elif (budget := min(free, int(share * memory.total_bytes) - weight_bytes)) < block_bytes:
        raise ConfigError(
            f"--gpu-memory-utilization {share} allows {size(int(share * memory.total_bytes))}, "
            f"which leaves no room for a KV pool beside {size(weight_bytes)} of weights."
        )
    return min(most, budget // block_bytes), "--gpu-memory-utilization"


def swap_pages(args: EngineArgs, block_bytes: int) -> int:
    pages = int(args.swap_space * 2**30) // block_bytes
    if args.swap_space and not pages:
        raise ConfigError(
            f"--swap-space {args.swap_space} GiB is less than a block, {size(block_bytes)}."
        )
    return pages if args.enable_prefix_caching else 0


def size(count_bytes: int) -> str:
    return (
        f"{count_bytes / 2**30:.1f} GiB"
        if count_bytes >= 2**30
        else f"{count_bytes / 2**20:.1f} MiB"
    )
