"""What stands in for a GPU under `TRITON_INTERPRET=1`, which is for tests."""

from collections.abc import Callable, Hashable
from typing import Any

import torch


def interpreted_device() -> torch.device:
    """The interpreter multiplies with BLAS, whose order of sums varies within a tile."""
    from triton.runtime import interpreter

    def dot(a: Any, b: Any, start: Any, *_: object) -> Any:
        sums = (a.data.T[:, :, None] * b.data[:, None, :]).sum(0)
        return interpreter.TensorHandle(sums + start.data, start.dtype.scalar)

    interpreter.interpreter_builder.create_dot = dot
    return torch.device("cpu")


class InterpretedGraphs:
    """As a graph does, it repeats a key's first launches, with the arguments that those had."""

    def __init__(self) -> None:
        self._launches: dict[Hashable, Callable[[], torch.Tensor]] = {}

    def run(self, key: Hashable, launch: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._launches.setdefault(key, launch)()
