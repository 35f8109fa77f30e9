"""The ops on an NVIDIA GPU: PyTorch holds the memory, and Triton kernels do all arithmetic."""
