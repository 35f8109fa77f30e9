"""Runs the engine on its own thread. `LLM`, `AsyncLLM` and the server all use it."""

import asyncio
import gc
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing, closing, suppress
from functools import partial

from samebit.engine.args import EngineArgs
from samebit.engine.core import Delta, EngineCore
from samebit.engine.inputs.processor import InputProcessor, Request
from samebit.engine.inputs.repeats import Repeats
from samebit.engine.outputs.output_queue import (
    AsyncOutputQueue,
    BlockingOutputQueue,
    OutputQueue,
    wake,
)
from samebit.engine.outputs.request_output import RequestOutput
from samebit.engine.stats import Stats
from samebit.engine.turns import Turns
from samebit.errors import EngineDeadError
from samebit.sampling_params import RequestOutputKind

logger = logging.getLogger(__name__)

CLOSED = "The engine has been closed."
_COMMAND_SECONDS = 0.2  # the longest that commands may delay the next step


def pending_future() -> Future[None]:
    """Returns a future that its waiters cannot cancel."""
    future = Future[None]()
    future.set_running_or_notify_cancel()
    return future


class BackgroundEngine:
    """Runs the step loop on a background thread, and streams outputs to its callers.

    Its methods are thread-safe. Commands take effect between steps, in order.
    """

    def __init__(
        self,
        args: EngineArgs,
        input_processor: InputProcessor,
        engine: EngineCore,
        turns: Turns | None = None,
    ) -> None:
        self._turns = turns or Turns()
        self.input_processor, self.engine = input_processor, engine
        self.args, self.repeats = args, Repeats(args.vary_repeats)
        self.model = self.input_processor.model
        self.stats = Stats(
            self.engine,
            log_stats=not args.disable_log_stats,
            log_requests=not args.disable_log_requests,
        )
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._output_queues: dict[Request, OutputQueue] = {}
        self._submitted = self._ended = 0
        self._aborts_all = False
        self._death: str | None = None
        self._death_lock = threading.RLock()  # so that no command is queued after the loop stops
        self._thread = threading.Thread(target=self._run, name="samebit-engine", daemon=True)
        engine.start(partial(self._commands.put, lambda: None))
        self._thread.start()

    def results(self, requests: Sequence[Request]) -> Generator[tuple[int, RequestOutput]]:
        """Yields each output with its request's index. Closing it aborts unfinished requests."""
        output_queue = BlockingOutputQueue(self.model, requests)
        try:
            self.submit(output_queue, fair=False)
            while not output_queue.finished:
                output_queue.ready.wait()
                output_queue.ready.clear()
                yield from output_queue.take()
        finally:
            if not output_queue.finished:
                self.abort(requests)

    async def stream(
        self, requests: Sequence[Request], on_submit: Callable[[], None] | None = None
    ) -> AsyncGenerator[tuple[int, RequestOutput]]:
        """The asynchronous form of `results`. Its requests go through the fair queue."""
        async with aclosing(self.batches(requests, on_submit=on_submit)) as batches:
            async for batch in batches:
                for item in batch:
                    yield item

    async def batches(
        self,
        requests: Sequence[Request],
        on_bytes: Callable[[int], None] | None = None,
        idle_seconds: float | None = None,
        on_submit: Callable[[], None] | None = None,
    ) -> AsyncGenerator[list[tuple[int, RequestOutput]]]:
        """Like `stream`, but yields all the outputs that are ready as one list.

        `on_bytes` gets the size of each piece of output as it is stored, whether or not the caller
        is reading. It may raise `SamebitError` to end the requests. With it, logprobs are packed.
        With `idle_seconds`, it yields an empty list after waiting that long for output.
        """
        abort = partial(self.abort, requests)
        with closing(AsyncOutputQueue(self.model, requests, abort, on_bytes)) as output_queue:
            self.submit(output_queue, fair=True)
            if on_submit:
                on_submit()
            while not output_queue.finished:
                with suppress(TimeoutError):
                    async with asyncio.timeout(idle_seconds):
                        await output_queue.ready.wait()
                output_queue.ready.clear()
                if (batch := output_queue.take()) or idle_seconds:
                    yield batch

    def submit(self, output_queue: OutputQueue, *, fair: bool) -> None:
        with self._death_lock:
            self._send(partial(self._add, output_queue, time.monotonic(), fair))
            self._submitted += len(output_queue.requests)

    @property
    def is_idle(self) -> bool:
        return self._ended >= self._submitted or self._death is not None

    def abort_all(self, is_on: bool) -> None:
        """While this is on, it also aborts each request that arrives."""
        self._commands.put(partial(self._abort_all, is_on))

    def abort(self, requests: Iterable[Request]) -> None:
        self._commands.put(partial(self._abort, list(requests)))

    def reset_prefix_cache(self) -> Future[None]:
        done = pending_future()
        self._send(partial(self._reset_prefix_cache, done))
        return done

    def check_health(self) -> None:
        if self._death is not None:
            raise EngineDeadError(self._death)
        self.engine.check_health()

    def close(self) -> None:
        """Stops the engine. Unfinished requests get `EngineDeadError`."""
        self._stop(CLOSED)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def release(self) -> None:
        """Closes the engine, and lets go of its memory while callers may still hold this object."""
        self.close()
        self.input_processor.adapters.close()
        del self.engine, self.stats
        gc.unfreeze()  # a server freezes its first engine
        gc.collect()

    def _send(self, command: Callable[[], object]) -> None:
        with self._death_lock:
            self.check_health()
            self._commands.put(command)

    def _stop(self, cause: str) -> None:
        with self._death_lock:
            self._death = self._death or cause
            self._commands.put(lambda: None)

    # The rest runs on the engine's thread.

    def _run(self) -> None:
        try:
            while self._death is None:
                self._run_commands()
                if self._death is None and self.engine.has_work:
                    self._turns.wait(self)
                    self._deliver(self.engine.step())
        except EngineDeadError as error:
            logger.error("%s", error)
            self._stop(str(error))
        except Exception as error:
            logger.exception("The engine stopped.")
            # Every caller gets this, and the error's own message may quote one caller's text.
            self._stop(f"The engine stopped on {type(error).__name__}. Its log has the traceback.")
        self._turns.leave(self)
        while not self._commands.empty():
            self._commands.get()()
        assert self._death is not None
        for output_queue in (waiting := set(self._output_queues.values())):
            output_queue.put(EngineDeadError(self._death))
        wake(waiting)
        self.engine.close()

    def _run_commands(self) -> None:
        """Runs queued commands for a limited time, so that a flood cannot stall the streams."""
        if not self.engine.has_work:
            self._turns.leave(self)
            self._commands.get()()
        deadline = time.monotonic() + _COMMAND_SECONDS
        while not self._commands.empty() and time.monotonic() < deadline:
            self._commands.get()()

    def _add(self, output_queue: OutputQueue, arrived: float, fair: bool) -> None:
        self._output_queues |= dict.fromkeys(output_queue.requests, output_queue)
        if self._death is None:
            for request in output_queue.requests:
                self.stats.arrived(request, arrived)
            self.engine.add(*output_queue.requests, fair=fair)
            self._abort(output_queue.requests if self._aborts_all else ())

    def _abort_all(self, is_on: bool) -> None:
        self._aborts_all = is_on
        self._abort([*self._output_queues] if is_on else ())

    def _abort(self, requests: Iterable[Request]) -> None:
        if self._death is None:
            self._deliver([delta for request in requests for delta in self.engine.abort(request)])

    def _reset_prefix_cache(self, done: Future[None]) -> None:
        self.engine.reset_prefix_cache()
        done.set_result(None)

    def _deliver(self, deltas: list[Delta]) -> None:
        self.stats.record(deltas)
        ready = set()
        for delta in deltas:
            (output_queue := self._output_queues[delta.request]).put(delta)
            if output_queue.needs_draining:
                ready.add(output_queue)
        for request in dict.fromkeys(delta.request for delta in deltas):
            if not self.engine.is_live(request):
                self.stats.ended(request)
                self._ended += 1
                ready.add(self._output_queues.pop(request))
            elif request.params.output_kind is not RequestOutputKind.FINAL_ONLY:
                ready.add(self._output_queues[request])
        wake(ready)
