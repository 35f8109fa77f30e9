"""Starts the engine that `EngineArgs` describes: in one process, on ranks, or as replicas.

The cluster package is imported only if the arguments ask for ranks or replicas.
"""

import logging
from dataclasses import replace
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

from samebit.backends.cpu.binding import bound_for
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.engine.args import EngineArgs, checked, notes_on_inert_settings
from samebit.engine.background import BackgroundEngine
from samebit.engine.startup.build import build_engine
from samebit.engine.turns import Turns
from samebit.errors import ConfigError
from samebit.policy.environment import screen_environment
from samebit.policy.flags import flag

if TYPE_CHECKING:
    from samebit.cluster.placement import Reservation

logger = logging.getLogger(__name__)


class SharedCores:
    """Engines that are opened with the same one take turns on one set of compute threads."""

    def __init__(self) -> None:
        self.open_cpu, self.turns = cache(open_cpu_backend), Turns()

    @cached_property
    def on_ray(self) -> "Reservation":
        from samebit.cluster.placement import Reservation

        return Reservation()


def open_engine(given: EngineArgs, cores: SharedCores | None = None) -> BackgroundEngine:
    """Validates the arguments, loads the model and starts the engine's thread."""
    args = checked(given)
    screen_environment()
    for note in notes_on_inert_settings(args):
        logger.warning(note)
    _check_cluster_settings(args)
    return start_engine(args, cores or SharedCores())


def start_engine(args: EngineArgs, cores: SharedCores) -> BackgroundEngine:
    """Like `open_engine`, for settings that it has accepted before."""
    processes = args.tensor_parallel_size * args.data_parallel_size
    with bound_for(processes) as cpus:
        placed = replace(args, threads=args.threads or cpus) if processes == 1 else args
        return _start(placed, cores)


def _start(args: EngineArgs, cores: SharedCores) -> BackgroundEngine:
    if args.data_parallel_size > 1:
        from samebit.cluster.replica_pool import open_replica_pool

        return BackgroundEngine(args, *open_replica_pool(args, cores.on_ray))
    if args.tensor_parallel_size > 1:
        from samebit.cluster.rank_group import build_on_ranks

        start = None
        if args.ranks_on_ray:
            from samebit.cluster.actors import start_rank_actors

            start = partial(start_rank_actors, args, cores.on_ray)
        built = build_on_ranks(args, start)
    else:
        built = build_engine(args, open_cpu=cores.open_cpu)
    logger.info("%s", built.summary)
    return BackgroundEngine(args, built.input_processor, built.engine, cores.turns)


def _check_cluster_settings(args: EngineArgs) -> None:
    ranks, replicas = args.tensor_parallel_size > 1, args.data_parallel_size > 1
    uses_ray = replicas or (ranks and args.ranks_on_ray)
    if uses_ray and args.device == "cuda":
        raise ConfigError(
            "--device cuda lacks what runs on Ray: --data-parallel-size, --ray-address and "
            "--distributed-executor-backend ray."
        )
    if args.ray_address is not None and not uses_ray:
        raise ConfigError(
            "--ray-address needs something for Ray to place: replicas, or ranks without "
            "--distributed-executor-backend mp."
        )
    for package, needed in (("torch", ranks), ("ray", uses_ray)):
        if needed and not find_spec(package):
            name = "data_parallel_size" if replicas else "tensor_parallel_size"
            raise ConfigError(
                f"{flag(name)} needs {package}, from the cluster extra: "
                "pip install 'samebit[cluster]'. To avoid a 6 GB CUDA build, first install "
                "PyTorch for the CPU as https://pytorch.org/get-started/locally/ shows."
            )
