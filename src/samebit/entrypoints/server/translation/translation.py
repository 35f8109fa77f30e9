"""Answers a translated request, for the server, batch files and verification alike."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Generic, TypeVar

from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.translation.body import TranslatedBody, TranslatedChat
from samebit.entrypoints.server.translation.encoder import Encoder
from samebit.errors import InvalidRequestError

_Body = TypeVar("_Body", bound=TranslatedBody)
_Encoder = TypeVar("_Encoder", bound=Encoder)


class Translation(ABC, Generic[_Body, _Encoder]):
    """A request and the chat that it stands for. Making one for a long request takes a while."""

    route: ClassVar[str]

    def __init__(self, body: _Body) -> None:
        self.body = body
        with self.own_errors():
            self.chat = self._to_chat()

    async def prepare(self, api: Api, seed_source: str | None = None, *, size: int = 0) -> _Encoder:
        """Prepares the reply without running it. The arguments are those of `Api.reply_to`."""
        with self.own_errors():
            return self.encoder_of(await api.reply_to(self.chat, seed_source, size=size))

    def encoder_of(self, reply: Reply) -> _Encoder:
        """Returns the encoder for a reply to `chat`."""
        assert isinstance(reply, ChatReply)
        return self._encoder(reply)

    @contextmanager
    def own_errors(self) -> Iterator[None]:
        """Rewords an error about the chat as one about the request."""
        try:
            yield
        except InvalidRequestError as error:
            raise self._reworded(error) from None

    @abstractmethod
    def _to_chat(self) -> TranslatedChat: ...

    @abstractmethod
    def _encoder(self, reply: ChatReply) -> _Encoder: ...

    def _reworded(self, error: InvalidRequestError) -> InvalidRequestError:
        message, spellings = str(error), self.body.spellings
        for theirs, ours in spellings.items():
            if "_" in theirs:  # a name that is also a word may stand for itself
                message = message.replace(theirs, ours)
        return type(error)(message, spellings.get(error.param or "", error.param))
