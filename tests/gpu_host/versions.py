"""Prints what the host has, and fails unless it can run kernels."""

import os
import sys

import torch
import triton

print(f"Python {sys.version}\ntorch {torch.__version__}\nTriton {triton.__version__}")
print(f"{os.cpu_count()} cores")
if not triton.knobs.runtime.interpret:
    print(f"CUDA {torch.version.cuda}\n{torch.cuda.get_device_properties(0)}")
