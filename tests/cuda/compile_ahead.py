"""Compiles the kernels for a given GPU architecture, without a GPU and without running them.

It prints Triton's version, and each binary's properties, with whether only other batch sizes or
rank counts needed it.

Usage: python -m tests.cuda.compile_ahead CAPABILITY
"""

import json
import re
import sys
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from samebit.backends.arrays import ArrayOps
from samebit.backends.cuda.backend import CudaBackend
from samebit.sampling import SamplerInput
from samebit.step import LogitsRequest

FLOATS = (np.uint16, np.float16, np.float32)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def every_variant(ops, rows, heads, outputs):
    """Launches every kernel. The arguments are all that a batch or a rank count can change."""
    x = ones(rows, 2048)
    for dtype in FLOATS:
        ops.embed(ones(rows, 2048, dtype=dtype))
        ops.linear(x, ones(outputs, 2048, dtype=dtype), ones(outputs))
    for group in (16, 32, 128, None):
        scales = ones(outputs, 2048 // (group or 2048))
        ops.linear_fp8(x, ones(outputs, 2048, dtype=np.uint8), scales, group)
    ops.linear_adapted(x, ones(outputs, 2048), ones(8, 2048), ones(outputs, 8), 0.5)
    ops.elementwise("add", x, x)
    ops.elementwise("swiglu", ones(rows, outputs), ones(rows, outputs))
    ops.norm("rms_norm", ones(rows, heads * 128), ones(128), 1e-5)
    for head_dim in (32, 64, 128):
        keys, turns = ones(rows, heads, head_dim), [0.1] * (head_dim // 2)
        ops.rope(keys, 0, turns, 1.0)
        for kind, bias in (("float16", None), ("fp8", None), ("fp8", (keys[0], turns, 1.0))):
            ops.attention(ones(rows, heads * heads, head_dim), keys, keys, rows, kind, bias)
    ops.sample(
        ones(outputs),
        [LogitsRequest(0, SamplerInput(output_ids=range(min(rows, outputs))), rows)] * rows,
    )


def main(capability):
    target, binaries, run = GPUTarget("cuda", int(capability), 32), {}, JITFunction.run
    driver = mock.Mock(get_current_device=lambda: 0, get_current_target=lambda: target)

    def compile_only(self, *arguments, **options):
        binary = run(self, *arguments, **options | {"warmup": True})
        binaries[binary.hash] = binary

    triton.runtime.driver.set_active(driver)
    ops = ArrayOps(CudaBackend(torch.device("cpu"), eager=False))
    with mock.patch.object(JITFunction, "run", compile_only):
        every_variant(ops, rows=3, heads=3, outputs=67)
        first = set(binaries)
        for rows, heads, outputs in ((1, 1, 1), (16, 4, 256), (600, 2, 48)):
            every_variant(ops, rows, heads, outputs)
    facts = [
        {
            "kernel": binary.name,
            "is_extra": key not in first,
            "has_code": bool(binary.asm["cubin"]),
            "shared_bytes": binary.metadata.shared,
            "tensor_cores": "mma" in binary.asm["ptx"],
            "atomics": bool(re.search(r"\s(atom|red)\.", binary.asm["ptx"])),
        }
        for key, binary in binaries.items()
    ]
    print(json.dumps([triton.__version__, facts]))


if __name__ == "__main__":
    main(*sys.argv[1:])
