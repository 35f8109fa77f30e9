"""Probes which extensions of OpenAI's API a server accepts, and builds its request bodies."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from samebit.commands.audit.answers import Answer, read_answers
from samebit.commands.audit.connection import Call, Connection, RefusedError
from samebit.commands.audit.grading import passes_over_likeliest
from samebit.commands.audit.requests import AuditRequest
from samebit.commands.client.failures import remote_errors
from samebit.commands.client.streams import Json
from samebit.errors import RemoteError

NUM_LOGPROBS = 5  # the most that every server allows

_HELLO = AuditRequest.chat("Hello").replace(max_tokens=1)
_REPETITIVE = AuditRequest.chat("Write ten short sentences about the sea, and what is in the sea.")


class NoGenerationError(RemoteError):
    """The model refuses both chats and completions."""


@dataclass(frozen=True)
class Target:
    """A generating model under audit, with the features that it was found to support."""

    connection: Connection
    model: str
    card: Json  # its entry in /v1/models
    fingerprint: str | None = None
    has_chat: bool = False
    takes_logprobs: bool = False
    takes_salts: bool = False
    promises_salts: bool = False  # its schema lists cache_salt; many ignore unknown fields
    penalises: bool = False  # a default penalty makes greedy answers skip the likeliest token

    @classmethod
    def probe(cls, connection: Connection, model: str, card: Json) -> Self:
        """Detects the server's features with a few small requests."""
        with remote_errors(connection.url):
            target = cls(connection, model, card, has_chat=True)
            try:
                reply = connection.fetch(target._call(_HELLO, ""))
            except RefusedError as refusal:
                if not (target := replace(target, has_chat=False))._takes_hello():
                    raise NoGenerationError(str(refusal)) from refusal
                reply = connection.fetch(target._call(_HELLO, ""))
        fingerprint = reply.get("system_fingerprint")
        target = replace(target, fingerprint=fingerprint if isinstance(fingerprint, str) else None)
        for wider in ({"takes_logprobs": True}, {"takes_salts": True}):
            if (candidate := replace(target, **wider))._takes_hello():  # type: ignore[arg-type]
                target = candidate
        ((answer, *_),) = target._send([_REPETITIVE.replace(max_tokens=48)], "")
        return replace(
            target,
            promises_salts=target.takes_salts and "cache_salt" in _schema_of(connection),
            penalises=passes_over_likeliest(answer),
        )

    @property
    def owner(self) -> object:
        return self.card.get("owned_by")

    def send(self, requests: Sequence[AuditRequest], salt: str) -> list[list[Answer]]:
        """Sends requests concurrently. `salt` separates their cache entries from other trials'.

        If the server offers no way to start with a cold cache, each prompt is sent once beforehand.
        Requests that are compared then find the cache in the same state.
        """
        if not self.promises_salts and self.owner != "llamacpp":
            for request in requests:
                if request.cache is None:
                    self._send(
                        [request.replace(max_tokens=1, n=None, stream=False, echo=False)], salt
                    )
        return self._send(requests, salt)

    def _send(self, requests: Sequence[AuditRequest], salt: str) -> list[list[Answer]]:
        replies = self.connection.fetch_all([self._call(request, salt) for request in requests])
        with remote_errors(self.connection.url):
            return [read_answers(reply) for reply in replies]

    def _takes_hello(self) -> bool:
        try:
            self._send([_HELLO], "")
        except RefusedError:
            return False
        return True

    def _call(self, request: AuditRequest, salt: str) -> Call:
        always, given = (
            {"max_tokens", "temperature", "top_p"},
            {"seed", "n", "stop", "stream", "echo"},
        )
        body = {"model": self.model} | request.model_dump(include=always)
        body |= request.model_dump(include=given, exclude_defaults=True)
        if self.takes_salts:
            body["cache_salt"] = request.salt(salt)
        if self.owner == "llamacpp":
            body["cache_prompt"] = request.cache is not None
        is_optional = bool(request is _HELLO or request.n or request.echo or not request.messages)
        if request.messages and self.has_chat:
            body |= {"logprobs": True, "top_logprobs": NUM_LOGPROBS} if self.takes_logprobs else {}
            body["messages"] = request.chat_messages()
            return Call("/v1/chat/completions", body, is_optional or bool(request.picture))
        body |= {"logprobs": NUM_LOGPROBS} if self.takes_logprobs else {}
        if request.embeddings:
            return Call(
                "/v1/completions", body | {"prompt_embeds": request.embeddings.payload()}, True
            )
        return Call("/v1/completions", body | {"prompt": request.plain_prompt}, is_optional)


def _schema_of(connection: Connection) -> str:
    try:
        return json.dumps(connection.fetch(Call("/openapi.json")))
    except RemoteError:  # a gateway may block the route with any kind of error
        return ""
