"""Translates a Messages request's system prompt and content blocks to a chat's messages."""

import json
from collections.abc import Iterator
from typing import Any

from samebit.entrypoints.server.anthropic.tools import Tools
from samebit.entrypoints.server.translation.conversation import (
    Conversation,
    image_part,
    unpack_reasoning,
)
from samebit.entrypoints.server.translation.fields import (
    Json,
    each,
    one_of,
    read,
    type_of,
    unsupported,
)
from samebit.errors import InvalidRequestError
from samebit.processing.chat.messages import refusal

# Claude Code starts its system prompt with this, and a value that would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header:"
_ERROR = "Error: "  # a chat has no field for a result that is one
_TEXT_ONLY = (
    "samebit reads text, thinking, tool calls, their results, and the images of users and tools."
)


class BlockReader:
    """Reads one request's conversation. Consecutive messages of a role are one turn."""

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._chat = Conversation("messages")

    def read(self, system: object, messages: list[Json]) -> list[Json]:
        """Returns the chat's messages."""
        blocks = self._blocks([] if system == "" else system, "system")
        texts = (_text(block, where) for block, where in blocks)
        if kept := [*filter(None, map(_without_billing_header, texts))]:
            self._chat.add("system", kept)
        last_user = max((i for i, x in enumerate(messages) if x.get("role") == "user"), default=0)
        for index, (value, where) in enumerate(each(messages, "messages")):
            if value.get("role") == "system":
                self._system_message(value, where, precedes_user=index < last_user)
                continue
            message = read(value, where, {"role": str, "content": str | list})
            role = one_of(message["role"], f"{where}.role", "user", "assistant", "system")
            add = self._user_block if role == "user" else self._assistant_block
            for block, place in self._blocks(message["content"] or "", f"{where}.content"):
                add(block, place)
        return self._chat.messages()

    def _blocks(self, content: object, where: str) -> Iterator[tuple[Any, str]]:
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if not isinstance(blocks, list):
            raise refusal(where, "a string or a list of blocks", content)
        self._chat.count(len(blocks))
        return each(blocks, where)

    def _system_message(self, value: Json, where: str, *, precedes_user: bool) -> None:
        optional: Json = {"content": str | list, "clear_at": str, "output_config": dict}
        message = read(value, where, {"role": str}, optional)
        if message.get("output_config"):
            text = f"{where}.output_config is not supported. Give it in the request itself."
            raise InvalidRequestError(text, where)
        texts = [
            self._tools.change(block, place)
            if type_of(block, place) in ("tool_addition", "tool_removal")
            else _text(block, place)
            for block, place in self._blocks(message.get("content", []), f"{where}.content")
        ]
        clear_at = one_of(
            message.get("clear_at"), f"{where}.clear_at", "never", "next_user_message"
        )
        if any(texts) and (clear_at == "never" or not precedes_user):
            self._chat.add("system", texts)

    def _user_block(self, block: Json, where: str) -> None:
        if type_of(block, where) != "tool_result":
            self._chat.add("user", [_text_or_image(block, where)], joins=True)
            return
        optional: Json = {"content": str | list, "is_error": bool, "status": str}
        result = read(block, where, {"tool_use_id": str}, optional, "type cache_control")
        texts = [
            self._result_text(part, place)
            for part, place in self._blocks(result.get("content") or "", f"{where}.content")
        ]
        status = one_of(result.get("status"), f"{where}.status", "completed", "failed")
        if result.get("is_error") or status == "failed":
            texts[:1] = [_ERROR + texts[0]] if isinstance(texts[0], str) else [_ERROR, texts[0]]
        self._chat.add_result(result["tool_use_id"], texts)

    def _result_text(self, block: Json, where: str) -> str | Json:
        if type_of(block, where) != "tool_reference":
            return _text_or_image(block, where)
        name = read(block, where, {"tool_name": str}, inert="type cache_control")["tool_name"]
        return self._tools.load(name, where)

    def _assistant_block(self, block: Json, where: str) -> None:
        if (kind := type_of(block, where)) == "tool_use":
            required = {"id": str, "name": str, "input": dict}
            call = read(block, where, required, inert="type cache_control caller")
            arguments = json.dumps(call["input"], ensure_ascii=False)
            self._chat.add_call(call["id"], call["name"], arguments)
        elif kind == "thinking":
            self._chat.add_reasoning(_thinking(block, where))
        else:
            self._chat.add_text([_text(block, where)], joins=True)


def _text_or_image(block: Json, where: str) -> str | Json:
    if type_of(block, where) != "image":
        return _text(block, where)
    source = read(block, where, {"source": dict}, inert="type cache_control")["source"]
    if (kind := type_of(source, where := f"{where}.source")) == "url":
        return image_part(where, read(source, where, {"url": str}, inert="type")["url"])
    if kind != "base64":
        raise unsupported(where, kind, "Give the image as base64, or by its url.")
    return image_part(
        where, "data:;base64," + read(source, where, {"data": str}, inert="type media_type")["data"]
    )


def _text(block: Json, where: str) -> str:
    if (kind := type_of(block, where)) != "text":
        raise unsupported(where, kind, _TEXT_ONLY)
    inert = "type cache_control citations parsed_output"
    return str(read(block, where, {"text": str}, inert=inert)["text"])


def _thinking(block: Json, where: str) -> str:
    """Returns a block's reasoning, which is in its signature if its display was omitted."""
    given = read(block, where, {"thinking": str}, {"signature": str}, "type cache_control")
    if given["thinking"] or not given.get("signature"):
        return str(given["thinking"])
    if (reasoning := unpack_reasoning(given["signature"])) is None:
        message = f"{where}: Invalid `signature` in `thinking` block. Another service made it."
        raise InvalidRequestError(f"{message} Leave the block out.", where)
    return reasoning


def _without_billing_header(text: str) -> str:
    return text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text
