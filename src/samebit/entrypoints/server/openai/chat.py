"""The /v1/chat/completions route: from its body to engine requests, and back to JSON."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing

from samebit.engine.background import BackgroundEngine
from samebit.engine.inputs.chats import render_chat
from samebit.engine.inputs.constraints import Constraints
from samebit.engine.outputs.request_output import CompletionOutput, Logprob, RequestOutput
from samebit.engine.outputs.stop_checker import detokenizer_for
from samebit.entrypoints.server.budgets import Lease
from samebit.entrypoints.server.encoding import lazy_map
from samebit.entrypoints.server.openai.chat_events import ChatEvent, EventReader
from samebit.entrypoints.server.openai.message import MessageBuilder, tool_use
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.reply import Json, Reply, up_to_rank
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.errors import InvalidRequestError
from samebit.version import REVISION


class ChatReply(Reply):
    """Submits one chat completion request, and formats its response or its chunks."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self,
        engine: BackgroundEngine,
        body: ChatBody,
        served: ModelEntry,
        seed_source: str | None,
        tool_call_parser: str | None,
    ) -> None:
        super().__init__(engine, body, served, seed_source)
        self._top_count = body.top_logprobs or 0
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        engine.input_processor.check_num_logprobs("top_logprobs", self._top_count)
        cap, max_tokens = _token_cap(body)
        defaults = engine.model.sampling_defaults
        params = body.sampling_params(
            defaults,
            max_tokens=max_tokens or defaults.get("max_tokens"),
            logprobs=self._top_count if body.logprobs else None,
        )
        shaping = body.template_options()
        chat = render_chat(
            engine.model, body.messages, self._decode_embeddings, adapter=served.adapter, **shaping
        )
        date = {"chat_template_date": chat.clock_date} if chat.clock_date else {}
        tools = tool_use(
            body, body.callable_tools(shaping["tools"]), engine.model, tool_call_parser
        )
        self._process_prompts(
            [{"prompt": chat}],
            params,
            add_special_tokens=body.add_special_tokens,
            cap=None if body.clamps_max_tokens else cap,
            constraints=Constraints(body.output_format(), tools, chat.continued),
        )
        self._body, self._tools = body, tools
        digests = [image.digest for image in self._requests[0].images]
        self._inputs: Json = date | ({"image_digests": digests} if digests else {})

    @property
    def origin(self) -> Json:
        """The fields that say what made the reply, which every protocol returns."""
        request = self._requests[0]
        made_by = {"model": self.entry.name, "system_fingerprint": request.fingerprint}
        return made_by | {"samebit_revision": REVISION, "seed": request.seed} | self._inputs

    async def events(
        self, lease: Lease, idle_seconds: float | None = None
    ) -> AsyncGenerator[tuple[Iterable[ChatEvent], int]]:
        """Runs a streamed request with one choice, and yields groups of events with their bytes.

        Read a whole group before asking for the next. After `idle_seconds`, a group is empty.
        All output stays charged to `lease`, since the caller keeps it.
        """
        request, charged = self._requests[0], lease.held
        message = MessageBuilder(request, self._body, self._tools, streamed=self.streamed)
        reader = EventReader(request, message, detokenizer_for(self._engine.model, request))
        async with aclosing(self._batches(lease, idle_seconds)) as batches:
            async for outputs in batches:
                size, charged = lease.held - charged, lease.held
                yield (event for _, output in outputs for event in reader.read(output)), size

    def _begin_encoding(self) -> None:
        super()._begin_encoding()
        self._messages: dict[int, MessageBuilder] = {}  # of the choices that have begun

    def _choice(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        if (message := self._messages.get(choice.index)) is None:
            message = MessageBuilder(
                self._requests[0], self._body, self._tools, streamed=self.streamed
            )
            self._messages[choice.index] = message
        logprobs = None
        if choice.logprobs is not None:
            logprobs = {"content": lazy_map(self.logprob, choice.logprobs)}
        return {
            "index": choice.index,
            "delta" if self.streamed else "message": message.piece(choice),
            "logprobs": logprobs,
            **self._finish_fields(choice),
            "finish_reason": message.finish_reason(choice),
        }

    def _prompt_fields(self, output: RequestOutput) -> Json:
        return self._prompt_details(output) | self._inputs

    def logprob(self, entry: Mapping[int, Logprob]) -> Json:
        """The list has the length asked for. The chosen token takes its last place if need be."""
        chosen, *_ = ranked = list(up_to_rank(entry, self._top_count))
        top = sorted(ranked[: self._top_count], key=lambda item: item[1].rank)
        return self._token(*chosen) | {"top_logprobs": [self._token(*item) for item in top]}

    def _token(self, token_id: int, item: Logprob) -> Json:
        data = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._token_text(token_id), "logprob": item.logprob, "bytes": data}


def _token_cap(body: ChatBody) -> tuple[str | None, int | None]:
    """Returns whichever of `max_completion_tokens` and `max_tokens` was given, and its value."""
    names = ("max_completion_tokens", "max_tokens")
    given = {name: value for name in names if (value := getattr(body, name)) is not None}
    if len(set(given.values())) > 1:
        raise InvalidRequestError("max_tokens and max_completion_tokens disagree.", "max_tokens")
    for name, value in given.items():
        if value < 1:
            raise InvalidRequestError(f"{name} must be at least 1, not {value}.", name)
        return name, value
    return None, None
