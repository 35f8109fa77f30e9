"""Lists the fields of a stored reply that verifying it says nothing about."""

from collections.abc import Iterator

from samebit.commands.client.streams import Json
from samebit.commands.verify.differences import ABOUT_THE_REPLY, COUNTS
from samebit.commands.verify.translated import STATED

_MOST = 32
_CHOICE = {
    *("index", "text", "message", "logprobs", "finish_reason", "stop_reason", "token_ids", "seed"),
    *("prompt_token_ids", "prompt_logprobs"),
}
_COMMON = {"system_fingerprint", "usage"}
_CHECKED = {  # by the field that holds the answer
    "choices": {*ABOUT_THE_REPLY},
    "output": {
        *STATED,
        *ABOUT_THE_REPLY,
        "token_ids",
        "output_text",
        "status",
        "incomplete_details",
    },
    "content": {*STATED, *ABOUT_THE_REPLY, "token_ids", "type", "stop_reason", "stop_sequence"},
    "data": set[str](),
    "results": set[str](),
}
_USAGE = {*COUNTS, "input_tokens", "output_tokens"}


def unchecked_fields(reply: Json) -> list[str]:
    """Returns paths such as `created` and `choices[].logits`. An empty field claims nothing."""
    return sorted({name[:60] for name in _paths(reply)})[:_MOST]


def _paths(reply: Json) -> Iterator[str]:
    kind = next((key for key in _CHECKED if key in reply), "")
    yield from _others(reply, {kind, *_COMMON, *_CHECKED.get(kind, ())}, "")
    yield from _others(reply.get("usage"), _USAGE, "usage.")
    for choice in reply["choices"] if kind == "choices" else ():
        yield from _others(choice, _CHOICE, "choices[].")
    if kind == "output" and reply["output"]:
        yield "output[].id"


def _others(given: object, checked: set[str], prefix: str) -> Iterator[str]:
    for name, value in given.items() if isinstance(given, dict) else ():
        if name not in checked and value not in (None, "", [], {}):
            yield prefix + name
