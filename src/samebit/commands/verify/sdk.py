"""What the openai SDK does to a chat reply in `.parse()` and in `.get_final_completion()`.

Both add `parsed` to a message and `parsed_arguments` to a call. The second also leaves each call's
`index`, takes `token_ids` and `stop_reason` from a choice's first chunk alone, and in every choice
but the first stores that chunk's logprobs twice.
"""

import json
from contextlib import suppress
from typing import Any

from samebit.commands.client.streams import Json

_CLIENT_OPTIONS = ("extra_body", "extra_headers", "extra_query", "timeout")


def as_posted(arguments: Json) -> Json:
    """Returns the body that an SDK sends for these arguments. A body is returned as it is."""
    body = {name: value for name, value in arguments.items() if name not in _CLIENT_OPTIONS}
    return body | extra if isinstance(extra := arguments.get("extra_body"), dict) else body


def chunks_in(events: list[Any]) -> list[Any]:
    """`.stream()` wraps each chunk in an event, and adds events of its own."""
    wrapped = (own for own in events if isinstance(own, dict) and own.get("type") == "chunk")
    return [event.get("chunk") for event in wrapped] or events


def remove_sdk_fields(reply: Json) -> str | None:
    """Removes the SDK's fields in place. Returns the path of one that is not its text's JSON."""
    unconfirmed = []
    for choice in reply["choices"]:
        if not isinstance(message := choice.get("message"), dict):
            continue
        where, calls = f"choices[{choice['index']}].message", message.get("tool_calls")
        if not is_json_of(message.pop("parsed", None), message.get("content")):
            unconfirmed.append(f"{where}.parsed")
        for index, call in enumerate(calls if isinstance(calls, list) else ()):
            if not (isinstance(call, dict) and isinstance(function := call.get("function"), dict)):
                continue
            if call.get("index") == index:
                del call["index"]
            if not is_json_of(function.pop("parsed_arguments", None), function.get("arguments")):
                unconfirmed.append(f"{where}.tool_calls[{index}].function.parsed_arguments")
    return next(iter(unconfirmed), None)


def may_be_accumulated(reply: Json) -> bool:
    """Whether the choices may hold only their first token ids, going by the usage count."""
    usage, ids = reply.get("usage"), sum(len(choice["token_ids"]) for choice in reply["choices"])
    return not isinstance(usage, dict) or usage.get("completion_tokens") != ids


def as_sent(stored: Json, derived: Json) -> Json:
    """Returns a chat choice without the damage that the SDK does as it accumulates chunks."""
    sent, first = dict(stored), len(stored["token_ids"])
    if first < len(derived["token_ids"]):
        del sent["token_ids"]
        if sent.get("stop_reason") is None:
            sent.pop("stop_reason", None)
    match stored:
        case {"index": index, "logprobs": {"content": list(entries)}} if index:
            first = first or len(entries) - len(derived["token_ids"])  # it has no ids to go by
            is_doubled = entries[:first] == entries[first : 2 * first]
            if first > 0 and is_doubled and len(entries) == first + len(derived["token_ids"]):
                sent["logprobs"] = stored["logprobs"] | {"content": entries[first:]}
    return sent


def is_json_of(parsed: object, text: Any) -> bool:
    if parsed is None:
        return True  # it claims nothing
    with suppress(TypeError, ValueError, RecursionError):
        return _equal(parsed, json.loads(text))
    return False


def _equal(a: Any, b: Any) -> bool:
    """As `==`, but `true` is not 1."""
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_equal(a[key], b[key]) for key in a)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(_equal, a, b))
    return bool(a == b) and isinstance(a, bool) == isinstance(b, bool)
