"""Opens the back end that `--device` names."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import TypeAlias

from samebit.backends.base import Backend
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError
from samebit.models.config import DecoderConfig, ModelConfig

OpenCpu: TypeAlias = Callable[[int | None], Backend]  # takes a number of threads

_MAX_VALUES = 2**31 - 1  # the GPU's kernels take sizes in 32 bits


def open_backend(
    args: EngineArgs, config: ModelConfig, rank: int = 0, open_cpu: OpenCpu = open_cpu_backend
) -> Backend:
    if args.device == "cpu":
        return open_cpu(args.threads)
    assert isinstance(config, DecoderConfig)
    for package in ("torch", "triton"):
        if not find_spec(package):
            raise ConfigError(
                f"--device cuda needs {package}, from the cuda extra: pip install 'samebit[cuda]'."
            )
    if args.quantization in ("int4", "int8", "int16"):
        raise ConfigError(f"--device cuda lacks --quantization {args.quantization}. Use fp8.")
    queries = config.num_attention_heads * config.head_dim
    widest = max(config.hidden_size, config.intermediate_size, queries)
    if (values := args.max_num_batched_tokens * widest) > _MAX_VALUES:
        raise ConfigError(
            f"--device cuda lacks a --max-num-batched-tokens of over {_MAX_VALUES // widest} "
            "for a model this wide."
        )
    from samebit.backends.cuda.selection import open_cuda_backend

    return open_cuda_backend(config.head_dim, rank, eager=args.enforce_eager, step_values=values)
