"""The OpenAI API without HTTP, shared by the server, batch files and verification."""

import copy
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

from samebit.engine.args import EngineArgs
from samebit.engine.background import BackgroundEngine
from samebit.engine.manifest import Manifest
from samebit.engine.model_info import ModelInfo
from samebit.entrypoints.launch import SharedCores
from samebit.entrypoints.live.engine import LiveEngine
from samebit.entrypoints.server.extra_models import models_to_serve
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.completions import CompletionReply
from samebit.entrypoints.server.openai.model_registry import (
    ModelEntry,
    ModelRegistry,
    parse_lora_modules,
    unknown_model,
)
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody
from samebit.entrypoints.server.openai.tokenization import count_tokens
from samebit.entrypoints.server.options import ApiOptions
from samebit.entrypoints.server.pooling.reply import PoolingReply
from samebit.entrypoints.server.pooling.schemas import PoolingBody
from samebit.entrypoints.server.thread_pools import Kind, ThreadPools
from samebit.errors import ConfigError, EngineDeadError
from samebit.processing.chat.messages import has_images
from samebit.processing.replies.selection import AUTO, NONE

logger = logging.getLogger(__name__)

_PROMPT_BYTES = 256  # the fixed cost of preparing a prompt, as an equivalent length of text


class ServedModel(NamedTuple):
    """One model of a server: its engine, its names and its format of tool calls."""

    engine: BackgroundEngine
    registry: ModelRegistry
    tool_call_parser: str | None


