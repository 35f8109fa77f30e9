"""Speed on a GPU, at the sizes of an 8B Llama: whole steps, and then each kernel beside PyTorch's.

The weights take 16 GB under TMPDIR while it runs. With `tiny`, Triton's interpreter can run it, and
the figures mean nothing.

Usage: python -m benchmarks.gpu [tiny]
"""

import sys

from benchmarks.gpu import kernels, steps
from benchmarks.gpu.operands import Operands
from samebit.backends.cuda import graphs
from tests.support.wide import LLAMA_8B, NARROW, wide_config

failed_captures = []
graphs.logger.addFilter(lambda record: failed_captures.append(record) or True)
is_tiny = sys.argv[1:] == ["tiny"]
config = wide_config(NARROW if is_tiny else LLAMA_8B)
operands = Operands("cpu" if is_tiny else "cuda")
ceilings = kernels.ceilings(operands)
print(f"A copy moves {ceilings.bytes / 1e12:.2f} TB/s.", end=" ")
print(f"A bfloat16 product runs at {ceilings.operations / 1e12:.0f} TFLOP/s.")
try:
    steps.report(config, ceilings, is_tiny=is_tiny)
finally:
    failures = kernels.report(operands, config)
if failures or failed_captures:
    sys.exit(
        f"{failures} cases failed, and {len(failed_captures)} captures, which were timed eagerly."
    )
