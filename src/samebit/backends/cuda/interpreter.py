"""Runs the CUDA back end without a GPU, under `TRITON_INTERPRET=1`, for tests."""

from collections.abc import Callable, Hashable
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import torch


@cache
def interpreted_device() -> torch.device:
    from triton import language
    from triton.runtime import interpreter

    builder, patch, patched = interpreter.interpreter_builder, interpreter._patch_lang, set()

    def dot(a: Any, b: Any, start: Any, *_: object) -> Any:
        """Replaces the interpreter's BLAS product, whose order of sums can vary within a tile."""
        sums = (a.data.T[:, :, None] * b.data[:, None, :]).sum(0)
        return interpreter.TensorHandle(sums + start.data, start.dtype.scalar)

    def patch_once(function: Any) -> SimpleNamespace:
        """Patches Triton's language once. Doing so at every call takes a third of the time."""
        modules = frozenset(v for v in function.__globals__.values() if isinstance(v, ModuleType))
        if modules not in patched:
            patched.add(modules)
            patch(function)
            # Triton 3.6 calls int() on an array of one element, which NumPy 2.4 refuses.
            language.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    builder.create_dot, interpreter._patch_lang = dot, patch_once
    # The check's result is unused.
    builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    return torch.device("cpu")


class InterpretedGraphs:
    """A stand-in for CUDA graphs, for tests that run without a GPU.

    Like a real graph, it repeats each key's first launches with their first arguments.
    """

    def __init__(self) -> None:
        self._launches: dict[Hashable, Callable[[], torch.Tensor]] = {}

    def run(self, key: Hashable, launch: Callable[[], torch.Tensor]) -> torch.Tensor:
        return self._launches.setdefault(key, launch)()