class Api:
    """Owns the served models, and turns validated request bodies into replies.

    The models share one set of compute threads. `engine`, `registry` and `tool_call_parser` are
    those of the first.
    """

    def __init__(self, args: EngineArgs, options: ApiOptions) -> None:
        self.options, self.thread_pools = options, ThreadPools()
        self.engines: list[LiveEngine[ServedModel]] = []
        self._view: list[ServedModel] | None = None
        self._on_submit: Callable[[], None] | None = None  # ends a view's admission
        self._is_stopping = False
        wanted, cores = models_to_serve(args, options), SharedCores()
        for own_args, own in wanted:
            if own.lora_modules and not own_args.enable_lora:
                raise ConfigError("--lora-modules needs --enable-lora.")
        try:
            for own_args, own in wanted:
                parser = own_args.reasoning_parser or AUTO
                serve = partial(_served, own)
                self.engines.append(
                    LiveEngine(replace(own_args, reasoning_parser=parser), serve, cores)
                )
        except BaseException:
            self.close()
            raise

    @property
    def models(self) -> list[ServedModel]:
        return self._view or [own.current for own in self.engines]

    @property
    def live(self) -> LiveEngine[ServedModel]:
        """Only the first model is paused, or given new weights."""
        return self.engines[0]

    @property
    def engine(self) -> BackgroundEngine:
        return self.models[0].engine

    @property
    def registry(self) -> ModelRegistry:
        return self.models[0].registry

    @property
    def tool_call_parser(self) -> str | None:
        return self.models[0].tool_call_parser

    def only(self, model: ServedModel) -> Self:
        """Returns a view with this one model. It shares the engines, so do not close it."""
        view = copy.copy(self)
        view._view = [model]
        return view

    @asynccontextmanager
    async def admitted(self, name: str | None) -> AsyncIterator[Self]:
        """Yields a view whose weights stay the same. For the first model, it waits out a pause."""
        view, others = copy.copy(self), self.models[1:]
        if any(name in own.registry.names for own in others):
            view._view = self.models
            yield view
        elif admission := await self.live.admit_later(lambda: not self._is_stopping):
            with admission:
                view._view, view._on_submit = [admission.served, *others], admission.leave
                yield view
        else:
            raise EngineDeadError("The server is shutting down.")

    def refuse_waiting(self) -> None:
        """Fails the requests that wait for /resume or /wake_up, which can no longer come."""
        self._is_stopping = True
        self.live.wake_waiters()

    def load_adapter(self, name: str, path: str) -> None:
        with self.live.changing:  # or an update could leave it behind
            self.registry.load(name, path)

    def unload_adapter(self, name: str) -> None:
        with self.live.changing:
            self.registry.unload(name)

    def sleep(self, level: object) -> None:
        with self.live.changing:
            self.live.sleep(level)
            self.registry.take_adapters(self.registry)  # in the form that holds no weights

    def find(self, name: str | None, *tasks: str) -> tuple[ServedModel, ModelEntry]:
        """Without a name, it takes the first model of the first of `tasks` that any has."""
        if not name:
            suited = (own for task in tasks for own in self.models if own.engine.model.task == task)
            model = next(suited, self.models[0])
            return model, model.registry.find(None)
        for model in self.models:
            if name in model.registry.names:
                return model, model.registry.find(name)
        raise unknown_model(name, [known for own in self.models for known in own.registry.names])

    def cards(self) -> list[dict[str, Any]]:
        return [card for model in self.models for card in model.registry.cards()]

    def manifest(self, used: ModelEntry | None = None) -> Manifest:
        """Describes the models. It has the adapter `used` even if that has been unloaded."""
        models = [own.registry.manifest(own.tool_call_parser, used) for own in self.models]
        return Manifest(models=models)

    def check_health(self) -> None:
        for engine in self.engines:
            engine.check_health()

    async def reply_to(
        self,
        body: ChatBody | CompletionBody,
        seed_source: str | None = None,
        *,
        size: int = 0,
        form: type[CompletionReply] = CompletionReply,
    ) -> Reply:
        """Prepares the reply to `body` without running it.

        Templates, tokenizing and grammars are slow, so they run in a thread pool. `size` is the
        body's length in bytes: a request queues only behind others of a similar size.
        """
        (engine, _, tool_call_parser), entry = self.find(body.model, "generate")
        engine.check_health()
        engine.model.require_generation()
        if "return_tokens_as_token_ids" not in body.model_fields_set:
            body.return_tokens_as_token_ids = self.options.return_tokens_as_token_ids
        if self.options.force_include_usage:
            body.stream_options = body.stream_options.model_copy(update={"include_usage": True})
        make: Callable[[], Reply]
        if isinstance(body, ChatBody):
            make = partial(ChatReply, engine, body, entry, seed_source, tool_call_parser)
        else:
            make = partial(form, engine, body, entry, seed_source)
        kind: Kind = "tools" if isinstance(body, ChatBody) and body.tools else "prompt"
        size += body.prompt_count * (_PROMPT_BYTES + body.listed_ids)
        kind = "grammar" if body.has_structure else kind
        reply = await self.thread_pools.run(work_kind(engine.model, body, kind), size, make)
        reply.on_submit = self._on_submit
        return reply

    async def count_tokens(self, body: ChatBody, *, size: int = 0) -> int:
        """Returns the length of the prompt that `reply_to` would give the model."""
        model, entry = self.find(body.model, "generate")
        work = partial(count_tokens, model.engine.model, body, entry.adapter)
        return await self.thread_pools.run(work_kind(model.engine.model, body), size, work)

    async def pool(self, body: PoolingBody, *, size: int = 0) -> PoolingReply:
        """Prepares the reply to a request for embeddings or scores, as `reply_to` does."""
        model, entry = self.find(body.model, body.task, "embed")
        model.engine.check_health()
        make = partial(PoolingReply, model.engine, body, entry, self.thread_pools)
        return await self.thread_pools.run("prompt", size + body.count * _PROMPT_BYTES, make)

    def stop_engines(self) -> None:
        for engine in self.engines:
            engine.close()

    def close(self) -> None:
        self.thread_pools.close()
        self.stop_engines()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def work_kind(model: ModelInfo, body: object, otherwise: Kind = "prompt") -> Kind:
    """Chooses the threads that prepare a request, which may have to decode images."""
    decodes = not isinstance(model.images, str) and has_images(getattr(body, "messages", None))
    return "image" if decodes else otherwise


def _served(
    options: ApiOptions, engine: BackgroundEngine, before: ServedModel | None
) -> ServedModel:
    registry = ModelRegistry(engine.input_processor, options.model_names)
    tool_call_parser = options.tool_call_parser_for(engine.model)
    if before:
        registry.take_adapters(before.registry)
    elif not engine.model.pooling:
        parsers = (tool_call_parser or NONE, engine.model.reasoning_parser or NONE)
        logger.info("Chats use --tool-call-parser %s and --reasoning-parser %s.", *parsers)
        for name, path in parse_lora_modules(options.lora_modules).items():
            registry.load(name, path)
        engine.model.grammars.index_vocabulary()  # now, so that hardly any request waits
    return ServedModel(engine, registry, tool_call_parser)
