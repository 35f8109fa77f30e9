"""The base of chat and completion replies: runs the engine requests and builds the JSON."""

import asyncio
import copy
import dataclasses
import sys
import time
import uuid
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import aclosing
from functools import cached_property, partial
from typing import Any, ClassVar, TypeAlias

from samebit.cancellation import check_cancelled
from samebit.engine.background import BackgroundEngine
from samebit.engine.inputs.constraints import Constraints
from samebit.engine.inputs.processor import Request
from samebit.engine.inputs.prompts import Prompt
from samebit.engine.outputs.request_output import CompletionOutput, Logprob, RequestOutput
from samebit.entrypoints.server.budgets import Lease, unlimited_lease
from samebit.entrypoints.server.encoding import LazyList, as_data, lazy_map
from samebit.entrypoints.server.limits import (
    check_repeated_grammar,
    check_repeats,
    check_whole_reply,
)
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.schemas import GenerationBody
from samebit.entrypoints.server.openai.transcript import Transcript
from samebit.errors import InvalidRequestError
from samebit.processing.prompt_embeddings import decode_payload
from samebit.sampling_params import SamplingParams
from samebit.version import REVISION

Json: TypeAlias = dict[str, Any]
Outputs: TypeAlias = list[tuple[int, RequestOutput]]  # each with the index of its prompt
# Records a whole response, which is for `pieces` to encode and comes with about its bytes.
Keep: TypeAlias = Callable[[Json, int], Awaitable[None]]

# The memory that a running request holds per sequence, prompt token, listed id and logprob.
_SEQUENCE_BYTES, _PROMPT_TOKEN_BYTES, _LISTED_ID_BYTES = 2**12, 56, 64
_LOGPROB_BYTES = 16


