"""The CPU back end: the kernels in csrc/, in the arithmetic `f32-v1`."""
