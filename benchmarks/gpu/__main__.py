"""Speed on a GPU, at the sizes of an 8B Llama: each kernel beside PyTorch's, and then whole steps.

The weights take 16 GB under TMPDIR while it runs. With `tiny`, Triton's interpreter can run it, and
the figures mean nothing.

Usage: python -m benchmarks.gpu [tiny]
"""

import sys

from benchmarks.gpu import kernels, steps
from benchmarks.gpu.operands import Operands
from tests.support.wide import LLAMA_8B, NARROW, wide_config

is_tiny = sys.argv[1:] == ["tiny"]
config = wide_config(NARROW if is_tiny else LLAMA_8B)
operands = Operands("cpu" if is_tiny else "cuda")
ceilings = kernels.ceilings(operands)
print(f"A copy moves {ceilings.bytes / 1e12:.2f} TB/s.", end=" ")
print(f"A bfloat16 product runs at {ceilings.operations / 1e12:.0f} TFLOP/s.\n")
kernels.report(operands, config)
steps.report(config, ceilings, is_tiny=is_tiny)
