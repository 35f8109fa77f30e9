"""Thread pools for a request's CPU-bound work, which would otherwise block the event loop."""

from bisect import bisect_left
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal, TypeAlias, TypeVar

from samebit.cancellation import run_cancellable

_Result = TypeVar("_Result")

Kind: TypeAlias = Literal["body", "prompt", "tools", "grammar", "image", "reply"]

_SIZE_CLASSES = (2**16, 2**20)  # upper bounds in bytes of small and of medium work
_THREADS: dict[Kind, int] = {"grammar": 4, "image": 8}  # these wait for a process, or for a fetch


class ThreadPools:
    """One small thread pool per kind and size of work, so fast work never queues behind slow.

    Large work takes a lot of memory, so it gets only one thread each for parsing bodies, preparing
    prompts and encoding replies. Images are decoded one at a time anyway.
    """

    def __init__(self) -> None:
        self._pools: dict[tuple[Kind, int], ThreadPoolExecutor] = {}

    async def run(self, kind: Kind, size: int, work: Callable[[], _Result]) -> _Result:
        """Runs `work` in the pool for its kind and `size` in bytes, and returns its result.

        If the caller is cancelled, `check_cancelled` raises inside `work`.
        """
        size_class = 0 if kind == "image" else bisect_left(_SIZE_CLASSES, size)
        is_large = size_class == len(_SIZE_CLASSES)
        if is_large and kind in ("tools", "grammar"):
            kind = "prompt"
        if (pool := self._pools.get((kind, size_class))) is None:
            threads = 1 if is_large else _THREADS.get(kind, 2)
            pool = self._pools[kind, size_class] = ThreadPoolExecutor(threads, f"samebit-{kind}")
        queued = [work]  # cleared below, because a pool's queue keeps cancelled work alive
        try:
            return await run_cancellable(lambda: queued.pop()(), pool)
        finally:
            queued.clear()

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
