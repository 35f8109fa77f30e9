"""Checks chat messages, and brings them into the one form that templates are given."""

from collections.abc import Callable, Mapping
from typing import Any

from samebit.errors import InvalidRequestError, brief, did_you_mean

# Templates do not know OpenAI's newer name for the system role, and some drop unknown roles.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_FIELDS = ("role", "content", "name", "reasoning_content")


# Given where a `prompt_embeds` part is and its data, returns the text that stands for it.
Embed = Callable[[str, Any], str]


def clean_messages(messages: object, embed: Embed | None = None) -> list[dict[str, Any]]:
    if not isinstance(messages, list | tuple) or not messages:
        raise _refusal("messages", "a list of at least one message", messages)
    return [_clean(message, f"messages[{index}]", embed) for index, message in enumerate(messages)]


def _clean(message: object, where: str, embed: Embed | None) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _refusal(where, "an object with a role and content", message)
    # Clients send a reply back as they got it, with its nulls and empty lists.
    given = {name: value for name, value in message.items() if value is not None and value != []}
    role = given.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise _refusal(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    for name, value in given.items():
        if name not in _FIELDS:
            hint = did_you_mean(str(name), _FIELDS)
            raise InvalidRequestError(
                f"{where} has the unsupported field {brief(name)}.{hint}", where
            )
        if name != "content" and not isinstance(value, str):
            raise _refusal(f"{where}.{name}", "a string", value)
    content = given.get("content", "" if role == "assistant" else message.get("content"))
    return given | {"role": _ROLES[role], "content": _text_of(content, f"{where}.content", embed)}


def _text_of(content: object, where: str, embed: Embed | None) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _refusal(where, "a string or a list of text parts", content)
    return "\n".join(
        _text_of_part(part, f"{where}[{index}]", embed) for index, part in enumerate(content)
    )


def _text_of_part(part: object, where: str, embed: Embed | None) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise _refusal(where, "a text part", part)
    if (kind := part.get("type")) != "text" and not (embed and kind == "prompt_embeds"):
        raise _refusal(f"{where}.type", "text or prompt_embeds", kind)
    fields = ("type", "text" if kind == "text" else "data")
    if extra := [name for name in part if name not in fields and part[name] is not None]:
        raise InvalidRequestError(f"{where} has the unsupported field {brief(extra[0])}.", where)
    if embed and kind == "prompt_embeds":
        return embed(f"{where}.data", part.get("data"))
    if not isinstance(text := part.get("text"), str):
        raise _refusal(f"{where}.text", "a string", text)
    return text


def _refusal(where: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{where} must be {expected}, not {brief(value)}.", where)
