"""Gives a reply of /v1/responses or /v1/messages the shape in which replies are compared.

It becomes a reply with one choice, which holds the protocol's own output and ending.
"""

import json
from collections import defaultdict
from typing import Any

from samebit.commands.client.streams import Json
from samebit.commands.verify.sdk import is_json_of
from samebit.entrypoints.server.anthropic.encoder import parse_input
from samebit.entrypoints.server.protocols import MESSAGES, RESPONSES
from samebit.errors import InvalidRequestError

_ORIGIN = ("system_fingerprint", "samebit_revision", "seed", "chat_template_date", "image_digests")
STATED = (
    *("role", "instructions", "temperature", "top_p", "max_output_tokens", "parallel_tool_calls"),
)
_CUT_OFF = ("incomplete", "max_tokens", "model_context_window_exceeded")
_PARSED = {"parsed": "text", "parsed_output": "text", "parsed_arguments": "arguments"}
_NEEDED = ("type", "text", "thinking", "name", "namespace", "arguments", "input", "content")


def route_of(response: object) -> str | None:
    """Returns the route of a reply or of a list of its events, if that route is a translation."""
    match response:
        case {"object": "response"} | [{"type": "response.created"}, *_]:
            return RESPONSES
        case {"type": "message"} | [{"type": "message_start"}, *_]:
            return MESSAGES
    return None


def whole(route: str, response: Json | list[Json]) -> Json:
    """Returns the reply itself, or the one that a stream's events add up to."""
    if not isinstance(response, list):
        return response
    try:
        return _last_response(response) if route == RESPONSES else _joined_message(response)
    except (AttributeError, LookupError, TypeError) as error:
        raise InvalidRequestError(f"Its response is not a reply of {route}.") from error


def comparable(route: str, response: Json) -> tuple[Json, str | None]:
    """Returns the reply to compare, and the path of a parsed value that is not its text's JSON."""
    unconfirmed: list[str] = []
    try:
        usage = response.get("usage") or {}
        counts = {"completion_tokens": usage.get("output_tokens")}
        if route == RESPONSES:
            key, ending = "output", ("status", "incomplete_details")
            counts |= {"prompt_tokens": usage.get("input_tokens")}
            counts |= {"total_tokens": usage.get("total_tokens")}
        else:
            key, ending = "content", ("stop_reason", "stop_sequence")
            if "input_tokens" in usage:
                cached = usage.get("cache_read_input_tokens") or 0
                counts["prompt_tokens"] = usage["input_tokens"] + cached
        choice = {
            "index": 0,
            "token_ids": response.get("token_ids") or [],
            key: _outputs(response[key], key, unconfirmed, has_own_ids=route == RESPONSES),
            **{name: response.get(name) for name in ending},
            **{name: response[name] for name in STATED if name in response},
            "output_text": response.get("output_text") or _output_text(response[key]),
            "finish_reason": _finish_reason(response.get(ending[0])),
        }
    except (AttributeError, LookupError, TypeError) as error:
        raise InvalidRequestError(f"Its response is not a reply of {route}.") from error
    origin = {name: response.get(name) for name in (*_ORIGIN, "prompt_token_ids")}
    known = {name: count for name, count in counts.items() if count is not None}
    return origin | {"choices": [choice], "usage": known}, next(iter(unconfirmed), None)


def has_reasoning(choice: Json) -> bool:
    outputs = choice.get("output") or choice.get("content") or ()
    return any(output["type"] in ("reasoning", "thinking") for output in outputs)


def _output_text(items: list[Json]) -> str:
    """The field that OpenAI's JavaScript SDK adds."""
    return "".join(_text_of(item) for item in items if item.get("type") == "message")


def _finish_reason(ending: object) -> str | None:
    return None if ending in (None, "in_progress") else "length" if ending in _CUT_OFF else "stop"


def _outputs(given: list[Json], where: str, unconfirmed: list[str], *, has_own_ids: bool) -> Any:
    """Returns items, blocks or parts without the SDKs' parsed values, and without random ids."""
    outputs = []
    for index, value in enumerate(given):
        output = dict.fromkeys(_NEEDED) | value | ({"id": None} if has_own_ids else {})
        for name, source in _PARSED.items():
            if not is_json_of(output.pop(name, None), output[source]):
                unconfirmed.append(f"{where}[{index}].{name}")
        if isinstance(parts := output["content"], list):
            place = f"{where}[{index}].content"
            output["content"] = _outputs(parts, place, unconfirmed, has_own_ids=False)
        if isinstance(output["input"], dict):  # as text, so that a missing key is a difference
            plain = json.loads(json.dumps(output["input"]), parse_float=_number)
            output["input"] = json.dumps(plain, sort_keys=True, ensure_ascii=False)
        outputs.append(output)
    return outputs


def _number(digits: str) -> int | float:
    """JavaScript writes 1.0 as 1."""
    return int(number) if (number := float(digits)).is_integer() else number


def _refuse_failure(event: Json) -> None:
    if event["type"] in ("error", "response.failed"):
        raise InvalidRequestError("Its stream ends in an error, and has no answer.")


def _last_response(events: list[Json]) -> Json:
    """Returns a stream's final response, once the events before it are seen to say the same."""
    response: Json = {}
    deltas: defaultdict[int, list[str]] = defaultdict(list)
    said: list[tuple[int, str]] = []  # the whole text of an item, each time that an event gives it
    scores: defaultdict[int, list[Json]] = defaultdict(list)
    for event in events:
        _refuse_failure(event)
        response = event.get("response") or response
        if event["type"].endswith(".delta"):
            deltas[event["output_index"]].append(event["delta"])
            scores[event["output_index"]] += event.get("logprobs") or ()
        elif event["type"].endswith(".added") and (start := _text_of(event)):
            deltas[event["output_index"]].append(start)
        elif event["type"].endswith(".done"):
            said.append((event["output_index"], _text_of(event)))
    said += [(index, "".join(texts)) for index, texts in deltas.items()]
    if _finish_reason(response["status"]):
        items = dict(enumerate(response["output"]))
        if any(text != _text_of(items.get(index, {})) for index, text in said) or any(
            _scored(own) != _scored(items[index]["content"][0].get("logprobs") or own)
            for index, own in scores.items()
            if own
        ):
            raise InvalidRequestError("Its events do not add up to its final response.")
    return response


def _scored(entries: list[Json]) -> list[object]:
    return [
        (own["token"], own["logprob"], _scored(own.get("top_logprobs") or [])) for own in entries
    ]


def _text_of(value: Json) -> str:
    value = value.get("item") or value.get("part") or value
    text = value.get("text") or value.get("arguments") or value.get("input")
    return text or "".join(map(_text_of, value.get("content") or ()))


def _joined_message(events: list[Json]) -> Json:
    """Puts a stream together. It passes over the events that the SDK's helper adds."""
    message: Json = {**events[0]["message"]}
    message["content"] = [{**block} for block in message.get("content") or ()]
    deltas: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
    for event in events:
        _refuse_failure(event)
        match event:
            case {"type": "content_block_start", "content_block": block}:
                message["content"].append({**block})
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                key = "partial_json" if "partial_json" in delta else delta["type"][: -len("_delta")]
                deltas[index, key].append(delta[key])
            case {"type": "message_delta", "delta": delta, "usage": usage}:
                message |= {**delta, "usage": usage}
    for (index, key), texts in deltas.items():
        block = message["content"][index]
        if key == "partial_json":
            block["input"] = parse_input("".join(texts))
        else:
            block[key] += "".join(texts)
    return message
