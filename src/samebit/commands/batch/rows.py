"""Answers one entry of a batch file, and encodes its row. docs/guides/batch.md has the format."""

import asyncio
import hashlib
import json
import logging
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import ValidationError

from samebit.commands.batch.entries import MAX_ROW_CHARACTERS, Entry
from samebit.commands.batch.memory import is_oversized, parse_bytes, pooling_bytes, reply_bytes
from samebit.commands.batch.stored import State, state_of
from samebit.entrypoints.server.budgets import unlimited_lease
from samebit.entrypoints.server.encoding import pieces
from samebit.entrypoints.server.errors import Failure, failure_of
from samebit.entrypoints.server.limits import parse_json
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Json
from samebit.entrypoints.server.openai.schemas import Body, ChatBody, CompletionBody
from samebit.entrypoints.server.pooling.schemas import POOLING_BODIES, PoolingBody
from samebit.entrypoints.server.protocols import TRANSLATORS
from samebit.entrypoints.server.translation.translation import Translation
from samebit.errors import EngineDeadError, InvalidRequestError, SamebitError
from samebit.version import REVISION

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HASHED_CHARACTERS = 2**20
_FAILED = Failure(500, "run-batch failed on this entry. Its log has the cause.")


class _Request(Body):
    custom_id: str | int
    method: Literal["POST"] = "POST"
    url: Literal[
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/v1/embeddings",
        "/v1/score",
        "/score",
        "/v1/rerank",
        "/v2/rerank",
        "/rerank",
    ]
    body: dict[str, Any]


