"""The base of the encoders, which turn a chat's events into a protocol's stream or whole reply."""

import asyncio
import time
import uuid
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from samebit.entrypoints.server.budgets import Lease, unlimited_lease
from samebit.entrypoints.server.encoding import as_data, lazy_list
from samebit.entrypoints.server.errors import Failure, failure_of
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.chat_events import (
    CallStart,
    ChatEvent,
    Delta,
    Finished,
    Token,
)
from samebit.entrypoints.server.openai.reply import Keep
from samebit.entrypoints.server.translation.fields import Json
from samebit.errors import SamebitError

KEEP_ALIVE_SECONDS = 10.0  # a silent stream gets an event after at most twice this long


@dataclass
class Block:
    """A run of reasoning or of text, or one tool call."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call: CallStart | None = None
    texts: list[str] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """The reasoning or text so far, or the call's arguments."""
        return "".join(self.texts)


class Encoder(ABC):
    """Runs one chat's reply. It has at least one block, and one is open at a time.

    A whole reply is built from the same blocks as a stream, so they cannot differ.
    """

    id_prefix: ClassVar[str]

    def __init__(self, reply: ChatReply, *, returns_token_ids: bool) -> None:
        self.id = self.id_prefix + uuid.uuid4().hex  # it never enters a prompt
        reply.amend(0, id=self.id)
        self.reply = reply
        self.request = reply.requests[0]
        self.blocks: list[Block] = []
        self.finished: Finished | None = None
        self._returns_token_ids = returns_token_ids
        self._last_event = time.monotonic()

    async def run(self, lease: Lease) -> None:
        """Runs the reply to its end, after which `whole` returns it."""
        async with aclosing(self.reply.events(lease)) as groups:
            async for events, _ in groups:
                deque(self._encode(events), 0)

    async def as_data(self) -> Json:
        """Runs the reply and returns it as plain data, with no memory limit."""
        with unlimited_lease() as lease:
            await self.run(lease)
        return await asyncio.to_thread(lambda: as_data(self.whole()))

    async def stream(
        self, lease: Lease, size: int, before_end: Callable[[], Awaitable[None]] | None = None
    ) -> AsyncGenerator[tuple[Iterable[Json], int]]:
        """Runs the reply, and yields groups of events for `ResponseWriter.send_events`.

        `size` is that of the request, which some events repeat.
        """
        yield self._opening(), size
        try:
            async with aclosing(self.reply.events(lease, KEEP_ALIVE_SECONDS)) as groups:
                async for events, new_bytes in groups:
                    yield self._encode(events), new_bytes
                    if time.monotonic() - self._last_event >= KEEP_ALIVE_SECONDS:
                        self._last_event = time.monotonic()
                        yield [self._keep_alive()], size
            if before_end:
                await before_end()
        except SamebitError as error:  # the status has been sent, so the error becomes an event
            yield self._failure(failure_of(error)), size
        else:
            yield self._closing(), size + lease.held

    async def record(self, keep: Keep | None, size: int) -> None:
        """Gives `keep` the finished reply, with its token ids."""
        assert self.finished
        if keep:
            ids = self.finished.token_ids
            await keep(self.whole() | {"token_ids": lazy_list(ids, len(ids))}, size)

    @property
    def reasoning_tokens(self) -> int:
        return sum(len(block.tokens) for block in self.blocks if block.kind == "reasoning")

    def _token_ids(self) -> Json:
        """Returns the fields that `return_token_ids` adds to a finished reply."""
        if not (self._returns_token_ids and self.finished):
            return {}
        lists = {"prompt_token_ids": self.request.prompt_ids, "token_ids": self.finished.token_ids}
        return {name: lazy_list(ids, len(ids)) for name, ids in lists.items()}

    def _encode(self, events: Iterable[ChatEvent]) -> Iterator[Json]:
        for event in events:
            for encoded in self._apply(event):
                self._last_event = time.monotonic()
                yield encoded

    def _apply(self, event: ChatEvent) -> Iterator[Json]:
        match event:
            case CallStart():
                yield from self._begin(Block(len(self.blocks), "call", event))
            case Delta(kind, text, tokens):
                if not self.blocks or self.blocks[-1].kind != kind:
                    yield from self._begin(Block(len(self.blocks), kind))
                self.blocks[-1].texts.append(text)
                self.blocks[-1].tokens += tokens
                yield from self._block_delta(self.blocks[-1], event)
            case Finished():
                if not self.blocks:
                    yield from self._begin(Block(0, "text"))
                self.finished, self.blocks[-1].is_cut_off = event, event.is_cut_off
                yield from self._block_end(self.blocks[-1])

    def _begin(self, block: Block) -> Iterator[Json]:
        if self.blocks:
            yield from self._block_end(self.blocks[-1])
        self.blocks.append(block)
        yield from self._block_start(block)

    @abstractmethod
    def whole(self) -> Json:
        """Returns the finished reply, for `pieces` to encode once."""

    @abstractmethod
    def _opening(self) -> Iterable[Json]: ...

    @abstractmethod
    def _block_start(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _block_delta(self, block: Block, delta: Delta) -> Iterable[Json]: ...

    @abstractmethod
    def _block_end(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _closing(self) -> Iterable[Json]: ...

    @abstractmethod
    def _keep_alive(self) -> Json:
        """Returns an event that changes nothing. Clients do not count a comment as one."""

    @abstractmethod
    def _failure(self, failure: Failure) -> Iterable[Json]: ...
