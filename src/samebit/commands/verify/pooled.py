"""Verifies records of embeddings, scores and rankings, by computing them again."""

import base64
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from samebit.commands.client.streams import Json
from samebit.commands.verify.outcome import Outcome
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.pooling.schemas import (
    EmbeddingBody,
    PoolingBody,
    RerankBody,
    ScoreBody,
)
from samebit.errors import InvalidRequestError, brief

_NUMBERS = ("embedding", "score", "relevance_score")


class PooledRecord(NamedTuple):
    """A stored request to a pooling route, and its response."""

    body: PoolingBody
    reply: Json

    @property
    def whole(self) -> Json:
        return self.reply

    @property
    def fingerprint(self) -> str:
        return str(self.reply["system_fingerprint"])


def read_pooled(body: Json, reply: object) -> PooledRecord | None:
    """Returns None if the response is not from a pooling route. May raise `ValidationError`."""
    schema: type[PoolingBody]
    match reply:
        case {"results": list()}:
            schema = RerankBody
        case {"data": list()}:
            schema = EmbeddingBody if "input" in body else ScoreBody
        case _:
            return None
    assert isinstance(reply, dict)
    if not reply.get("system_fingerprint"):
        raise InvalidRequestError("It has no system_fingerprint.")
    return PooledRecord(schema.model_validate(body), reply)


async def replay_pooled(api: Api, record: PooledRecord) -> Outcome:
    """`api` has only the model with the record's fingerprint."""
    body, stored = record.body.model_copy(update={"model": None}), record.reply
    try:
        reply = await api.pool(body)
    except InvalidRequestError as error:
        return Outcome("other_settings", f"With these flags its request is refused: {error}")
    derived = await reply.whole()
    usage = stored["usage"] if isinstance(stored.get("usage"), dict) else {}
    for name, count in derived["usage"].items():
        if usage.get(name) not in (None, count):
            limit, theirs = api.engine.model.max_model_len, usage[name]
            may_be_cut = reply.longest == limit or (isinstance(theirs, int) and theirs < count)
            if body.truncate_prompt_tokens == -1 and may_be_cut:
                return Outcome(
                    "other_settings", f"Another --max-model-len than {limit} may have cut it."
                )
            return Outcome(
                "altered", f"usage.{name} is {brief(usage[name])}, and should be {count}."
            )
    key = "results" if isinstance(body, RerankBody) else "data"
    for place, pair in enumerate(zip_longest(stored[key], derived[key])):
        for reason in _differences(*pair):
            return Outcome("altered", f"{key}[{place}]{reason}")
    return Outcome("authentic")


def _differences(stored: Any, derived: Json | None) -> Iterator[str]:
    if not (isinstance(stored, dict) and derived):
        yield " is missing or misshapen." if derived else " should not be there."
        return
    for key, value in (dict.fromkeys(stored) | derived).items():
        if key in _NUMBERS and value is not None:
            yield from _between_numbers(key, stored.get(key), value)
        elif stored.get(key) != value and (key == "index" or stored.get(key) is not None):
            yield f".{key} is {brief(stored.get(key), 40)}, and should be {brief(value, 40)}."


def _between_numbers(key: str, stored: object, derived: object) -> Iterator[str]:
    """Clients decode base64 and round to float32, so the values count, and not their spelling."""
    try:
        theirs, ours = floats_in(stored), floats_in(derived)
    except (TypeError, ValueError, OverflowError):
        yield f".{key} is {brief(stored, 40)}, which is not numbers."
        return
    if theirs.shape != ours.shape:
        yield f".{key} has {theirs.size} numbers, and should have {ours.size}."
    elif len(places := np.flatnonzero(theirs != ours)):
        where, first = f"[{places[0]}]" * ours.ndim, places[0]
        yield f".{key}{where} is {theirs.flat[first]}, and should be {ours.flat[first]}."


def floats_in(value: Any) -> Any:
    if isinstance(value, str):
        return np.frombuffer(base64.b64decode(value, validate=True), "<f4")
    if not all(type(x) in (int, float) for x in (value if isinstance(value, list) else [value])):
        raise TypeError("not numbers")
    with np.errstate(over="ignore"):
        return np.array(value, np.float32)
