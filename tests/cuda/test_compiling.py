"""Every variant of every Triton kernel compiles. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import samebit

pytestmark = pytest.mark.cuda

KERNELS = Path(samebit.__file__).parent / "backends/cuda/kernels"
SHARED_BYTES_LIMIT = 99 * 1024  # the shared memory that every GPU from sm_80 on gives a program


@pytest.mark.parametrize(("capability", "version"), [(90, ""), (80, ""), (90, "3.6")])
def test_every_variant_compiles_and_no_batch_needs_another(capability, version, tmp_path):
    own = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    own |= {"PYTHONPATH": f"build/triton-{version}"} if version else {}
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.cuda.compile_ahead", str(capability)],
        env=os.environ | own,
        cwd=Path(__file__).parents[2],
    )
    compiler, binaries = json.loads(printed)
    assert compiler.startswith(version), f"Run make build/triton-{version}."

    def kernels_where(fact):
        return {binary["kernel"] for binary in binaries if binary[fact]}

    source = "".join(path.read_text() for path in KERNELS.glob("*.py"))
    launched = set(re.findall(r"@triton\.jit\(.*\ndef (\w+)", source))
    assert kernels_where("has_code") == launched
    assert kernels_where("is_extra") == kernels_where("atomics") == set()
    assert kernels_where("tensor_cores") == {"_multiply", "_attend"}
    assert max(binary["shared_bytes"] for binary in binaries) <= SHARED_BYTES_LIMIT
