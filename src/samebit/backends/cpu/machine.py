"""Finds how many cores and how much memory this process may use, including in a container."""

import ctypes
import math
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from samebit.backends.base import Memory
from samebit.disk.entry import mapped_bytes

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")
CPU_ROOT = Path("/sys/devices/system/cpu")

# Address space needed besides the weights and the KV cache: the stacks and malloc arenas of future
# threads, a step's buffers, and the unused end of the weights' last chunk.
_OVERHEAD_BYTES = 512 << 20
_M_ARENA_MAX, _MALLOC_ARENAS = -8, 3


def usable_cores() -> int:
    """Counts the physical cores within the affinity mask and the cgroup quota.

    A second hardware thread adds little, as it shares its core's multipliers and memory bandwidth.
    """
    if hasattr(os, "sched_getaffinity"):
        cores = len(set(map(core_of, os.sched_getaffinity(0))))
    else:
        cores = psutil.cpu_count(logical=False) or 1
    for folder in _cgroup_folders("cpu"):
        version_1 = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        match _words(folder / "cpu.max") or version_1:
            case [quota, period] if quota.isdigit():
                cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def node_of(cpu: int) -> int:
    """Returns the NUMA node of a logical CPU."""
    links = (CPU_ROOT / f"cpu{cpu}").glob("node[0-9]*")
    return next((int(link.name.removeprefix("node")) for link in links), 0)


def core_of(cpu: int) -> object:
    """Returns a key that is equal for the hardware threads of one physical core."""
    return (*_words(CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list"),) or cpu


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", CPU_INFO.read_text(), re.MULTILINE):
            return match[1]
    return platform.machine()


def memory(sharers: int = 1) -> Memory:
    """Returns the tightest limit. `sharers` processes split the machine's, but not a `ulimit`."""
    host = psutil.virtual_memory()
    shared = [Memory(host.total, host.available), *_cgroup_limits()]
    limits = [
        Memory(total // sharers, (left - mapped_bytes()) // sharers) for total, left in shared
    ]
    limits += _process_limits()
    total, available = map(min, zip(*limits, strict=True))
    return Memory(total, max(0, available))


def spare_address_space() -> None:
    """Under `ulimit -v`, limits the number of malloc arenas, as glibc maps 64 MiB for each."""
    is_limited = resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY
    if is_limited and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, _MALLOC_ARENAS)


def _cgroup_limits() -> Iterator[Memory]:
    """Yields the cgroup limits. The page cache counts as free, since the kernel can drop it."""
    for folder in _cgroup_folders("memory"):
        usage = _numbers(folder, "memory.current", "memory.usage_in_bytes")
        words = _words(folder / "memory.stat")
        stats = dict(zip(words[::2], map(int, words[1::2]), strict=False))
        cached = sum(
            stats.get(f"total_{name}", stats.get(name, 0))
            for name in ("active_file", "inactive_file")
        )
        used = usage[0] - cached if usage else psutil.Process().memory_info().rss
        for limit in _numbers(folder, "memory.max", "memory.high", "memory.limit_in_bytes"):
            yield Memory(limit, limit - used)


def _process_limits() -> Iterator[Memory]:
    """Yields the `ulimit` limits, which count mapped memory even if it is untouched."""
    mapped = psutil.Process().memory_info()
    for kind, field in ((resource.RLIMIT_AS, "vms"), (resource.RLIMIT_DATA, "data")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield Memory(limit, limit - getattr(mapped, field, mapped.rss) - _OVERHEAD_BYTES)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yields this process's cgroup and its ancestors, for cgroup v1 and v2."""
    for line in _words(OWN_CGROUPS):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Reads a number from each of the files, skipping those that are missing or say `max`."""
    return [int(word) for name in names for word in _words(folder / name) if word.isdigit()]


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
