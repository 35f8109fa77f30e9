"""Processes a bounded window of entries concurrently, and delivers the results in input order."""

import asyncio
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

Entry = TypeVar("Entry")
Result = TypeVar("Result")

# Finished results wait for those before them, so the window is wider than the batch.
_WINDOW_BATCHES = 4
_WINDOW_BYTES = 2**29


async def process_in_order(
    entries: Iterable[Entry],
    start: Callable[[Entry], tuple[int, Coroutine[Any, Any, Result]]],
    on_result: Callable[[Result], None],
    batch_size: int,
) -> None:
    """Calls `start` for each entry, and `on_result` for each result in the same order.

    `start` returns the bytes of memory that the entry holds until its result is delivered, and the
    coroutine that computes the result.
    """
    window: deque[tuple[int, asyncio.Task[Result]]] = deque()
    max_entries, held = _WINDOW_BATCHES * batch_size, 0

    async def deliver_oldest() -> int:
        on_result(await window[0][1])
        return window.popleft()[0]

    try:
        for entry in entries:
            size, work = start(entry)
            held += size
            window.append((size, asyncio.create_task(work)))
            while window and (
                len(window) >= max_entries or held > _WINDOW_BYTES or window[0][1].done()
            ):
                held -= await deliver_oldest()
        while window:
            await deliver_oldest()
    finally:
        for _, task in window:
            task.cancel()
        await asyncio.gather(*(task for _, task in window), return_exceptions=True)
