"""Reads a record: a request and its response, from a run-batch row or saved by a client."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import BaseModel, Field, StrictInt, StrictStr, ValidationError

from samebit.commands.batch.rows import FORMAT_VERSION
from samebit.commands.client.streams import Json, whole_reply
from samebit.commands.verify import translated
from samebit.commands.verify.pooled import PooledRecord, read_pooled
from samebit.commands.verify.sdk import as_posted, chunks_in, may_be_accumulated, remove_sdk_fields
from samebit.entrypoints.server.errors import failure_of
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody
from samebit.entrypoints.server.protocols import TRANSLATORS
from samebit.entrypoints.server.translation.translation import Translation
from samebit.errors import InvalidRequestError, brief
from samebit.sampling_params import SEED_RANGE
from samebit.validation import explain


class _Seeded(BaseModel):
    seed: StrictInt | None = Field(None, ge=SEED_RANGE[0], le=SEED_RANGE[1])


class Choice(_Seeded):
    """The fields of a recorded choice that its replay needs."""

    index: StrictInt
    token_ids: list[StrictInt]
    finish_reason: StrictStr | None = None


class Claims(_Seeded):
    """The fields of a recorded response that its replay needs."""

    system_fingerprint: StrictStr | None = None
    samebit_revision: StrictInt | None = Field(None, ge=0)
    chat_template_date: StrictStr | None = Field(None, pattern=r"^[0-9]{4}-[0-9]{2}-[0-9]{2}$")
    image_digests: list[StrictStr] | None = None
    choices: list[Choice]


class Record(NamedTuple):
    """A stored request and its response, ready to be verified."""

    body: ChatBody | CompletionBody
    whole: Json  # the response, or what its stream adds up to
    reply: Json  # the same in the form that is compared
    claims: Claims
    settings: Json  # empty unless run-batch or a manifest gives them
    is_stream: bool
    may_lack_ids: bool  # none were asked for, or a client joined its chunks and kept the first ids
    unconfirmed: str | None  # the path of a value that a client derived, and that we cannot
    # Set for the routes that are translated. `body` is then their chat, and `reply` is comparable.
    translation: Translation[Any, Any] | None = None

    @property
    def fingerprint(self) -> str:
        return self.claims.system_fingerprint or ""

    @property
    def revision(self) -> int:
        """The `REVISION` of the samebit that made the record."""
        return self.claims.samebit_revision or 0

    @property
    def has_tools(self) -> bool:
        return isinstance(self.body, ChatBody) and bool(self.body.tools)

    @property
    def has_reasoning(self) -> bool:
        """Whether a reasoning parser split some choice of the reply."""
        if self.translation:
            return translated.has_reasoning(self.reply["choices"][0])
        messages = (choice.get("message") for choice in self.reply["choices"])
        return any(isinstance(message, dict) and message.get("reasoning") for message in messages)

    def dated_variables(self, default_date: str) -> Json | None:
        """Returns template variables with the record's date, if it asked for the clock's."""
        if isinstance(self.body, ChatBody) and (date := self.claims.chat_template_date):
            variables = self.body.chat_template_kwargs or {}
            if variables.get("today", default_date) == "today":
                return variables | {"today": date}
        return None

    async def derive(self, reply: Reply) -> Json:
        """Runs a reply to `body`, and returns it in the form of `self.reply`."""
        if not self.translation:
            return await reply.whole()
        response = await self.translation.encoder_of(reply).as_data()
        return translated.comparable(self.translation.route, response)[0]


def read_record(given: Json) -> Record | PooledRecord:
    """Parses a record. Raises `InvalidRequestError` with the reason if it is unverifiable."""
    settings: Json = {}
    match given:
        case {"samebit": {"version": version}} if version != FORMAT_VERSION:
            raise InvalidRequestError(f"It is from a newer samebit, in format {brief(version)}.")
        case {"error": {"message": message}} | {"response": {"error": {"message": message}}}:
            raise InvalidRequestError(f"It holds an error, and no answer: {brief(message, 200)}")
        case {
            "samebit": {"request": {"body": dict(body)}, "settings": dict(settings)},
            "response": {"body": dict(reply)},
        }:
            settings = _settings_of_model(settings, reply.get("system_fingerprint"))
        case {"request": dict(body), "response": dict() | list() as reply}:
            body = _with_history(as_posted(body), given.get("history"))
        case _:
            raise InvalidRequestError(
                'It is neither a row of run-batch nor an object with "request" and "response".'
            )
    with _valid_request():
        if pooled := read_pooled(body, reply):
            return pooled
    if route := translated.route_of(reply):
        return _translated_record(route, body, reply, settings)
    if is_stream := isinstance(reply, list):
        reply = _joined(chunks_in(reply))
    assert isinstance(reply, dict)
    lacks_ids = _fill_in_ids(reply)
    claims, request = _claims_of(reply), _request_of(body)
    if "return_tokens_as_token_ids" not in request.model_fields_set:  # a flag may have set it
        request.return_tokens_as_token_ids = _has_tokens_as_ids(reply)
    is_saved_chat = isinstance(request, ChatBody) and not (settings or is_stream)
    lacks_ids = lacks_ids or (is_saved_chat and may_be_accumulated(reply))
    unconfirmed = remove_sdk_fields(reply)
    return Record(request, reply, reply, claims, settings, is_stream, lacks_ids, unconfirmed)


def _with_history(body: Json, history: object) -> Json:
    """Puts the items that a server recorded for `previous_response_id` in its place."""
    if not isinstance(history, list):
        return body
    own = body.get("input") or []
    items = own if isinstance(own, list) else [{"role": "user", "content": own}]
    return body | {"input": [*history, *items], "previous_response_id": None}


def _fill_in_ids(reply: Json) -> bool:
    """Gives an empty list to each choice without token ids. Returns whether there was one."""
    given = choices if isinstance(choices := reply.get("choices"), list) else []
    lacking = [own for own in given if isinstance(own, dict) and own.get("token_ids") is None]
    for choice in lacking:
        choice["token_ids"] = []
    return bool(lacking)


def _settings_of_model(settings: Json, fingerprint: object) -> Json:
    """Returns the settings of the batch's extra model that has this fingerprint, or the first's."""
    extra = settings.get("extra_models")
    for own in (settings, *(extra.values() if isinstance(extra, dict) else ())):
        if isinstance(own, dict) and str(fingerprint).startswith(
            str(own.get("system_fingerprint"))
        ):
            return own
    return settings


def _translated_record(
    route: str, body: Json, response: Json | list[Json], settings: Json
) -> Record:
    whole = translated.whole(route, response)
    reply, unconfirmed = translated.comparable(route, whole)
    claims, is_stream = _claims_of(reply), isinstance(response, list)
    with _valid_request():
        translation = TRANSLATORS[route](body | {"return_token_ids": True})
    lacks_ids = not claims.choices[0].token_ids
    chat = translation.chat
    return Record(
        chat, whole, reply, claims, settings, is_stream, lacks_ids, unconfirmed, translation
    )


def _has_tokens_as_ids(reply: Json) -> bool:
    for choice in reply["choices"]:
        match choice.get("logprobs"):
            case {"tokens": [str(token), *_]} | {"content": [{"token": str(token)}, *_]}:
                return token.startswith("token_id:")
    return False


def _joined(chunks: list[Json]) -> Json:
    try:
        return whole_reply(chunks)
    except (AttributeError, LookupError, TypeError) as error:
        raise InvalidRequestError("Its response is a list, but not of chunks.") from error


def _claims_of(reply: Json) -> Claims:
    try:
        claims = Claims.model_validate(reply)
    except ValidationError as error:
        raise InvalidRequestError(f"In its response: {explain(error)}") from error
    if not claims.system_fingerprint:
        raise InvalidRequestError("It has no system_fingerprint.")
    claims.choices.sort(key=lambda choice: choice.index)
    return claims


def _request_of(body: Json) -> ChatBody | CompletionBody:
    """Returns the request as it is replayed: not streamed, and returning token ids."""
    schema = ChatBody if "messages" in body else CompletionBody
    with _valid_request():
        return schema.model_validate(body | {"stream": False, "return_token_ids": True})


@contextmanager
def _valid_request() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        message = f"Its request is not valid: {failure_of(error).message}"
        raise InvalidRequestError(message) from error
