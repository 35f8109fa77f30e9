"""The pinned digests, and whole answers, on CPUs that this machine is not."""

import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pinned import PINNED

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("SAMEBIT_ISA", raising=False)


def report(python, families):
    words = [*python, "-m", "tests.support.pinned", *families]
    return json.loads(subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def test_neon_gives_the_same_answers():
    folder = ROOT / "build" / "arm64"
    subprocess.run([ROOT / "tests/emulated/build-arm64", folder, sys.executable], check=True)
    assert report([folder / "python"], PINNED) == {
        "machine": "aarch64",
        "kernels": "neon",
        "digests": PINNED,
    }


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs this machine's own x86 build")
@pytest.mark.parametrize(("cpu", "kernels"), [("Nehalem", "portable"), ("Haswell", "avx2")])
def test_an_older_x86_meets_no_instruction_that_it_lacks(cpu, kernels):
    found = report(["qemu-x86_64", "-cpu", cpu, sys.executable], ["qwen3"])
    assert (found["kernels"], found["digests"]["qwen3"]) == (kernels, PINNED["qwen3"])
