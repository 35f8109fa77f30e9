"""Admission, preemption and commit. No tensors, no clock and no I/O."""
