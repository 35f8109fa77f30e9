"""Validates chat messages, and normalises the spellings that different clients use."""

import json
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from samebit.errors import InvalidRequestError, brief, did_you_mean
from samebit.policy.requests import MESSAGE
from samebit.policy.screening import Problem, Screen, log_ignored, log_once, refuse, typos
from samebit.processing.tokenization.tokenizer import MAX_TEXT_BYTES

# Templates do not know OpenAI's newer name for the system role, and some drop unknown roles.
_ROLES = {"developer": "system", **{role: role for role in ("system", "user", "assistant", "tool")}}
_FIELDS = {
    **dict.fromkeys(("role", "name", "reasoning", "reasoning_content", "tool_call_id"), str),
    "refusal": str,
    "content": object,
    "tool_calls": list | tuple,
}
# Fields that a client derives from a reply and sends back with it. They add nothing to the prompt.
_DERIVED = ("parsed", "parsed_arguments", "index", "provider_specific_fields", "annotations")
_CACHE_HINT = "cache_control"  # every prefix is cached without it
# The key of each kind of part that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}

MAX_PARTS = 2**16  # content parts and past tool calls, over all messages
_MAX_NAMED_NOTES = 4  # of one object
MAX_ARGUMENT_VALUES = 2**19  # parsing takes some 100 bytes for each

Message = dict[str, Any]  # after `clean_messages`, its content is a list of at least one string
# Takes a `prompt_embeds` part's place and data, and returns the placeholder text for it.
Embed = Callable[[str, Any], str]
# Stands for an image among a message's texts. No caller can know it.
IMAGE = secrets.token_hex(16)
_IMAGE_KINDS = ("image_url", "input_image", "image_pil", "image")
_SCALING = {"min_pixels", "max_pixels", "resized_height", "resized_width"}  # as in Qwen's examples


class PlacedUrl(str):
    """An image's URL in a chat that was translated, with its place in the original request."""

    where: str


class PartReaders(NamedTuple):
    """What takes the parts that are not text. Without its reader, such a part is refused."""

    embed: Embed | None = None
    image: Callable[[str, object], None] | None = None  # takes its place, and a URL or a picture


def clean_messages(messages: object, readers: PartReaders = PartReaders()) -> list[Message]:  # noqa: B008
    if not isinstance(messages, list | tuple) or not messages:
        raise refusal("messages", "a list of at least one message", messages)
    fields = (
        m.get(f) for m in messages if isinstance(m, Mapping) for f in ("content", "tool_calls")
    )
    parts = sum(len(field) for field in fields if isinstance(field, list | tuple))
    _check_size("parts and tool calls", parts, MAX_PARTS)
    chat = [_clean(message, f"messages[{i}]", readers) for i, message in enumerate(messages)]
    functions = [call["function"] for message in chat for call in message.get("tool_calls", ())]
    arguments = [text for f in functions if isinstance(text := f["arguments"], str)]
    texts = [*arguments, *(text for message in chat for text in message["content"])]
    _check_size("characters", sum(map(len, texts)), MAX_TEXT_BYTES)
    values = sum(text.count(mark) for text in arguments for mark in "[{,")
    _check_size("brackets and commas in its calls' arguments", values, MAX_ARGUMENT_VALUES)
    # Templates want arguments as an object. Those of a call that was cut off stay text.
    for function in functions:
        if isinstance(function["arguments"], str):
            with suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(function["arguments"])
    return chat


def has_images(messages: object) -> bool:
    """Looks at messages that have not been validated."""
    chat = messages if isinstance(messages, list) else ()
    contents = (message.get("content") for message in chat if isinstance(message, dict))
    parts = (part for own in contents if isinstance(own, list) for part in own)
    return any(isinstance(part, dict) and part.get("type") in _IMAGE_KINDS for part in parts)


def _check_size(what: str, count: int, limit: int) -> None:
    if count > limit:
        message = f"messages has {count} {what}, and the limit is {limit}."
        raise InvalidRequestError(message, "messages")


