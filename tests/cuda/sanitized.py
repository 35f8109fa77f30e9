"""What compute-sanitizer watches: every kernel, or one that writes past its output.

Usage: python -m tests.cuda.sanitized kernels|planted
"""

import sys

import torch
import triton

from samebit.backends.cuda.kernels import common, rowwise
from samebit.backends.cuda.selection import open_cuda_backend

if sys.argv[1] == "kernels":
    # The check's shapes cross every edge of a tile or span. Graphs need the allocator's cache.
    open_cuda_backend(20 if triton.knobs.runtime.interpret else 128, eager=True)
else:
    given, short = (torch.ones(size, device="cuda") for size in (1024, 1000))
    common.launch(rowwise._add, (1,), given, given, short, len(given))
    torch.cuda.synchronize()
