"""Sends a record's request down the path that made it, with the record's tokens as its drafts.

Every token is thus drawn again from the seed, and the reply is built by the server's own code, yet
nothing is decoded: all the rows are known, and are computed at once as a prompt's are.
"""

from itertools import takewhile, zip_longest
from typing import Literal, NamedTuple, TypeAlias

from samebit.batch.entries import Entry
from samebit.batch.rows import parsed, settings_of
from samebit.engine.admission import Request
from samebit.engine.args import flag
from samebit.errors import GenerationError, InvalidRequestError, brief
from samebit.remote.streams import Json
from samebit.server.api import Api
from samebit.server.reply import Reply
from samebit.server.schemas import ChatBody
from samebit.text.detokenizer import Detokenizer
from samebit.verify.differences import in_choice, in_envelope, token_at
from samebit.verify.records import Choice, Record, read_record

FORMAT_VERSION = 1

Verdict: TypeAlias = Literal["authentic", "altered", "other_settings", "unverifiable"]


class Outcome(NamedTuple):
    verdict: Verdict
    reason: str | None = None
    choice: int | None = None
    token: int | None = None  # the first that is not authentic, from 0


class Result(NamedTuple):
    line: int
    custom_id: str | int | None
    outcome: Outcome

    def as_json(self) -> Json:
        where = {"version": FORMAT_VERSION, "line": self.line, "custom_id": self.custom_id}
        return where | self.outcome._asdict()


