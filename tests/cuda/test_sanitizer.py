"""NVIDIA's compute-sanitizer finds no fault in any kernel."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

pytestmark = pytest.mark.cuda

PROGRAM = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")


@cache
def watch(tool, work):
    """Each tensor is an allocation of its own, or an overrun would land in its neighbour."""
    watcher = [PROGRAM, "--tool", tool, "--error-exitcode", "9", "--print-limit", "20"]
    return subprocess.run(
        [*(watcher if tool else ()), sys.executable, "-m", "tests.cuda.sanitized", work],
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize("tool", ["memcheck", "synccheck", "racecheck"])
def test_every_kernel(device, tool):
    if device.is_interpreted:
        assert (plain := watch(None, "kernels")).returncode == 0, plain.stdout
        pytest.skip("compute-sanitizer needs a GPU.")
    if not PROGRAM:
        pytest.skip("compute-sanitizer is not installed.")
    if "not supported" in (planted := watch("memcheck", "planted").stdout):
        pytest.skip("compute-sanitizer does not support this device.")
    assert "Invalid __global__ write" in planted, planted
    assert (result := watch(tool, "kernels")).returncode == 0, result.stdout
