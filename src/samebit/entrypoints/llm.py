"""`LLM`, the synchronous Python interface for offline batch generation."""

import dataclasses
import os
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Self, TypeAlias

from samebit.engine.args import DEFAULT_MODEL, EngineArgs
from samebit.engine.inputs.adapters import LoadedAdapter, LoRARequest
from samebit.engine.inputs.chats import RenderedChat, render_chat
from samebit.engine.inputs.constraints import Constraints
from samebit.engine.inputs.processor import Request
from samebit.engine.inputs.prompts import Prompt
from samebit.engine.inputs.seeds import repeated_seed
from samebit.engine.outputs.request_output import RequestOutput
from samebit.entrypoints.live.checkpoints import NewWeights
from samebit.entrypoints.llm_base import (
    as_batch,
    check_arguments,
    on_one_version,
    per_prompt,
    with_tokenization,
)
from samebit.entrypoints.llm_pooling import PoolingMethods
from samebit.entrypoints.progress import progress_bar
from samebit.entrypoints.tokenizer import is_list_of_chats, without_own_template
from samebit.errors import InvalidRequestError
from samebit.processing.replies.tools import clean_tools
from samebit.sampling_params import RequestOutputKind, SamplingParams

Message: TypeAlias = Mapping[str, Any]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None


Adapters: TypeAlias = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(PoolingMethods):
    """Runs a model in this process to generate, embed or score. Keywords are `EngineArgs` fields.

    If the engine has a `seed`, an unseeded request derives its seed from that, from its prompt, and
    from how many times this object has seen that prompt. So other prompts do not affect its output,
    and repeats of one prompt get different outputs.
    """

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **settings: Any) -> None:
        quiet = {"disable_log_stats": True, "disable_log_requests": True}
        super().__init__(EngineArgs(**{"model": model, **quiet, **settings}))
        self._requests_made = 0
        self._repeats = Counter[int]()  # keyed by the seed that a prompt gets the first time
        self._counter_lock = threading.Lock()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**dataclasses.asdict(engine_args))

    @on_one_version
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        prompt_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Returns one output per prompt, in order. If any prompt is invalid, none is run.

        `sampling_params`, `lora_request` and `priority` each take one value for all prompts, or a
        list with one per prompt. `use_tqdm` shows a progress bar on a terminal.
        """
        check_arguments(self.generate, others)
        if (prompts is None) == (prompt_token_ids is None):
            raise InvalidRequestError("Give either prompts or prompt_token_ids.", "prompts")
        batch = as_batch(prompt_token_ids if prompts is None else prompts)
        adapters = self._adapters(lora_request, len(batch))
        requests = self._process_inputs(
            batch, sampling_params, adapters, priority, tokenization_kwargs
        )
        return self._run(requests, use_tqdm)

    @on_one_version
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: str = "auto",
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Like `generate`, for a conversation or a list of them. `tools` go into the prompt."""
        check_arguments(self.chat, without_own_template(others, self._model))
        conversations = messages if is_list_of_chats(messages) else [messages]
        adapters = self._adapters(lora_request, len(conversations))
        render = partial(
            render_chat,
            self._model,
            decode=lambda _, array: array,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=clean_tools(() if tools is None else tools),
            variables=chat_template_kwargs,
            content_format=chat_template_content_format,
            image_options=mm_processor_kwargs,
        )
        chats = [render(c, adapter=a) for c, a in zip(conversations, adapters, strict=True)]
        requests = self._process_inputs(
            chats, sampling_params, adapters, priority, tokenization_kwargs
        )
        return self._run(requests, use_tqdm)

    def reset_prefix_cache(self, **others: Any) -> bool:
        """Empties the prefix cache. Always returns True."""
        check_arguments(self.reset_prefix_cache, others)
        self._live.reset_prefix_cache()
        return True

    def load_weights(self, weights: NewWeights, *, abort: bool = False) -> str:
        """Replaces all weights by a folder's, or by named tensors. Returns the new fingerprint.

        Running requests finish on the old weights, unless `abort` ends them. Bad weights raise
        `ModelError`, and the old ones go on serving.
        """
        return self._live.load_weights(weights, abort=abort)

    def sleep(self, level: int = 1) -> None:
        """Frees the weights and the KV cache until `wake_up` or `load_weights`."""
        self._live.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._live.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._live.is_sleeping

    def _adapters(self, lora: Adapters, count: int) -> list[LoadedAdapter | None]:
        loras, store = (
            per_prompt("lora_request", lora, count),
            self._background.input_processor.adapters,
        )
        distinct = {id(request): request for request in loras}  # each adapter is loaded only once
        adapters = {key: store.resolve(request) for key, request in distinct.items()}
        return [adapters[id(request)] for request in loras]

    def _process_inputs(
        self,
        prompts: Sequence[Prompt | RenderedChat],
        params: Params,
        adapters: Sequence[LoadedAdapter | None],
        priority: object,
        tokenization: Mapping[str, Any] | None,
    ) -> list[Request]:
        params = self.get_default_sampling_params() if params is None else params
        each = zip(
            prompts,
            per_prompt("sampling_params", params, len(prompts)),
            adapters,
            per_prompt("priority", 0 if priority is None else priority, len(prompts)),
            strict=True,
        )
        requests = []
        for given, own_params, adapter, own_priority in each:
            prompt: Prompt = {"prompt": given} if isinstance(given, RenderedChat) else given
            continued = given.continued if isinstance(given, RenderedChat) else None
            own_params, add_special_tokens = with_tokenization(
                own_params,
                tokenization,
                add_special_tokens=not isinstance(given, RenderedChat),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            request = self._background.input_processor.process(
                "",
                prompt,
                own_params,
                adapter=adapter,
                add_special_tokens=add_special_tokens,
                constraints=Constraints(continued=continued or None),
                priority=own_priority,
            )
            requests.append(request)
        with self._counter_lock:  # after validation, so that a rejected call changes no seed
            return [self._assign_id_and_seed(request) for request in requests]

    def _assign_id_and_seed(self, request: Request) -> Request:
        seed, number = request.seed, self._requests_made
        self._requests_made += 1
        is_unseeded = request.params.seed is None and not request.params.trace_decode_token_ids
        if is_unseeded and self._background.args.seed is not None:
            seed = repeated_seed(request.seed, self._repeats[request.seed])
            self._repeats[request.seed] += 1
        return dataclasses.replace(request, id=str(number), seed=seed)

    def _run(self, requests: list[Request], show_progress: bool) -> list[RequestOutput]:
        outputs, tokens, started = {}, 0, time.monotonic()
        with (
            progress_bar("Generating", len(requests), enabled=show_progress) as advance,
            closing(self._background.results(requests)) as results,
        ):
            for index, output in results:
                outputs[index] = output
                tokens += sum(len(choice.token_ids) for choice in output.outputs)
                advance(f"{tokens / (time.monotonic() - started or 1):.0f} tokens/s")
        return [outputs[index] for index in range(len(requests))]
