import pytest

from samebit.backends.arrays import ArrayOps
from samebit.backends.cpu.backend import CpuBackend


@pytest.fixture(scope="module")
def backend(kernel_set):
    return CpuBackend(kernel_set, 3)


@pytest.fixture(scope="module")
def ops(backend):
    return ArrayOps(backend)
