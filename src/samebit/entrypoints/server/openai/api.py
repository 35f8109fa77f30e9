"""The OpenAI API without HTTP, shared by the server, batch files and verification."""

import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Self

from samebit.engine.args import EngineArgs
from samebit.entrypoints.launch import open_engine
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.completions import CompletionReply
from samebit.entrypoints.server.openai.model_registry import ModelRegistry, parse_lora_modules
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody
from samebit.entrypoints.server.openai.tokenization import count_tokens
from samebit.entrypoints.server.options import ApiOptions
from samebit.entrypoints.server.thread_pools import Kind, ThreadPools
from samebit.errors import ConfigError
from samebit.processing.replies.selection import AUTO, NONE

logger = logging.getLogger(__name__)

_PROMPT_BYTES = 256  # the fixed cost of preparing a prompt, as an equivalent length of text


class Api:
    """Owns an engine and its model names, and turns validated request bodies into replies."""

    def __init__(self, args: EngineArgs, options: ApiOptions) -> None:
        adapters = parse_lora_modules(options.lora_modules)
        if adapters and not args.enable_lora:
            raise ConfigError("--lora-modules needs --enable-lora.")
        self.engine = open_engine(replace(args, reasoning_parser=args.reasoning_parser or AUTO))
        self.options = options
        self.thread_pools = ThreadPools()
        try:
            self.tool_call_parser = options.tool_call_parser_for(self.engine.model)
            parsers = (self.tool_call_parser or NONE, self.engine.model.reasoning_parser or NONE)
            logger.info("Chats use --tool-call-parser %s and --reasoning-parser %s.", *parsers)
            self.registry = ModelRegistry(
                self.engine.input_processor, options.model_names or [str(args.model)]
            )
            for name, path in adapters.items():
                self.registry.load(name, path)
            with suppress(ValueError):  # a request that uses a grammar will get this error
                self.engine.model.grammars.index_vocabulary()  # now, so that no request waits
        except BaseException:
            self.close()
            raise

    async def reply_to(
        self, body: ChatBody | CompletionBody, seed_source: str | None = None, *, size: int = 0
    ) -> Reply:
        """Prepares the reply to `body` without running it.

        Templates, tokenizing and grammars are slow, so they run in a thread pool. `size` is the
        body's length in bytes: a request queues only behind others of a similar size.
        """
        self.engine.check_health()
        entry = self.registry.find(body.model)
        if "return_tokens_as_token_ids" not in body.model_fields_set:
            body.return_tokens_as_token_ids = self.options.return_tokens_as_token_ids
        if self.options.force_include_usage:
            body.stream_options = body.stream_options.model_copy(update={"include_usage": True})
        make: Callable[[], Reply]
        if isinstance(body, ChatBody):
            make = partial(ChatReply, self.engine, body, entry, seed_source, self.tool_call_parser)
        else:
            make = partial(CompletionReply, self.engine, body, entry, seed_source)
        kind: Kind = "tools" if isinstance(body, ChatBody) and body.tools else "prompt"
        size += body.prompt_count * (_PROMPT_BYTES + body.listed_ids)
        return await self.thread_pools.run("grammar" if body.has_structure else kind, size, make)

    async def count_tokens(self, body: ChatBody, *, size: int = 0) -> int:
        """Returns the length of the prompt that `reply_to` would give the model."""
        adapter = self.registry.find(body.model).adapter
        work = partial(count_tokens, self.engine.model, body, adapter)
        return await self.thread_pools.run("prompt", size, work)

    def close(self) -> None:
        self.thread_pools.close()
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
