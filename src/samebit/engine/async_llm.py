"""Streaming generation from asyncio."""

import asyncio
from collections.abc import AsyncGenerator, Hashable
from contextlib import aclosing
from typing import Self

from samebit.engine.adapters import LoRARequest
from samebit.engine.admission import Request
from samebit.engine.args import EngineArgs
from samebit.engine.handle import EngineHandle
from samebit.engine.outputs import RequestOutput
from samebit.engine.prompts import Prompt
from samebit.errors import InvalidRequestError, brief
from samebit.sampling.params import SamplingParams


class AsyncLLM(EngineHandle):
    """A model in this process, shared by concurrent tasks.

    With `seed`, a request that has none gets one from that and from its prompt, so the order in
    which tasks arrive cannot matter.
    """

    def __init__(self, engine_args: EngineArgs) -> None:
        super().__init__(engine_args)
        self._live: dict[Hashable, Request] = {}

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(engine_args)

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: Hashable,
        *,
        lora_request: LoRARequest | None = None,
    ) -> AsyncGenerator[RequestOutput]:
        """Yields outputs as tokens arrive. Closing or cancelling it aborts the request."""
        background = self._background
        # No await comes before the submission, so an `abort` from another task cannot miss it.
        adapter = background.admission.adapters.resolve(lora_request)
        request = background.admission.admit(request_id, prompt, sampling_params, adapter=adapter)
        if self._live.setdefault(request_id, request) is not request:
            raise InvalidRequestError(
                f"Request {brief(request_id)} is already running.", "request_id"
            )
        try:
            async with aclosing(background.stream([request])) as stream:
                async for _, output in stream:
                    if output.finished:
                        del self._live[request_id]
                    yield output
        finally:
            if self._live.get(request_id) is request:
                del self._live[request_id]

    async def abort(self, request_id: Hashable) -> None:
        """Its last output has the finish reason "abort". An unknown id has already finished."""
        if (request := self._live.get(request_id)) and self._opened:
            self._opened.abort([request])

    async def check_health(self) -> None:
        """Raises `EngineDeadError` unless the step loop is running."""
        self._background.check_health()

    async def reset_prefix_cache(self) -> bool:
        """Makes later requests start cold. It always succeeds."""
        await asyncio.wrap_future(self._background.reset_prefix_cache())
        return True
