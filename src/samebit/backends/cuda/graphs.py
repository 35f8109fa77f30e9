"""Replays a pass as one CUDA graph, in place of hundreds of launches from Python."""

import gc
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch

logger = logging.getLogger(__name__)

# Hold this to synchronize a GPU or to free its memory, which breaks another thread's capture.
capture_lock = threading.RLock()


class Graphs:
    """A cache of CUDA graphs. They share memory, so an output is valid until the next run."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._can_capture = True

    def run(self, key: Hashable, launch: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Replays the graph for `key`, or runs `launch` and captures it.

        `launch` must do the same for equal keys. Its first run also compiles its kernels.
        """
        if key in self._graphs:
            graph, out = self._graphs[key]
            graph.replay()
            return out
        out = launch()
        if self._can_capture:
            try:
                self._graphs[key] = _capture(launch, self._pool)
            except Exception:
                self._can_capture = False
                logger.exception("A CUDA graph could not be captured. New shapes will run eagerly.")
                self._end_failed_capture()
        return out

    def _end_failed_capture(self) -> None:
        """PyTorch 2.11 leaves its allocator and its random generator in capture mode.

        The first then frees nothing, and the second raises errors until a capture succeeds.
        """
        with capture_lock, suppress(RuntimeError):  # if PyTorch has ended it
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
            torch._C._cuda_releasePool(torch.cuda.current_device(), self._pool)
        with suppress(RuntimeError):  # from a GPU that has failed
            _capture(lambda: torch.zeros(1, device="cuda"), None)


def _capture(
    launch: Callable[[], torch.Tensor], pool: "torch.cuda._POOL_HANDLE | None"
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    with (
        capture_lock,
        _without_collection(),
        torch.cuda.stream(torch.cuda.current_stream()),  # which a failure would leave changed
        # Other threads may be loading an adapter.
        torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool, capture_error_mode="thread_local"),
    ):
        return graph, launch()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Stops the garbage collector, because destroying an old graph breaks a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
