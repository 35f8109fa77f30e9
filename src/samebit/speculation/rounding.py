"""Makes 4-bit copies of a model's matrices in the background, for drafters."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

from samebit.backends.base import Backend, Matrix
from samebit.backends.cpu.recorder import native_matrix
from samebit.backends.integers import INT4
from samebit.loading.weight_cache import CachedMatrices

logger = logging.getLogger(__name__)

BYTES_PER_WEIGHT = (4 + (16 + 4) / 32) / 8  # with each group's scale and zero point
# Tokenizers number their tokens roughly by frequency, so a drafter's LM head keeps the first ones:
# at least this many, and more while the head stays below this share of the layers' weights.
_HEAD_TOKENS, _HEAD_SHARE = 32768, 0.1
_PIECE_ROWS = 2048
_LOWEST_PRIORITY = 19


class Original(NamedTuple):
    """A matrix, and how many of its first outputs to copy."""

    matrix: Matrix
    outputs: int

    @property
    def copy_bytes(self) -> int:
        return round(self.outputs * self.matrix.inputs * BYTES_PER_WEIGHT)


def cut_head(head: Matrix, layer_weights: int) -> Original:
    affordable = int(_HEAD_SHARE * layer_weights) // head.inputs
    return Original(head, min(head.outputs, max(_HEAD_TOKENS, affordable)))


class Rounding:
    """Maps the copies from the weight cache, or else makes them with time that nothing else wants.

    It then calls `on_ready` with them, on its own thread. After a failure it never does.
    """

    def __init__(
        self,
        originals: Mapping[str, Original],
        backend: Backend,
        threads: int,
        cached: CachedMatrices | None,
        on_ready: Callable[[Mapping[str, Matrix]], None],
    ) -> None:
        self._originals, self._backend, self._threads = originals, backend, threads
        self._cached, self._on_ready = cached, on_ready
        self._error: Exception | None = None
        self._is_closed = False
        self.thread = threading.Thread(target=self._run, name="samebit-drafter", daemon=True)
        self.thread.start()

    def close(self) -> None:
        self._is_closed = True
        self.thread.join()
        if self._cached:
            self._cached.close()

    def _run(self) -> None:
        try:
            copies = {
                name: self._backend.matrix(INT4, outputs, matrix.inputs)
                for name, (matrix, outputs) in self._originals.items()
            }
            if self._cached:
                self._cached.begin(1)
            if not self._cached or self._cached.load(copies) is None:
                self._fill(copies)
            if not self._is_closed:
                self._on_ready(copies)
        except Exception as error:
            logger.warning("The drafter's 4-bit weights could not be made: %r.", error)

    def _fill(self, copies: Mapping[str, Matrix]) -> None:
        with suppress(OSError):  # of this thread alone, and of those that it starts
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
        pieces = deque(
            (copy, self._originals[name].matrix, first)
            for name, copy in copies.items()
            for first in range(0, copy.outputs, _PIECE_ROWS)
        )
        workers = [
            threading.Thread(target=self._work, args=(pieces,), daemon=True)
            for _ in range(self._threads)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if self._error:
            raise self._error
        if not pieces:
            for copy in copies.values():
                copy.finalize()
            if self._cached:
                self._cached.store(copies, {})

    def _work(self, pieces: deque[tuple[Matrix, Matrix, int]]) -> None:
        with suppress(IndexError):  # no piece is left
            while not (self._is_closed or self._error):
                copy, original, first = pieces.popleft()
                count = min(_PIECE_ROWS, copy.outputs - first)
                try:
                    native_matrix(copy).fill_quantized_from(native_matrix(original), first, count)
                except (ValueError, MemoryError) as error:
                    self._error = error
