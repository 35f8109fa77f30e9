"""Opens the back end that `--device` names."""

from importlib.util import find_spec

from samebit.backends.base import Backend
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError


def open_backend(args: EngineArgs, head_dim: int, rank: int = 0) -> Backend:
    """A GPU's attention is compiled, and so checked, for one `head_dim`."""
    if args.device == "cpu":
        return open_cpu_backend(args.threads)
    for package in ("torch", "triton"):
        if not find_spec(package):
            raise ConfigError(
                f"--device cuda needs {package}, from the cuda extra: pip install 'samebit[cuda]'."
            )
    if args.quantization == "int8":
        raise ConfigError("--device cuda lacks --quantization int8. Use fp8.")
    from samebit.backends.cuda.selection import open_cuda_backend

    return open_cuda_backend(head_dim, rank, eager=args.enforce_eager)
