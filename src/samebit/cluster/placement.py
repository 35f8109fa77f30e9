"""Reserves CPUs on Ray, with one placement group for each replica."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from samebit.cluster.affinity import CpuAssignment
from samebit.cluster.session import ray_session
from samebit.engine.args import EngineArgs
from samebit.engine.startup.memory import KV_SPACE_VARIABLE, kv_space_gib
from samebit.errors import ConfigError

_WAIT_SECONDS = 60
_NOMINAL_CPUS = 0.0001  # on a private Ray, CPU affinity alone divides the machine


class RankPlacement(NamedTuple):
    """Where one rank runs: its placement group's bundle, its cores and its host."""

    group: PlacementGroup
    bundle: int
    assignment: CpuAssignment
    host: str


class Placement(NamedTuple):
    """The placement groups of all replicas.

    A bundle holds one rank, or a whole replica if its ranks share a machine.
    """

    groups: Sequence[PlacementGroup]
    cpus: int | None  # of each bundle

    def rank_placements(self, replica: int) -> list[RankPlacement]:
        """Returns where a replica's bundles are, or nothing while Ray replaces a lost node."""
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        placed = {
            (number, bundle): nodes[node]
            for number, group in enumerate(self.groups)
            for bundle, node in sorted(_nodes_of(group).items())
            if node in nodes
        }
        group, rank_placements = self.groups[replica], []
        for bundle in range(group.bundle_count):
            if not (node := placed.get((replica, bundle))):
                return []
            name = node["NodeManagerHostname"]  # one machine may run several nodes
            same_host = [
                key for key, other in placed.items() if other["NodeManagerHostname"] == name
            ]
            assignment = CpuAssignment(
                same_host.index((replica, bundle)), len(same_host), len(same_host), self.cpus
            )
            rank_placements.append(
                RankPlacement(group, bundle, assignment, node["NodeManagerAddress"])
            )
        return rank_placements


def actor_options(group: PlacementGroup, bundle: int) -> dict[str, Any]:
    """Returns the options that start an actor in a bundle, which already holds its CPUs."""
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    options = {"num_cpus": 0, "scheduling_strategy": strategy}
    if gib := kv_space_gib():  # an existing cluster does not inherit our environment
        options["runtime_env"] = {"env_vars": {KV_SPACE_VARIABLE: str(gib)}}
    return options


class Reservation:
    """Lets the engines of one model share placement groups, while new weights replace old ones."""

    def __init__(self) -> None:
        self._lock, self._cleanup, self._holders = threading.Lock(), ExitStack(), 0

    @contextmanager
    def held(self, args: EngineArgs) -> Iterator[Placement]:
        with self._lock:
            if not self._holders:
                self._placement = self._cleanup.enter_context(reserve(args))
            self._holders += 1
        try:
            yield self._placement
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._cleanup.close()


@contextmanager
def reserve(args: EngineArgs) -> Iterator[Placement]:
    """Connects to Ray and holds the placement groups until the context exits."""
    kv_space_gib()  # rejects a bad value before Ray starts
    with ExitStack() as stack:
        is_private = stack.enter_context(ray_session(args.ray_address))
        bundles = args.tensor_parallel_size if args.ranks_on_ray else 1
        count, ranks = bundles * args.data_parallel_size, args.tensor_parallel_size // bundles
        cpus = None if is_private else _cpus_per_bundle(count, ranks, args.threads)
        groups = []
        for _ in range(args.data_parallel_size):
            groups.append(ray.util.placement_group([{"CPU": cpus or _NOMINAL_CPUS}] * bundles))
            stack.callback(ray.util.remove_placement_group, groups[-1])
        if not all(group.wait(_WAIT_SECONDS) for group in groups):
            raise ConfigError(
                f"In {_WAIT_SECONDS} s, Ray did not free {count} times {cpus} CPUs. "
                "Ask for fewer with --threads."
            )
        yield Placement(groups, cpus)


def _cpus_per_bundle(count: int, ranks: int, threads: int | None) -> int:
    """Returns `ranks * threads`, or by default the most CPUs that let `count` bundles fit."""
    sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    wanted = [ranks * threads] if threads else range(max(ranks, *sizes), ranks - 1, -1)
    for cpus in wanted:
        if sum(size // cpus for size in sizes) >= count:
            return cpus
    raise ConfigError(
        f"These settings need {count} times {wanted[-1]} CPUs, and Ray's nodes have "
        f"{', '.join(map(str, sizes))}. Add nodes, or ask for fewer threads, ranks or replicas."
    )


def _nodes_of(group: PlacementGroup) -> dict[int, str]:
    nodes: dict[int, str] = ray.util.placement_group_table(group)["bundles_to_node_id"]
    return nodes
