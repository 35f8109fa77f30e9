"""`AsyncLLM`, the asyncio interface for streaming generation."""

import asyncio
from collections.abc import AsyncGenerator, Hashable, Mapping, Sequence
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any, Self
from weakref import WeakSet

from samebit.cancellation import run_cancellable
from samebit.engine.args import EngineArgs
from samebit.engine.core import Delta
from samebit.engine.inputs.adapters import LoRARequest
from samebit.engine.inputs.processor import Request
from samebit.engine.inputs.prompts import Prompt
from samebit.engine.model_info import ModelInfo
from samebit.engine.outputs.output_queue import OutputQueue
from samebit.engine.outputs.request_output import RequestOutput
from samebit.entrypoints.live.checkpoints import NewWeights
from samebit.entrypoints.llm_base import LLMBase, check_arguments, with_tokenization
from samebit.errors import InvalidRequestError, brief
from samebit.processing.tokenization.windows import WINDOW
from samebit.sampling_params import SamplingParams
from samebit.scheduler.sequence import Finish


class AsyncLLM(LLMBase):
    """Runs a model in this process and streams outputs to concurrent asyncio tasks.

    If the engine has a `seed`, an unseeded request derives its seed from that and from its prompt,
    so the order in which tasks arrive does not affect any output.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        # Values are futures because an abort may come while an adapter loads or a grammar compiles.
        self._running: dict[Hashable, asyncio.Future[Request | None]] = {}
        self._aborted = WeakSet[asyncio.Future[Request | None]]()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, **others: Any) -> Self:
        check_arguments(cls.from_engine_args, others)
        return cls(engine_args)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: Hashable,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> AsyncGenerator[RequestOutput]:
        """Yields outputs as tokens arrive. Closing or cancelling it aborts the request."""
        check_arguments(self.generate, others)
        live = self._live
        sampling_params, add_special_tokens = with_tokenization(
            sampling_params, tokenization_kwargs, add_special_tokens=True
        )
        if request_id in self._running:
            raise InvalidRequestError(
                f"Request {brief(request_id)} is already running.", "request_id"
            )
        self._running[request_id] = processed = asyncio.get_running_loop().create_future()
        try:
            admission = await live.admit_later(lambda: processed not in self._aborted)
            with admission or nullcontext():
                engine, adapter = admission.served if admission else live.current, None
                if admission and lora_request is not None:
                    resolve = engine.input_processor.adapters.resolve
                    adapter = await asyncio.to_thread(resolve, lora_request)
                process = partial(
                    engine.input_processor.process,
                    request_id,
                    prompt,
                    sampling_params,
                    adapter=adapter,
                    add_special_tokens=add_special_tokens,
                    priority=priority,
                )
                is_slow = sampling_params.output_format() or sampling_params.bad_words
                request = (
                    await run_cancellable(process) if is_slow or _is_long(prompt) else process()
                )
                if not admission:
                    self._running.pop(request_id).set_result(None)
                    yield _aborted(engine.model, request)
                    return
                if engine.args.seed is not None:
                    (request,) = engine.repeats.applied([request])
                processed.set_result(request)  # a waiting `abort` resumes only after the submit
                async with aclosing(engine.stream([request], admission.leave)) as stream:
                    async for _, output in stream:
                        if output.finished:
                            del self._running[request_id]
                        yield output
        finally:
            if not processed.done():
                processed.set_result(None)
            if self._running.get(request_id) is processed:
                del self._running[request_id]

    async def abort(self, request_id: Hashable) -> None:
        """Ends a request with the finish reason "abort". An unknown id is ignored."""
        live = self._open_engine
        if live and (processed := self._running.get(request_id)):
            self._aborted.add(processed)
            live.wake_waiters()
            if request := await asyncio.shield(processed):
                live.abort(request)

    async def load_weights(self, weights: NewWeights, *, abort: bool = False) -> str:
        """Like `LLM.load_weights`. The tensors are read on another thread."""
        return await asyncio.to_thread(self._live.load_weights, weights, abort=abort)

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Holds new requests back. `mode` is abort, wait or keep, for the running ones.

        `clear_cache` changes nothing, since new weights start with empty caches.
        """
        await asyncio.to_thread(self._live.pause, "wait" if wait_for_inflight_requests else mode)

    async def resume_generation(self) -> None:
        self._live.resume()

    async def is_paused(self) -> bool:
        return self._live.is_paused

    async def sleep(self, level: int = 1) -> None:
        """Like `LLM.sleep`. New requests wait until it wakes up."""
        await asyncio.to_thread(self._live.sleep, level)

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await asyncio.to_thread(self._live.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._live.is_sleeping

    async def check_health(self) -> None:
        """Raises `EngineDeadError` unless the step loop is running."""
        self._live.check_health()

    async def reset_prefix_cache(self, **others: Any) -> bool:
        """Empties the prefix cache. Always returns True."""
        check_arguments(self.reset_prefix_cache, others)
        await asyncio.to_thread(self._live.reset_prefix_cache)
        return True


def _aborted(model: ModelInfo, request: Request) -> RequestOutput:
    """Returns the last output of a request that never reached an engine."""
    queue = OutputQueue(model, [request])
    for choice in range(request.params.n):
        queue.put(Delta(request, choice, finish=Finish("abort")))
    return queue.take()[0][1]


def _is_long(prompt: Prompt) -> bool:
    """Returns whether reading the prompt would block the event loop."""
    if isinstance(prompt, Mapping) and prompt.get("multi_modal_data"):
        return True
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return isinstance(text, str) and len(text) > WINDOW