def notes_on(message: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a client's own keys on a message that `clean_messages` has accepted."""
    return {name: x for name, x in _given(message, _FIELDS).items() if name not in _FIELDS}


def _given(value: Mapping[str, Any], kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Clients send a reply back as they got it, with its nulls and empty lists."""
    return {
        name: field
        for name, field in value.items()
        if name not in (*_DERIVED, _CACHE_HINT)
        and field not in ((None, []) if name in kinds else (None, [], ""))
    }


def _without_notes(value: object, where: str, kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Like `only_fields`, for an object to which a client may add keys of its own."""
    if not isinstance(value, Mapping) or value.keys() <= kinds.keys():
        return only_fields(value, where, kinds)

    def error(message: str, _: str | None) -> InvalidRequestError:
        return InvalidRequestError(f"In {where}: {message}", where)

    others = {name: x for name, x in _given(value, kinds).items() if name not in kinds}
    Screen("key", MESSAGE, error).check({name: others[name] for name in MESSAGE if name in others})
    notes = tuple(islice((name for name in others if name not in MESSAGE), _MAX_NAMED_NOTES))
    refuse(_typos(notes, tuple(name for name in kinds if name not in value)), error)
    if notes and "content" in kinds and value.keys().isdisjoint(("content", "tool_calls")):
        raise error(f"It has no content, and {brief([*notes])} would not reach the model.", None)
    log_ignored("message key", notes, "It is not part of the prompt.")
    return only_fields({name: value[name] for name in value if name in kinds}, where, kinds)


@lru_cache(maxsize=1)  # most often, each message of a chat has the same notes
def _typos(notes: tuple[str, ...], known: tuple[str, ...]) -> list[Problem]:
    return typos("key", notes, known)


def only_fields(value: object, where: str, kinds: Mapping[str, Any]) -> dict[str, Any]:
    """Returns an object's non-empty fields. Refuses an unknown field or a wrong type."""
    if not isinstance(value, Mapping):
        raise refusal(where, "an object", value)
    given = _given(value, kinds)
    for name, field in given.items():
        if name not in kinds:
            message = f"{where} has the unsupported field {brief(name)}."
            raise InvalidRequestError(message + did_you_mean(str(name), kinds), where)
        if not isinstance(field, kinds[name]):
            nouns = {str: "a string", bool: "true or false", list | tuple: "a list"}
            raise refusal(f"{where}.{name}", nouns.get(kinds[name], "an object"), field)
    return given


def _clean(message: Any, where: str, readers: PartReaders) -> Message:
    given = _without_notes(message, where, _FIELDS)
    if (role := given.get("role")) not in _ROLES:
        raise refusal(f"{where}.role", f"one of {', '.join(_ROLES)}", role)
    if reasoning := given.get("reasoning") or given.get("reasoning_content"):
        if given.get("reasoning_content") not in (None, "", reasoning):
            raise InvalidRequestError(f"In {where}, reasoning and reasoning_content differ.", where)
        given |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := given.get("tool_calls"):
        if role != "assistant":
            raise refusal(f"{where}.role", "assistant where there are tool_calls", role)
        given["tool_calls"] = [_call(c, f"{where}.tool_calls[{i}]") for i, c in enumerate(calls)]
    content = given.get("content", "" if role in ("assistant", "tool") else message.get("content"))
    texts = _texts_of(content, f"{where}.content", readers)
    if refused := given.pop("refusal", None):
        texts = [*filter(None, texts), refused]
    return given | {"role": _ROLES[role], "content": texts}


def _call(call: object, where: str) -> dict[str, Any]:
    given = _without_notes(call, where, {"id": str, "type": str, "function": Mapping})
    if given.setdefault("type", "function") != "function":
        raise refusal(f"{where}.type", "function", given["type"])
    where += ".function"
    function = only_fields(given.get("function"), where, {"name": str, "arguments": str | dict})
    if not function.get("name"):
        raise refusal(f"{where}.name", "a name", function.get("name"))
    arguments = function.get("arguments") or {}
    return given | {"function": {"name": function["name"], "arguments": arguments}}


def _texts_of(content: object, where: str, readers: PartReaders) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list | tuple):
        raise refusal(where, "a string or a list of text parts", content)
    return [_text_of_part(part, f"{where}[{i}]", readers) for i, part in enumerate(content)] or [""]


def _text_of_part(part: object, where: str, readers: PartReaders) -> str:
    if isinstance(part, str):
        return part
    if not isinstance(part, Mapping):
        raise refusal(where, "a text part", part)
    (embed, take_image), kind = readers, part.get("type")
    if take_image and kind in _IMAGE_KINDS:
        image = _image_of(part, where)
        take_image(image.where if isinstance(image, PlacedUrl) else where, image)
        return IMAGE
    if kind not in list(_TEXT_KEYS) and not (embed and kind == "prompt_embeds"):
        raise refusal(f"{where}.type", "text, image_url or prompt_embeds", kind)
    payload = _TEXT_KEYS.get(str(kind), "data")
    _without_notes({**part, payload: None}, where, {"type": str, "id": str, payload: object})
    if embed and kind == "prompt_embeds":
        return embed(f"{where}.data", part.get("data"))
    if not isinstance(text := part.get(payload), str):
        raise refusal(f"{where}.{payload}", "a string", text)
    return text


def _image_of(part: Mapping[str, Any], where: str) -> object:
    """vLLM's `uuid` would stand for the image in caches. Here only its pixels do."""
    key = "image_url" if part["type"] == "input_image" else part["type"]
    key = "url" if key == "image" and "url" in part else key  # as transformers has it
    if scaling := sorted(part.keys() & _SCALING):
        message = f"{where} has {scaling[0]}. Give that in mm_processor_kwargs, for all images."
        raise InvalidRequestError(message, where)
    labels = dict.fromkeys(("type", "id", "uuid", "detail"), str)
    _without_notes({**part, key: None}, where, labels | {key: object})
    image, detail = part.get(key), part.get("detail")
    if key == "image_url" and isinstance(image, Mapping):
        given = only_fields(
            image, f"{where}.{key}", dict.fromkeys(("url", "detail", "format", "mime_type"), str)
        )
        image, detail = given.get("url"), given.get("detail", detail)
    if image is None or (key == "image_url" and not isinstance(image, str)):
        raise refusal(
            f"{where}.{key}", "an object with a url" if key == "image_url" else "an image", image
        )
    if detail == "low":
        log_once("An image's detail changes nothing. Use mm_processor_kwargs for fewer tokens.")
    return image


def refusal(where: str, expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(f"{where} must be {expected}, not {brief(value)}.", where)
