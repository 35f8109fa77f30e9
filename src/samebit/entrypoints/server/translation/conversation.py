"""Builds a chat's messages and tools from the pieces in which another protocol gives them."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from samebit.cancellation import check_cancelled
from samebit.entrypoints.server.limits import MAX_MESSAGES
from samebit.entrypoints.server.translation.fields import Json
from samebit.errors import InvalidRequestError
from samebit.processing.chat.messages import MAX_PARTS, PlacedUrl

_PACKED = "samebit:"


def pack_reasoning(text: str) -> str:
    """Returns reasoning as the opaque string that a client sends back. It is not encrypted."""
    return _PACKED + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str | None:
    """Reverses `pack_reasoning`. Returns None for what another service made."""
    if packed.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(_PACKED), validate=True).decode()
    return None


def image_part(where: str, url: str, detail: str | None = None) -> Json:
    """Returns a chat's image, which can stand among the texts of a user or a tool."""
    (placed := PlacedUrl(url)).where = where
    return {"type": "image_url", "image_url": {"url": placed, "detail": detail}}


def function_tool(name: str, description: object, parameters: object, strict: object) -> Json:
    """Returns a chat's tool. Templates print its keys in order, and this one is the usual."""
    given = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {k: x for k, x in given.items() if x is not None}}


@dataclass
class _Reply:
    """An assistant's turn. Each of its parts is a list of the texts that make it up."""

    reasoning: list[str] = field(default_factory=list)
    parts: list[list[str]] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    ends_in_text: bool = False

    def as_message(self) -> Json:
        message = {"role": "assistant", "content": ["".join(part) for part in self.parts]}
        others = {"reasoning": "".join(self.reasoning), "tool_calls": self.calls}
        return message | {name: value for name, value in others.items() if value}


class Conversation:
    """Collects a chat. The reasoning, text and calls of one turn become one assistant message."""

    def __init__(self, field: str) -> None:
        self._field = field  # of the request, for errors
        self._messages: list[Json | _Reply] = []
        self._pieces = 0

    def messages(self) -> list[Json]:
        return [x.as_message() if isinstance(x, _Reply) else x for x in self._messages]

    def count(self, pieces: int) -> None:
        """Counts items, blocks or parts towards their limit. Call it before reading them."""
        check_cancelled()
        self._pieces += pieces
        self._check_limit(self._pieces, MAX_PARTS, "items, blocks and parts")

    def add(self, role: str, texts: Sequence[str | Json], *, joins: bool = False) -> None:
        """Adds a user or system message. If it `joins`, it may extend one of the same role."""
        last = self._messages[-1] if self._messages else None
        if joins and isinstance(last, dict) and last["role"] == role:
            last["content"] += texts
        else:
            self._append({"role": role, "content": [*texts]})

    def add_result(self, call_id: str, texts: Sequence[str | Json]) -> None:
        self._append({"role": "tool", "tool_call_id": call_id, "content": [*texts]})

    def add_reasoning(self, text: str) -> None:
        self._reply().reasoning.append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        function = {"name": name, "arguments": arguments}
        self._reply().calls.append({"id": call_id, "type": "function", "function": function})

    def add_text(self, texts: Sequence[str], *, joins: bool = False) -> None:
        """Adds the assistant's text. Straight after other text it is a new turn, unless it `joins`.

        After a call or reasoning it continues the text before them, as the model wrote it.
        """
        last = self._messages[-1] if self._messages else None
        follows_text = isinstance(last, _Reply) and last.ends_in_text
        if follows_text and not joins:
            self._append(_Reply())
        reply, parts = self._reply(), [[text] for text in texts]
        if reply.parts and parts and not follows_text:
            reply.parts[-1] += parts.pop(0)
        reply.parts += parts
        reply.ends_in_text = True

    def _reply(self) -> _Reply:
        """Returns the assistant's open turn, for the caller to add to."""
        if not (self._messages and isinstance(reply := self._messages[-1], _Reply)):
            self._append(reply := _Reply())
        reply.ends_in_text = False
        return reply

    def _append(self, message: Json | _Reply) -> None:
        self._messages.append(message)
        self._check_limit(len(self._messages), MAX_MESSAGES, "messages")

    def _check_limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            message = f"{self._field} comes to more than {limit} {what}, which is the limit."
            raise InvalidRequestError(message, self._field)
