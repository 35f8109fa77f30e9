"""Measures what this machine can do at best, for benchmarks to compare with."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from samebit.backends.cpu.selection import open_cpu_backend

_BUFFER_BYTES = 1 << 30  # far beyond any cache
_MULTIPLY_ADDS_PER_THREAD = 10**10


class Peaks:
    """On the threads and the instruction set that an engine would take."""

    def __init__(self) -> None:
        self._backend = open_cpu_backend()
        self._buffer = np.ones(_BUFFER_BYTES // 4, np.float32)

    def bytes_per_second(self) -> float:
        """Reading only, in whichever of several access patterns is fastest."""
        read = partial(self._backend.device.read_memory, self._buffer)
        return _BUFFER_BYTES / min(_seconds(partial(read, streams)) for streams in (1, 2, 4, 8))

    def flops_per_second(self) -> float:
        """float32 multiply-adds in registers, at two operations each."""
        count = _MULTIPLY_ADDS_PER_THREAD * self._backend.threads
        return 2 * count / _seconds(partial(self._backend.device.multiply_add, count))


def _seconds(work: Callable[[], None]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