class Row:
    """Answers one entry of a batch file, and builds its output row.

    Any error is reported in the row, unless the engine has died.
    """

    def __init__(self, api: Api, entry: Entry, settings: Json, manifest: Json) -> None:
        self.size = sys.getsizeof(entry.text)  # the bytes of memory that it may come to hold
        self._api = api
        self._characters = len(entry.text)
        self._own: Json = {"version": FORMAT_VERSION, "revision": REVISION, "line": entry.line}
        self._own |= {"settings": settings, "manifest": manifest, "request": None}
        self._row: Json = {"id": identity(entry), "custom_id": None, "response": None}
        self._row |= {"error": None, "samebit": self._own}
        self._body: ChatBody | CompletionBody | PoolingBody | None = None
        self._translation: Translation[Any, Any] | None = None  # if `_body` is one's chat
        self._name = ""  # from which a missing seed derives
        with self._noting_errors():
            self._read(entry)

    async def answer(self) -> Self:
        if self._body is not None:
            with self._noting_errors(), unlimited_lease() as lease:
                api, size = self._api, self._characters
                if isinstance(self._body, PoolingBody):
                    whole, _ = await (await api.pool(self._body, size=size)).lazy_whole(lease)
                elif self._translation:
                    encoder = await self._translation.prepare(api, self._name, size=size)
                    await encoder.run(lease)
                    whole = encoder.whole()
                else:
                    reply = await api.reply_to(self._body, self._name, size=size)
                    whole, _ = await reply.lazy_whole(lease)
                self._row["response"] = _response(200, whole)
        return self

    def finish(self) -> tuple[bytearray, State]:
        """Returns the row's line of JSON and its state. Call it last, since the JSON is large."""
        for _ in range(2):  # if the reply cannot be written, the error about that is
            with self._noting_errors():
                return self._encoded(), state_of(self._row)
        self._own["request"] = self._row["response"] = self._row["custom_id"] = None  # too long
        return self._encoded(), state_of(self._row)

    def _read(self, entry: Entry) -> None:
        self.size += parse_bytes(entry)
        given = parsed(entry)
        if isinstance(given.get("custom_id"), str | int):
            self._row["custom_id"] = given["custom_id"]
        request = _Request.model_validate(given)
        self._own["request"] = {"url": request.url, "body": request.body}
        self._own["custom_id_digest"] = custom_id_digest(self._row["id"], self._row["custom_id"])
        if pooling := POOLING_BODIES.get(request.url):
            self._body = pooling.model_validate(request.body)
            model = self._api.find(self._body.model, self._body.task, "embed")[0].engine.model
            self.size += pooling_bytes(self._body, entry, model)
            return
        body: ChatBody | CompletionBody
        if translate := TRANSLATORS.get(request.url):
            self._translation = translate(request.body)
            own, body = self._translation.body, self._translation.chat
        else:
            schema = CompletionBody if request.url == "/v1/completions" else ChatBody
            own = body = schema.model_validate(request.body)
        if own.stream:
            raise InvalidRequestError("A batch cannot stream.", "stream")
        own.return_token_ids = True  # with the seed, they let anyone check the row later
        served, _ = self._api.find(body.model, "generate")
        self.size += reply_bytes(body, entry, served.engine.model.max_model_len)
        self._body, self._name = body, str(request.custom_id)

    def _encoded(self) -> bytearray:
        line = bytearray()
        for key, value in self._row.items():
            line += f'{", " if line else "{"}"{key}": '.encode()
            for piece in pieces(value):
                if len(line) + len(piece) >= MAX_ROW_CHARACTERS:
                    message = f"Its row would be over {MAX_ROW_CHARACTERS >> 20} MiB. Split it."
                    raise InvalidRequestError(message)
                line += piece.encode()
        line += b"}\n"
        return line

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        try:
            yield
        except (EngineDeadError, asyncio.CancelledError, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # a panic in a Rust library is no Exception
            line, failure = self._own["line"], _FAILED
            if isinstance(error, SamebitError | ValidationError):
                failure = failure_of(error)
            else:  # its message may quote the entry, which no log does
                kind, trace = type(error).__name__, traceback.format_tb(error.__traceback__)
                logger.error("The entry on line %d raised %s:\n%s", line, kind, "".join(trace))
            traceback.clear_frames(error.__traceback__)  # they hold the entry's data, in a cycle
            details, request = failure.body()["error"], self._own["request"]
            self._row["response"] = request and _response(
                failure.status, failure.body_for(request["url"])
            )
            self._row["error"] = {
                "code": details["code"] or details["type"],
                "message": details["message"],
                "param": details["param"],
                "line": line,
            }


def identity(entry: Entry) -> str:
    """Returns a row id that hashes the entry's JSON, whatever its spacing or escapes."""
    try:
        text = entry.text if is_oversized(entry) else json.dumps(parsed(entry))
    except InvalidRequestError:
        text = ascii(entry.text)
    return identity_of_text(text)


def identity_of_text(text: str) -> str:
    digest = hashlib.sha256()
    for start in range(0, len(text), _HASHED_CHARACTERS):
        digest.update(text[start : start + _HASHED_CHARACTERS].encode(errors="surrogatepass"))
    return f"batch_req_{digest.hexdigest()[:32]}"


def custom_id_digest(row_id: object, custom_id: object) -> str:
    """Ties a `custom_id` to its row, in a way that survives tools that rewrite JSON."""
    return hashlib.sha256(json.dumps([row_id, custom_id]).encode()).hexdigest()[:16]


def body_of(entry: Entry) -> Json | None:
    try:
        body = None if is_oversized(entry) else parsed(entry).get("body")
    except InvalidRequestError:
        return None
    return body if isinstance(body, dict) else None


def settings_of(api: Api) -> Json:
    """Returns the settings that decide a row's contents, apart from its entry."""
    args, cards = api.engine.args, api.registry.cards()
    extra = {own.registry.default: settings_of(api.only(own)) for own in api.models[1:]}
    return {
        "system_fingerprint": api.engine.model.fingerprint,
        "seed": args.seed,
        "tool_call_parser": api.tool_call_parser,
        "reasoning_parser": api.engine.model.reasoning_parser,
        "enable_auto_tool_choice": api.tool_call_parser is not None,
        "max_model_len": args.max_model_len,
        "adapters": {card["id"]: card["system_fingerprint"] for card in cards if card["parent"]},
    } | ({"extra_models": extra} if extra else {})


def parsed(entry: Entry) -> Json:
    if len(entry.text) > MAX_ROW_CHARACTERS:
        raise InvalidRequestError(f"The entry has more than {MAX_ROW_CHARACTERS} characters.")
    try:
        given = parse_json(entry.text.encode().decode())
        json.dumps(given, allow_nan=False)
    except UnicodeError as error:
        raise InvalidRequestError("The entry has bytes that are not valid text.") from error
    except InvalidRequestError:
        raise
    except ValueError as error:  # the row could not hold it
        raise InvalidRequestError("The JSON is not valid: it has a NaN or an infinity.") from error
    if not isinstance(given, dict):
        raise InvalidRequestError("An entry must be an object with custom_id, url and body.")
    return given


def _response(status: int, body: Json) -> Json:
    return {"status_code": status, "request_id": body.get("id"), "body": body}
