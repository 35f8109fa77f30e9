"""The pinned digests, and whole answers, on CPUs that this machine is not."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pinned import PINNED, POOLED

pytestmark = pytest.mark.emulated

ROOT = Path(__file__).parents[2]
# Where the host forces the kernels of NumPy's OpenBLAS, NumPy cannot be imported without AVX.
OLDEST = "Nehalem,+xsave,+avx" if "OPENBLAS_CORETYPE" in os.environ else "Nehalem"


@pytest.fixture(autouse=True)
def unforced(monkeypatch):
    monkeypatch.delenv("SAMEBIT_ISA", raising=False)


def report(python, families):
    words = [*python, "-m", "tests.support.pinned", *families]
    return json.loads(subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture(scope="module")
def arm_python():
    folder = ROOT / "build" / "arm64"
    subprocess.run([ROOT / "tests/emulated/build-arm64", folder, sys.executable], check=True)
    return folder / "python"


@pytest.mark.xdist_group("arm64")  # one worker, for one build
@pytest.mark.parametrize(
    ("cpu", "kernels", "families"),
    [("neoverse-n1", "neondot", [*PINNED, *POOLED]), ("cortex-a72", "neon", ["llama"])],
)
def test_neon_gives_the_same_answers(arm_python, monkeypatch, cpu, kernels, families):
    monkeypatch.setenv("QEMU_CPU", cpu)
    assert report([arm_python], families) == {
        "machine": "aarch64",
        "kernels": kernels,
        "digests": {family: (PINNED | POOLED)[family] for family in families},
    }


@pytest.mark.parametrize(("header", "lanes"), [("avx512", 16), ("avx2", 8)])
def test_x86_primitives_that_qemu_lacks_mean_what_the_portable_ones_do(tmp_path, header, lanes):
    """With the portable kernel sets, which have the same layouts, this covers AVX-512 and VNNI."""
    folder, program = ROOT / "tests/emulated/x86", tmp_path / "primitives"

    def results(name, *flags):
        words = ["-std=c++20", "-w", "-Wno-psabi", f"-I{folder}", f"-I{ROOT / 'csrc'}", *flags]
        words += ["-DSAMEBIT_ISA=tested", f'-DSAMEBIT_SIMD_HEADER="simd/{name}.h"']
        subprocess.run(["g++", *words, folder / "primitives.cpp", "-o", program], check=True)
        return subprocess.check_output([program], text=True).splitlines()

    expected = results("portable", f"-DSAMEBIT_LANES={lanes}")
    assert len(set(expected)) > 4000
    assert results(header) == expected == results(header, "-DSAMEBIT_DOT")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs this machine's own x86 build")
@pytest.mark.parametrize(("cpu", "kernels"), [(OLDEST, "portable"), ("Haswell", "avx2")])
def test_an_older_x86_meets_no_instruction_that_it_lacks(cpu, kernels):
    found = report(["qemu-x86_64", "-cpu", cpu, sys.executable], ["qwen3"])
    assert (found["kernels"], found["digests"]["qwen3"]) == (kernels, PINNED["qwen3"])
