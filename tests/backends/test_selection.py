import ctypes
import os
import platform
from pathlib import Path
from typing import get_args
from unittest import mock

import numpy as np
import pytest

from samebit import ConfigError, arithmetic
from samebit.backends.arrays import ArrayOps
from samebit.backends.base import Activation, Elementwise, Norm
from samebit.backends.cpu import _native, machine, selection
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.backends.cpu.self_check import CASES, digest_of, failing_kernels


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("SAMEBIT_ISA", raising=False)


@pytest.fixture
def broken_fastest(monkeypatch):
    fastest, elementwise = _native.supported_kernel_sets()[0], ArrayOps.elementwise

    def off_by_one_bit(self, kind, a, b):
        out = elementwise(self, kind, a, b)
        out.view("u4")[-1, -1] ^= kind == "swiglu" and self._backend.kernel_set == fastest
        return out

    monkeypatch.setattr(ArrayOps, "elementwise", off_by_one_bit)
    monkeypatch.setattr(selection, "failing_kernels", failing_kernels)  # without the suite's cache
    return fastest


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.kernel)
def test_the_pinned_digests_come_from_the_specification(case):
    assert digest_of(case.compute(arithmetic)) == case.digest


def test_the_start_up_check_runs_every_elementwise_op_activation_and_norm():
    spy = mock.Mock(wraps=arithmetic)
    for case in CASES:
        case.compute(spy)
    calls = spy.elementwise.call_args_list + spy.norm.call_args_list + spy.activate.call_args_list
    assert {call.args[0] for call in calls} == {
        *get_args(Elementwise),
        *get_args(Norm),
        *get_args(Activation),
    }


def test_the_fastest_kernel_set_is_chosen():
    assert open_cpu_backend().kernel_set == _native.supported_kernel_sets()[0]


def test_a_kernel_set_can_be_forced(monkeypatch, kernel_set):
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    assert open_cpu_backend().kernel_set == kernel_set


def test_a_kernel_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", "altivec")
    with pytest.raises(ConfigError, match=r"'altivec'.*portable"):
        open_cpu_backend()


def test_a_wrong_kernel_is_named_and_not_used(broken_fastest, caplog):
    assert open_cpu_backend().kernel_set == _native.supported_kernel_sets()[1]
    assert f"The {broken_fastest} kernels give wrong bits here: swiglu." in caplog.text


def test_a_wrong_kernel_that_was_forced_stops_the_start(broken_fastest, monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", broken_fastest)
    with pytest.raises(ConfigError, match="swiglu"):
        open_cpu_backend()


@pytest.fixture
def system_files(tmp_path, monkeypatch):
    monkeypatch.setattr(machine.os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name in ("CGROUP_ROOT", "CPU_ROOT"):
        monkeypatch.setattr(machine, name, tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"own": "0::/a/b", "a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        (
            {
                "own": "3:cpu,cpuacct:/x",
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            1,
        ),
        ({"own": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ({f"cpu{i}/topology/thread_siblings_list": f"{i % 4},{i % 4 + 4}" for i in range(8)}, 4),
    ],
)
def test_threads_follow_affinity_topology_and_quota(system_files, files, cores):
    system_files(files)
    assert machine.usable_cores() == cores


def test_memory_follows_the_cgroup_limit(system_files):
    system_files({"own": "0::/a", "a/memory.max": str(3 << 30), "memory.max": "max"})
    assert machine.memory().available_bytes < machine.memory().total_bytes == 3 << 30


@pytest.mark.parametrize(
    ("files", "mebibytes"),
    [
        ({"a/memory.max": 900, "a/memory.high": 500, "a/memory.current": 100}, (500, 400)),
        ({"a/memory.high": 500, "a/memory.current": 600}, (500, 0)),
        (
            {"a/memory.max": 500, "a/memory.current": 9, "memory.max": 900, "memory.current": 800},
            (500, 100),
        ),
        ({"a/memory.max": 500, "a/memory.current": 500, "a/memory.stat": ""}, (500, 300)),
        (
            {
                "memory/a/memory.limit_in_bytes": 500,
                "memory/a/memory.usage_in_bytes": 400,
                "memory/a/memory.stat": "total_",
            },
            (500, 400),
        ),
    ],
    ids=["high", "over high", "a full ancestor", "cached files", "version 1"],
)
def test_memory_is_what_the_tightest_cgroup_has_left(system_files, files, mebibytes):
    def text(value):
        if isinstance(value, int):
            return str(value << 20)
        return f"anon 5\n{value}active_file {100 << 20}\n{value}inactive_file {200 << 20}\n"

    system_files({"own": "4:memory:/a\n0::/a"} | {name: text(v) for name, v in files.items()})
    assert machine.memory() == tuple(count << 20 for count in mebibytes)


def has_memory_policies():
    """Docker's default filter of system calls refuses them."""
    get_mempolicy = {"x86_64": 239, "aarch64": 236}[platform.machine()]
    return ctypes.CDLL(None).syscall(get_mempolicy, *[ctypes.c_long(0)] * 5) == 0


@pytest.mark.skipif(not has_memory_policies(), reason="the system has no NUMA policies")
def test_weights_are_spread_over_the_numa_nodes_of_the_cores(monkeypatch):
    def interleaved():
        return Path("/proc/self/numa_maps").read_text().count("interleave")

    def matrix():
        return ArrayOps(open_cpu_backend()).matrix(np.ones((64, 64), np.float32))

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(selection, "node_of", lambda cpu: 0)
    before, kept = interleaved(), [matrix()]
    assert interleaved() == before
    monkeypatch.setattr(selection, "node_of", lambda cpu: cpu)
    kept.append(matrix())
    assert interleaved() > before