class Reply:
    """The response to one generation request. Constructing it validates but runs nothing.

    Streamed and non-streamed replies build their choices with the same code, so they cannot differ.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self,
        engine: BackgroundEngine,
        body: GenerationBody,
        entry: ModelEntry,
        seed_source: str | None,
    ) -> None:
        self.id = f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}"
        self.streamed = body.stream
        self.on_submit: Callable[[], None] | None = None  # is called once the engine has it
        self._engine = engine
        self._tokenizer = engine.model.tokenizer
        self._generation = body
        self.entry = entry
        self._seed_source = seed_source
        self._created = int(time.time())
        self._requests: list[Request] = []
        self._grammar_characters = 0
        self._repeats_prompt = body.return_token_ids or body.prompt_logprobs is not None
        self._lists_token_ids = body.return_token_ids
        self._begin_encoding()

    @property
    def requests(self) -> Sequence[Request]:
        """The engine requests, one per prompt."""
        return self._requests

    @property
    def size(self) -> int:
        """An upper estimate of the memory that the engine requests hold, in bytes."""
        body, requests = self._generation, self._requests
        size = body.sequences() * (_SEQUENCE_BYTES + _LISTED_ID_BYTES * body.listed_ids)
        size += sum(len(span.data) for request in requests for span in request.input.embeddings)
        size += sum(span.tile.pixels.size for own in requests for span in own.input.images)
        size += sum(sys.getsizeof(request.prompt) for request in requests)
        return size + 2 * self._grammar_characters + _PROMPT_TOKEN_BYTES * self._prompt_tokens

    def amend(self, index: int, **changes: Any) -> None:
        """Replaces fields of the engine request for prompt `index`. Call it before running."""
        self._requests[index] = dataclasses.replace(self._requests[index], **changes)

    def _batches(self, lease: Lease, idle_seconds: float | None = None) -> AsyncGenerator[Outputs]:
        return self._engine.batches(self._requests, lease.add, idle_seconds, self.on_submit)

    async def whole(self) -> Json:
        """Runs the requests and returns the complete reply as plain data, with no memory limit."""
        with unlimited_lease() as lease:
            reply, _ = await self.lazy_whole(lease)
        return await asyncio.to_thread(as_data, reply)

    async def lazy_whole(self, lease: Lease, keep: Keep | None = None) -> tuple[Json, int]:
        """Runs the requests. Returns the reply for `pieces` to encode, and its output's bytes."""
        async with aclosing(self._batches(lease)) as batches:
            outputs = [item async for batch in batches for item in batch]
        outputs.sort(key=lambda item: item[0])
        size = lease.held + self._repeated_bytes(outputs)
        if keep:
            await keep(self.as_record(outputs), size)
        return self._whole_of(outputs), size

    async def chunks(
        self, lease: Lease, keep: Keep | None = None
    ) -> AsyncGenerator[tuple[Iterable[Json], int]]:
        """Runs the requests, and yields groups of stream chunks with each group's size in bytes.

        A group's chunks are built lazily. Read all of them before asking for the next group.
        `keep` gets the whole reply before the last choice's end is yielded.
        """
        transcript, kept, repeated = Transcript(len(self._requests)), 0, 0
        async with aclosing(self._batches(lease)) as batches:
            async for outputs in batches:
                taken, echoed = lease.held - kept, self._repeated_bytes(outputs)
                if keep:
                    transcript.add(outputs)
                    kept, repeated = kept + taken, repeated + echoed
                    if transcript.is_finished:
                        await keep(self.as_record(transcript.outputs()), kept + repeated)
                yield self._chunks_of(outputs), taken + echoed
                lease.add(0 if keep else -taken)
        if self._generation.stream_options.include_usage:
            yield [self._envelope(self.chunk_object, []) | {"usage": self._usage()}], 0

    def as_record(self, outputs: Outputs) -> Json:
        """Returns the reply to these finished outputs as if unstreamed, and with its token ids."""
        twin = copy.copy(self)
        twin.streamed, twin._lists_token_ids = False, True
        twin._begin_encoding()
        return twin._whole_of(outputs)

    def _begin_encoding(self) -> None:
        """Sets all the state that building the reply's JSON changes."""
        self._started: set[tuple[int, int]] = set()  # by prompt and choice
        self._cached_tokens: dict[int, int] = {}
        self._completion_tokens = 0

    def _whole_of(self, outputs: Outputs) -> Json:
        fields: Json = {}
        for index, output in outputs:
            self._count(index, output)
            fields |= self._prompt_fields(output)
        choices = (self._choice(i, output, one) for i, output in outputs for one in output.outputs)
        reply = self._envelope(self.whole_object, LazyList(choices, 1)) | fields
        return reply | {"usage": self._usage()}

    def _chunks_of(self, outputs: Outputs) -> Iterator[Json]:
        options = self._generation.stream_options
        for index, output in outputs:
            prompt_fields = {} if self._cached_tokens else self._prompt_fields(output)
            self._count(index, output)
            usage = {}
            if options.include_usage or options.continuous_usage_stats:
                usage = {"usage": self._usage() if options.continuous_usage_stats else None}
            for choice in output.outputs:
                choices = [self._choice(index, output, choice)]
                yield self._envelope(self.chunk_object, choices) | prompt_fields | usage
                prompt_fields = {}

    def _repeated_bytes(self, outputs: Outputs) -> int:
        """Returns the size of the prompts that `outputs` echo. Each choice echoes its own once."""
        if not self._repeats_prompt:
            return 0
        new = {
            (i, choice.index) for i, output in outputs for choice in output.outputs
        } - self._started
        self._started |= new
        width = 1 + (self._requests[0].params.prompt_logprobs or 0)
        return sum(len(self._requests[i].prompt_ids) for i, _ in new) * width * _LOGPROB_BYTES

    def _choice(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        """Returns the JSON for the new output in one choice of prompt `index`."""
        raise NotImplementedError

    def _prompt_fields(self, output: RequestOutput) -> Json:
        """Returns the top-level fields about the prompt, which a reply sends once."""
        return {}

    def _process_prompts(
        self,
        prompts: Sequence[Mapping[str, Any]],
        params: SamplingParams,
        *,
        add_special_tokens: bool,
        cap: str | None,
        constraints: Constraints,
    ) -> None:
        """Validates the prompts and builds an engine request for each.

        `cap` is the name of the field with which the caller set max_tokens, or None if it did not.
        """
        sequences, source = self._generation.sequences(), self._seed_source
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids", "trace_decode_token_ids"):
            check_repeats(name, sequences * len(getattr(params, name) or ()))
        check_repeats("bad_words", sequences * sum(map(len, params.bad_words or ())))
        if output_format := constraints.output_format:
            self._grammar_characters = len(prompts) * len(output_format.text)
            check_repeated_grammar(output_format.field, self._grammar_characters)
        is_constrained = output_format or (constraints.tools and constraints.tools.has_schemas)
        if is_constrained and params.min_tokens and self._generation.min_tokens is None:
            params = dataclasses.replace(params, min_tokens=0)  # drops the model's default
        for number, fields in enumerate(prompts):
            check_cancelled()
            prompt: Prompt = {**fields, "cache_salt": self._generation.cache_salt}  # type: ignore[assignment]
            request_id = self.id if len(prompts) == 1 else f"{self.id}-{number}"
            request = self._engine.input_processor.process(
                request_id,
                prompt,
                params,
                adapter=self.entry.adapter,
                add_special_tokens=add_special_tokens,
                seed_source=source if source is None or not number else f"{source}\n{number}",
                constraints=constraints,
                priority=self._generation.priority,
            )
            if cap and request.max_tokens != params.max_tokens:
                raise self._engine.model.context_length_error(
                    f"This model's maximum context length is {self._engine.model.max_model_len} "
                    f"tokens, but the prompt has {len(request.prompt_ids)} and {cap} asks for "
                    f"{params.max_tokens} more. Shorten the prompt, or lower {cap}.",
                    cap,
                )
            self._requests.append(request)
        if not self.streamed and params.logprobs is not None:
            tokens = params.n * sum(request.max_tokens for request in self._requests)
            check_whole_reply(tokens * (1 + params.logprobs))
        if source is None and self._engine.args.seed is not None:
            self._requests = self._engine.repeats.applied(self._requests)

    def _decode_embeddings(self, name: str, payload: object) -> object:
        """Decodes the base64 prompt embeddings in the field `name`."""
        if not self._engine.args.enable_prompt_embeds:
            raise InvalidRequestError(f"{name} needs a server with --enable-prompt-embeds.", name)
        check_cancelled()
        array, model = decode_payload(name, payload), self._engine.model
        rows = array.shape[-2] if array.ndim > 1 else 0
        if rows > model.max_model_len and not self._generation.truncate_prompt_tokens:
            raise model.context_length_error(  # checked before the copy to float32
                f"{name} has {rows} rows, and this model's maximum context length is "
                f"{model.max_model_len} tokens. Shorten the prompt.",
                name,
            )
        return array

    def _count(self, index: int, output: RequestOutput) -> None:
        self._cached_tokens[index] = output.num_cached_tokens
        self._completion_tokens += sum(len(choice.token_ids) for choice in output.outputs)

    @cached_property
    def _prompt_tokens(self) -> int:
        return sum(len(request.prompt_ids) for request in self._requests)

    @cached_property
    def _seed(self) -> int | None:
        """The seed that all the prompts share, or None if their seeds differ."""
        seed = self._requests[0].seed
        return seed if all(request.seed == seed for request in self._requests) else None

    def _envelope(self, kind: str, choices: list[Json] | LazyList) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self._created,
            "model": self.entry.name,
            "system_fingerprint": self._requests[0].fingerprint,
            "samebit_revision": REVISION,
            "seed": self._seed,
            "choices": choices,
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }

    def _finish_fields(self, choice: CompletionOutput) -> Json:
        ids = {"token_ids": choice.token_ids} if self._lists_token_ids else {}
        return {"finish_reason": choice.finish_reason, "stop_reason": choice.stop_reason, **ids}

    def _prompt_details(self, output: RequestOutput) -> Json:
        fields: Json = {}
        if self._generation.return_token_ids:
            fields["prompt_token_ids"] = output.prompt_token_ids
        if (count := self._generation.prompt_logprobs) is not None:
            entries = output.prompt_logprobs or ()
            fields["prompt_logprobs"] = lazy_map(partial(_by_id, count=count), entries)
        return fields

    def _token_text(self, token_id: int) -> str:
        if self._generation.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self._tokenizer.token_text(token_id)


def _by_id(entry: Mapping[int, Logprob] | None, count: int) -> Json | None:
    if entry is None:
        return None
    return {
        str(i): {"logprob": x.logprob, "rank": x.rank, "decoded_token": x.decoded_token}
        for i, x in up_to_rank(entry, count)
    }


def up_to_rank(entry: Mapping[int, Logprob], count: int) -> Iterable[tuple[int, Logprob]]:
    """Returns an entry's chosen token, which comes first, and alternatives up to rank `count`."""
    return [item for place, item in enumerate(entry.items()) if place == 0 or item[1].rank <= count]
