"""Translates the input items of a Responses request to a chat's messages."""

from typing import Any

from samebit.entrypoints.server.openai.responses.tools import custom_arguments, flat_name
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

# The key of each kind of part that holds its text.
_TEXT_KEYS = {
    **dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "text": "text",
    "refusal": "refusal",
}
_LABELS = "type id status"
_REMEDY = "Send messages, reasoning, and function or custom calls with their outputs, in full."


class ItemReader:
    """Reads one request's conversation: its instructions, any stored items, and then its own."""

    def __init__(self, instructions: str | None) -> None:
        self.chat = Conversation("input")
        if instructions:
            self.chat.add("system", [instructions])

    def read(self, items: list[Any], field: str) -> None:
        self.chat.count(len(items))
        for item, where in each(items, field):
            match kind := type_of(item, where, "message"):
                case "message":
                    self._message(item, where)
                case "reasoning":
                    self._reasoning(item, where)
                case "function_call" | "custom_tool_call":
                    self._call(item, where, is_custom=kind == "custom_tool_call")
                case "function_call_output" | "custom_tool_call_output":
                    self._output(item, where)
                case _:
                    raise unsupported(where, kind, _REMEDY)

    def _message(self, item: Json, where: str) -> None:
        message = read(item, where, {"role": str, "content": str | list}, inert=f"{_LABELS} phase")
        role = one_of(message["role"], f"{where}.role", "user", "assistant", "system", "developer")
        texts = self._texts(message["content"], f"{where}.content", has_images=role != "assistant")
        if role == "assistant":
            self.chat.add_text(texts)
        else:
            self.chat.add(role, texts)

    def _reasoning(self, item: Json, where: str) -> None:
        optional = {"content": list, "summary": list, "encrypted_content": str}
        given = read(item, where, {}, optional, _LABELS)
        if given.get("content") or not given.get("encrypted_content"):
            key = "content" if given.get("content") else "summary"
            self.chat.add_reasoning("\n\n".join(self._texts(given.get(key, ""), f"{where}.{key}")))
        elif (text := unpack_reasoning(given["encrypted_content"])) is not None:
            self.chat.add_reasoning(text)
        else:
            message = f"{where}.encrypted_content is from another service. Leave the item out."
            raise InvalidRequestError(message, where)

    def _call(self, item: Json, where: str, *, is_custom: bool) -> None:
        required = {"call_id": str, "name": str, "input" if is_custom else "arguments": str}
        call = read(item, where, required, {"namespace": str}, f"{_LABELS} caller parsed_arguments")
        arguments = custom_arguments(call["input"]) if is_custom else call["arguments"]
        name = flat_name(call["name"], call.get("namespace"))
        self.chat.add_call(call["call_id"], name, arguments)

    def _output(self, item: Json, where: str) -> None:
        required: Json = {"call_id": str, "output": str | list}
        result = read(item, where, required, inert=f"{_LABELS} caller name namespace")
        self.chat.add_result(
            result["call_id"], self._texts(result["output"], f"{where}.output", has_images=True)
        )

    def _texts(
        self, content: str | list[Any], where: str, *, has_images: bool = False
    ) -> list[Any]:
        if isinstance(content, str):
            return [content]
        self.chat.count(len(content))
        parts = each(content, where)
        return [(_part if has_images else _text)(part, place) for part, place in parts] or [""]


def _part(part: object, where: str) -> str | Json:
    if type_of(part, where) != "input_image":
        return _text(part, where)
    given = read(part, where, {}, {"image_url": str, "file_id": str, "detail": str}, "type")
    if "image_url" not in given:
        raise InvalidRequestError(f"{where} needs an image_url, since no files are stored.", where)
    return image_part(where, given["image_url"], given.get("detail"))


def _text(part: object, where: str) -> str:
    if not (key := _TEXT_KEYS.get(kind := type_of(part, where))):
        raise unsupported(where, kind, "samebit reads text, and images from users and tools.")
    return str(read(part, where, {key: str}, inert="type annotations logprobs parsed")[key])
