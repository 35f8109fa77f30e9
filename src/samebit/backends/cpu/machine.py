"""How many cores and how much memory this process may use, inside a container too."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from samebit.backends.base import Memory

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
CPU_INFO = Path("/proc/cpuinfo")
CPU_ROOT = Path("/sys/devices/system/cpu")


def usable_cores() -> int:
    """Physical cores within the affinity mask and the cgroup quota.

    A core's second hardware thread shares its multipliers and its path to memory, and adds little.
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


def core_of(cpu: int) -> object:
    """Something that is equal for the hardware threads of one core."""
    return (*_words(CPU_ROOT / f"cpu{cpu}/topology/thread_siblings_list"),) or cpu


def cpu_name() -> str:
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.+)", CPU_INFO.read_text(), re.MULTILINE):
            return match[1]
    return platform.machine()


def memory(sharers: int = 1) -> Memory:
    host = psutil.virtual_memory()
    total = host.total
    for folder in _cgroup_folders("memory"):
        for limit in _words(folder / "memory.max") + _words(folder / "memory.limit_in_bytes"):
            if limit.isdigit():
                total = min(total, int(limit))
    available = min(host.available, total - psutil.Process().memory_info().rss)
    return Memory(total // sharers, available // sharers)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either version of the hierarchy."""
    for line in _words(OWN_CGROUPS):
        _, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUP_ROOT / controllers / folder for folder in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []
