"""Carries deltas from the engine's thread to the caller that waits for them."""

import asyncio
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from samebit.engine.core import Delta
from samebit.engine.inputs.processor import Request
from samebit.engine.model_info import ModelInfo
from samebit.engine.outputs.processor import OutputProcessor
from samebit.engine.outputs.request_output import RequestOutput
from samebit.errors import EngineDeadError, SamebitError

_MAX_PENDING_DELTAS = 64  # before a reader that wants only the final output must merge them
_TOKEN_BYTES, _SCORE_BYTES, _ALTERNATIVE_BYTES = 44, 16, 12  # with packed logprobs


class OutputQueue:
    """Passes the output of requests that were submitted together from the engine to a reader.

    The engine never waits for the reader. A slow reader gets deltas merged, so the queue holds no
    more than the requests' own output.
    """

    needs_draining = False  # whether to wake the reader even though no output is due

    def __init__(
        self, model: ModelInfo, requests: Sequence[Request], *, packed: bool = False
    ) -> None:
        self.requests = requests
        self._items: deque[Delta | EngineDeadError] = deque()
        self._unfinished = {
            request: OutputProcessor(model, request, packed=packed) for request in requests
        }
        self._index = {request: index for index, request in enumerate(requests)}
        self._updated: dict[Request, OutputProcessor] = {}

    @property
    def finished(self) -> bool:
        return not self._unfinished

    def put(self, item: Delta | EngineDeadError) -> None:
        self._items.append(item)

    def take(self) -> list[tuple[int, RequestOutput]]:
        """Returns the new outputs, each with its request's index. Raises if a request failed."""
        self._drain()
        outputs = []
        for request, processor in self._updated.items():
            if output := processor.take_output():
                outputs.append((self._index[request], output))
            if processor.finished:
                del self._unfinished[request]
        self._updated.clear()
        return outputs

    def _drain(self) -> None:
        for _ in range(len(self._items)):
            if isinstance(item := self._items.popleft(), EngineDeadError):
                raise item
            self._add(item)

    def _add(self, delta: Delta) -> None:
        self._updated.setdefault(delta.request, self._unfinished[delta.request]).add(delta)


class BlockingOutputQueue(OutputQueue):
    """An output queue for a thread, which waits on the `ready` event."""

    def __init__(self, model: ModelInfo, requests: Sequence[Request]) -> None:
        super().__init__(model, requests)
        self.ready = threading.Event()


class AsyncOutputQueue(OutputQueue):
    """An output queue for an event loop, which merges deltas as they arrive.

    A slow reader therefore builds up no backlog of work.
    """

    def __init__(
        self,
        model: ModelInfo,
        requests: Sequence[Request],
        abort: Callable[[], None],
        on_bytes: Callable[[int], None] | None,
    ) -> None:
        """`on_bytes` gets the size of each merged delta. With it, logprobs are packed."""
        super().__init__(model, requests, packed=on_bytes is not None)
        self.ready = asyncio.Event()
        self.loop = asyncio.get_running_loop()
        self._abort = abort
        self._on_bytes = on_bytes
        self._error: SamebitError | None = None
        self._closed = False

    @property
    def finished(self) -> bool:
        return not (self._unfinished or self._error)

    def put(self, item: Delta | EngineDeadError) -> None:
        super().put(item)
        has_scores = isinstance(item, Delta) and bool(item.prompt_samples)
        self.needs_draining = has_scores or len(self._items) >= _MAX_PENDING_DELTAS

    def take(self) -> list[tuple[int, RequestOutput]]:
        if self._error:
            raise self._error
        return super().take()

    def on_deltas(self) -> None:
        """Merges new deltas and wakes the reader. It runs on the event loop, after a step."""
        self.ready.set()
        if not self._closed:
            try:
                self._drain()
            except SamebitError as error:
                self._error = error.with_traceback(None)
                self.close()

    def close(self) -> None:
        """Aborts the unfinished requests, and frees their output."""
        if not (self._closed or self.finished):
            self._abort()
        self._closed = True
        self._unfinished, self._updated = {}, {}

    def _add(self, delta: Delta) -> None:
        if self._on_bytes:
            size = _TOKEN_BYTES * max(1, len(delta.samples)) + len(delta.text)
            size += 0 if delta.pooled is None else delta.pooled.nbytes
            for sample in (*delta.prompt_samples, *delta.samples):
                if sample.logprob is not None:
                    size += _SCORE_BYTES + _ALTERNATIVE_BYTES * len(sample.top)
            self._on_bytes(size)
        super()._add(delta)


def wake(output_queues: Iterable[OutputQueue]) -> None:
    """Wakes the readers of these queues, with one call into each event loop."""
    by_loop: defaultdict[asyncio.AbstractEventLoop, list[AsyncOutputQueue]] = defaultdict(list)
    for output_queue in output_queues:
        if isinstance(output_queue, AsyncOutputQueue):
            by_loop[output_queue.loop].append(output_queue)
        elif isinstance(output_queue, BlockingOutputQueue):
            output_queue.ready.set()
    for loop, ready in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed, and its readers with it
            loop.call_soon_threadsafe(_notify, ready)


def _notify(output_queues: Iterable[AsyncOutputQueue]) -> None:
    for output_queue in output_queues:
        output_queue.on_deltas()
