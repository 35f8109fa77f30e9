"""Reads what a record answered, in one form for every route."""

import hashlib
import json
from contextlib import suppress
from typing import Any, NamedTuple

from samebit.commands.client.streams import Json
from samebit.commands.verify.pooled import PooledRecord, floats_in
from samebit.commands.verify.records import Record, read_record
from samebit.entrypoints.server.pooling.schemas import EmbeddingBody, PairsBody
from samebit.errors import InvalidRequestError

# The fields of a request that do not say what is asked. A run may well have its own.
_INCIDENTAL = {
    *("model", "seed", "stream", "stream_options", "return_token_ids", "cache_salt", "priority"),
    *("request_id", "logprobs", "top_logprobs", "return_tokens_as_token_ids", "encoding_format"),
}
_ROLES = {"thinking": "reasoning", "text": "content"}
_ROLES |= dict.fromkeys(("name", "arguments", "input"), "call")
_SHOWN_CHARACTERS = 400


class Answer(NamedTuple):
    """One choice, vector or score."""

    texts: tuple[str, ...]  # its reasoning, its content, and each call's name and arguments
    finish: str | None = None
    token_ids: tuple[int, ...] = ()
    # For each token, logprobs by text, with its own first. Empty if the run has none.
    logprobs: tuple[dict[str, float], ...] = ()
    numbers: tuple[float, ...] = ()
    seed: int | None = None
    # What else a client sees: each text's role, and the stop string or id.
    form: tuple[object, ...] = ()
    prompt_logprobs: tuple[dict[str, float], ...] = ()

    @property
    def text(self) -> str:
        return "\n".join(self.texts)


class Exchange(NamedTuple):
    """A request and its answers. If it was refused, the error is its one answer."""

    key: str  # equal for requests that ask the same
    prompt: str  # the end of it, to show
    answers: list[Answer]
    record: Record | PooledRecord | None


def failed(message: str) -> Answer:
    return Answer((f"Error: {message}",), "error")


def read_exchange(given: Json) -> Exchange:
    """Raises `InvalidRequestError` if it is no record."""
    match given:
        case {"error": {"message": str(message)}} | {"response": {"error": {"message": message}}}:
            own = given["samebit"] if isinstance(given.get("samebit"), dict) else given
            return Exchange(_digest(own.get("request")), "", [failed(message)], None)
    record = read_record(given)
    asked = record.body.model_dump(exclude=_INCIDENTAL, exclude_defaults=True, warnings=False)
    try:
        return Exchange(_digest(_without_ids(asked)), _prompt(asked), answers_of(record), record)
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise InvalidRequestError("Its response is not a reply.") from error


def answers_of(record: Record | PooledRecord) -> list[Answer]:
    if isinstance(record, PooledRecord):
        return _pooled(record)
    choices = sorted(record.reply["choices"], key=lambda choice: choice["index"])
    seeds = [
        own.seed if own.seed is not None else record.claims.seed for own in record.claims.choices
    ]
    return [_generated(record, *own) for own in zip(choices, seeds, strict=False)]


def _generated(record: Record, choice: Json, seed: int | None) -> Answer:
    ids = () if record.may_lack_ids else tuple(choice["token_ids"])
    texts, entries = (_of_items if record.translation else _of_choice)(choice)
    scores = tuple(map(_by_text, entries))
    echoed = max(0, len(scores) - len(ids)) if "text" in choice and not record.may_lack_ids else 0
    listed = choice.get("prompt_logprobs") or record.reply.get("prompt_logprobs") or ()
    by_id = ({key: float(x["logprob"]) for key, x in own.items()} for own in listed if own)
    stop = choice.get("stop_sequence" if record.translation else "stop_reason")
    return Answer(
        tuple(str(text) for _, text in texts if text),
        str(choice.get("finish_reason")),
        ids,
        scores[echoed:] if record.may_lack_ids or len(scores) - echoed == len(ids) else (),
        seed=seed,
        form=(*(role for role, text in texts if text), stop),
        prompt_logprobs=tuple(by_id) or scores[:echoed],
    )


def _of_items(choice: Json) -> tuple[list[tuple[str, object]], list[Json]]:
    """Returns the texts with their roles, and the logprobs, of a response or a message."""
    outputs = choice.get("output") or choice.get("content") or []
    parts = [part for own in outputs for part in own["content"] or [own]]
    texts = [
        ("reasoning" if part["type"] == "reasoning_text" else role, part[key])
        for part in parts
        for key, role in _ROLES.items()
    ]
    return texts, [entry for part in parts for entry in part.get("logprobs") or ()]


def _of_choice(choice: Json) -> tuple[list[tuple[str, object]], list[Json]]:
    """The same for a chat or a completion."""
    message, scores = choice.get("message") or {}, choice.get("logprobs") or {}
    calls = [call["function"] for call in message.get("tool_calls") or ()]
    texts = [("reasoning", message.get("reasoning"))]
    texts += [("content", message.get("content") or choice.get("text"))]
    texts += [("call", call[key]) for call in calls for key in ("name", "arguments")]
    columns = (scores.get(name) or () for name in ("tokens", "token_logprobs", "top_logprobs"))
    return texts, scores.get("content") or [
        {
            "token": token,
            "logprob": logprob,
            "top_logprobs": [{"token": text, "logprob": x} for text, x in (top or {}).items()],
        }
        for token, logprob, top in zip(*columns, strict=False)
        if logprob is not None
    ]


def _by_text(entry: Json) -> dict[str, float]:
    scores: dict[str, float] = {}
    for own in (entry, *(entry.get("top_logprobs") or ())):
        scores.setdefault(str(own["token"]), float(own["logprob"]))
    return scores


def _pooled(record: PooledRecord) -> list[Answer]:
    body, answers = record.body, []
    assert isinstance(body, EmbeddingBody | PairsBody)
    texts = body.inputs if isinstance(body, EmbeddingBody) else body.pairs[1]
    items = record.reply.get("results") or record.reply.get("data") or []
    for item in sorted(items, key=lambda item: item["index"]):
        value = next(item[key] for key in ("embedding", "score", "relevance_score") if key in item)
        numbers = tuple(floats_in(value).reshape(-1).tolist())
        answers.append(Answer((str(texts[item["index"]]),), numbers=numbers))
    return answers


def _prompt(asked: Json) -> str:
    shown: Any = asked.get("prompt") or asked.get("query") or ""
    with suppress(LookupError, TypeError):
        shown = asked["messages"][-1]["content"]
        shown = shown if isinstance(shown, str) else " ".join(map(_part_text, shown))
    text = str(shown or "")
    return "…" * (len(text) > _SHOWN_CHARACTERS) + text[-_SHOWN_CHARACTERS:]


def _part_text(part: Any) -> str:
    return str(part if isinstance(part, str) else part["text"])


def _without_ids(asked: Json) -> Json:
    """The id of an earlier call follows from its turn's seed."""
    messages = [
        {key: x for key, x in own.items() if key != "tool_call_id"}
        | {"tool_calls": [call.get("function") for call in own.get("tool_calls") or ()]}
        for own in asked.get("messages", ())
    ]
    return asked | {"messages": messages}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