class Verifier:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._model = api.engine.model
        self._settings = settings_of(api)
        self._fingerprints = {c["id"]: c["system_fingerprint"] for c in api.catalog.cards()}

    async def verify(self, entry: Entry) -> Result:
        given: Json = {}
        try:
            outcome = await self._judge(read_record(given := parsed(entry)))
        except (InvalidRequestError, GenerationError) as error:
            outcome = Outcome("unverifiable", str(error))
        name = given.get("custom_id")
        return Result(entry.line, name if isinstance(name, str | int) else None, outcome)

    async def _judge(self, record: Record) -> Outcome:
        body, theirs = record.body, record.claims.system_fingerprint
        # Only the fingerprint says what made a record, unless the request's name is known here.
        names = [body.model] if body.model in self._fingerprints else list(self._fingerprints)
        body.model = next((name for name in names if self._fingerprints[name] == theirs), None)
        if body.model is None:
            return Outcome(
                "other_settings",
                f"Other weights, adapters or settings made it: its fingerprint is {brief(theirs)}, "
                f"and this model's is {brief(self._fingerprints[names[0]])}.",
            )
        try:
            reply = await self._api.reply_to(body)
        except InvalidRequestError as error:
            return Outcome("other_settings", f"With these flags its request is refused: {error}")
        outcome = await self._replay(record, reply)
        if outcome.verdict == "altered" and (
            cause := self._other_cut(record, reply) or self._other_parsers(record)
        ):
            return Outcome("other_settings", cause)
        return outcome

    async def _replay(self, record: Record, reply: Reply) -> Outcome:
        choices, n = record.claims.choices, record.body.n
        indices, count = [choice.index for choice in choices], n * len(reply.requests)
        if record.is_stream and set(indices) < set(range(count)):
            return Outcome("unverifiable", "It lacks a choice, so it may have been cut off.")
        if indices != list(range(count)):
            return Outcome("altered", f"Its choices are not the {count} that its request asks for.")
        for index, request in enumerate(reply.requests):
            own = choices[index * n : (index + 1) * n]
            seeds = (request.params.seed, own[0].seed, record.claims.seed)
            if (seed := next((seed for seed in seeds if seed is not None), None)) is None:
                if request.params.temperature:
                    return Outcome("unverifiable", "It has no seed.")
                seed = request.seed
            reply.amend(index, seed=seed, claims=[self._usable(choice) for choice in own])
        derived = await reply.whole()
        stored = {choice["index"]: choice for choice in record.reply["choices"]}
        for choice, ours in zip(choices, derived["choices"], strict=True):
            request = reply.requests[choice.index // n]
            if outcome := (
                self._by_tokens(record, request, choice, ours["token_ids"])
                or self._by_fields(request, stored[choice.index], ours)
            ):
                return outcome._replace(choice=choice.index)
        for difference in in_envelope(record.reply, derived):
            return Outcome("altered", str(difference))
        return Outcome("authentic")

    def _usable(self, choice: Choice) -> tuple[int, ...]:
        return tuple(takewhile(lambda i: 0 <= i < self._model.vocab_size, choice.token_ids or ()))

    def _by_tokens(
        self, record: Record, request: Request, choice: Choice, drawn: list[int]
    ) -> Outcome | None:
        for place, (theirs, ours) in enumerate(zip_longest(choice.token_ids or (), drawn)):
            if theirs == ours:
                continue
            if theirs is None and choice.finish_reason is None:
                break
            if cause := self._other_limit(record, request, choice, len(drawn), place):
                return Outcome("other_settings", cause)
            if ours is None:
                reason = f"It goes on with {self._spelt(theirs)} where the model stops."
            elif theirs is None:
                reason = f"It stops where the model goes on with {self._spelt(ours)}."
            else:
                reason = f"It has {self._spelt(theirs)} where the model draws {self._spelt(ours)}."
            return Outcome("altered", reason, token=place)
        if choice.finish_reason is None:
            return Outcome("unverifiable", "It has no finish_reason, so it may have been cut off.")
        return None

    def _by_fields(self, request: Request, stored: Json, derived: Json) -> Outcome | None:
        if not (differences := list(in_choice(stored, derived))):
            return None
        skip = request.params.skip_special_tokens
        detokenizer = Detokenizer(self._model.tokenizer, request.real_ids, skip_special_tokens=skip)
        pieces = [detokenizer.push(token_id) for token_id in derived["token_ids"]]
        placed = [(token_at(found, derived, pieces), found) for found in differences]
        token, first = min(placed, key=lambda pair: len(pieces) if pair[0] is None else pair[0])
        return Outcome("altered", str(first), token=token)

    def _spelt(self, token_id: int) -> str:
        if not 0 <= token_id < self._model.vocab_size:
            return f"{brief(token_id)}, which is no token,"
        return f"{token_id} {brief(self._model.tokenizer.token_text(token_id))}"

    # The fingerprint leaves out the context limit and the parsers.

    def _other_limit(
        self, record: Record, request: Request, choice: Choice, drawn: int, agreed: int
    ) -> str | None:
        """Whether another --max-model-len would explain why the tokens part."""
        body, ours = record.body, self._model.max_model_len
        known, length = record.settings.get("max_model_len"), len(choice.token_ids or ())
        if known == ours:
            return None
        if agreed == drawn == ours - len(request.prompt_ids) != request.params.max_tokens:
            return f"It goes on past this run's --max-model-len of {ours}."
        caps = (body.max_tokens, isinstance(body, ChatBody) and body.max_completion_tokens)
        theirs = len(request.prompt_ids) + length
        ran_out = agreed == length and choice.finish_reason == "length" and not any(caps)
        if ran_out and known in (None, theirs):
            return f"It ends where only --max-model-len {theirs} would end it."
        return None

    def _other_cut(self, record: Record, reply: Reply) -> str | None:
        limit, usage = self._model.max_model_len, record.reply.get("usage")
        if (
            record.body.truncate_prompt_tokens != -1
            or record.settings.get("max_model_len") == limit
        ):
            return None
        length = sum(len(request.prompt_ids) for request in reply.requests)
        if isinstance(usage, dict) and usage.get("prompt_tokens") == length:
            return None
        return f"Another --max-model-len than {limit} may have cut its prompt."

    def _other_parsers(self, record: Record) -> str | None:
        names = ["reasoning_parser"]
        if isinstance(record.body, ChatBody) and record.body.tools:
            names += ["tool_call_parser", "enable_auto_tool_choice"]
        for name in names:
            ours = self._settings[name]
            if (theirs := record.settings.get(name, ours)) != ours:
                return f"Its {flag(name)} was {brief(theirs)}, and this run's is {brief(ours)}."
        if record.settings:
            return None
        if len(names) > 1 and not self._settings["tool_call_parser"]:
            return "It has tools and does not match, and this run has no --tool-call-parser."
        messages = (choice.get("message") for choice in record.reply["choices"])
        reasons = any(isinstance(m, dict) and m.get("reasoning") for m in messages)
        if reasons and not self._model.reasoning_parser:
            return "It has reasoning apart, and this run has no --reasoning-parser."
        return None
