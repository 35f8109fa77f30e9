"""Gives each record its verdict. It is `altered` only if no other settings explain it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from samebit.commands.verify.corrections import correction_for
from samebit.commands.verify.mismatch import Mismatch
from samebit.commands.verify.outcome import Outcome
from samebit.commands.verify.parsers import Parsers, accepted_parsers, other_parsers
from samebit.commands.verify.pooled import PooledRecord, replay_pooled
from samebit.commands.verify.records import Record
from samebit.commands.verify.replay import Replay
from samebit.engine.startup.revisions import revision_0_hint
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.errors import GenerationError, InvalidRequestError, brief
from samebit.policy.flags import flag
from samebit.version import REVISION

_FLAGS_TO_TRY = (
    "Give the MODEL and the flags that made it. The usual ones are --quantization (int8, int16, "
    "fp8 or int4), --kv-cache-dtype fp8, --revision, --lora-modules, --chat-template, "
    "--generation-config and --device."
)


class _Attempt(NamedTuple):
    """A replay that did not match its record."""

    api: Api
    reply: Reply
    outcome: Outcome


class Verifier:
    """Checks stored records against the loaded models, each against the one that made it."""

    def __init__(self, api: Api) -> None:
        self._judges = [_Judge(api.only(model)) for model in api.models]

    async def judge(self, record: Record | PooledRecord) -> tuple[Outcome, str]:
        """Returns the outcome, and a description of the model that the record was checked on."""
        judge = max(self._judges, key=lambda judge: judge.fit(record))
        return await judge.judge(record), judge.description


class _Judge:
    """Checks records against one model and its adapters."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._model = api.engine.model
        self.description = str(self._model.manifest)
        self._fingerprints = {c["id"]: c["system_fingerprint"] for c in api.registry.cards()}

    def fit(self, record: Record | PooledRecord) -> tuple[bool, ...]:
        """Ranks this model among those that may have made the record."""
        return (
            self._model.respelled(record.fingerprint) in self._fingerprints.values(),
            record.body.model in self._fingerprints,
            isinstance(record, PooledRecord) == bool(self._model.pooling),
        )

    async def judge(self, record: Record | PooledRecord) -> Outcome:
        if isinstance(record, Record):
            return await self._judge(record)
        if self._model.respelled(record.fingerprint) != self._model.fingerprint:
            return _other_model(record.fingerprint, self._model.fingerprint)
        return await replay_pooled(self._api, record)

    async def _judge(self, record: Record) -> Outcome:
        body, theirs = record.body, record.fingerprint
        names, wanted = self._candidates(body.model), self._model.respelled(theirs)
        body.model = next((name for name in names if self._fingerprints[name] == wanted), None)
        if body.model is None:
            hint = "" if record.revision else revision_0_hint(self._model, self._api.engine.args)
            return _other_model(theirs, self._fingerprints[names[0]], hint)
        self._stop_the_clock(record)
        failures: list[_Attempt] = []
        for parsers in accepted_parsers(self._api, record):
            api = parsers.applied_to(self._api)
            try:
                reply = await api.reply_to(body)
            except InvalidRequestError as error:
                refusal = f"With these flags its request is refused: {error}"
                continue
            if _parsing(api, reply) not in (_parsing(x.api, x.reply) for x in failures):
                if (outcome := await Replay(api, record, reply).run()).verdict != "altered":
                    return self._noting_no_parser(outcome, parsers)
                failures.append(_Attempt(api, reply, outcome))
        if not record.has_reasoning:  # the replay without a reasoning parser locates the fault best
            failures.sort(key=lambda attempt: bool(attempt.api.engine.model.reasoning_parser))
        cause = await self._other_cause(record, failures) if failures else refusal
        return Outcome("other_settings", cause) if cause else failures[0].outcome

    def _candidates(self, name: str | None) -> list[str]:
        """Returns the served names that may have made a record whose request has this `model`.

        An adapter may since have been renamed, but a name of the base model means no adapter.
        """
        if name is None or name not in self._fingerprints:
            return [*self._fingerprints]
        base = self._model.fingerprint
        adapters = [other for other, own in self._fingerprints.items() if own != base]
        return [name, *adapters] if name in adapters else [name]

    def _noting_no_parser(self, outcome: Outcome, parsers: Parsers) -> Outcome:
        is_unsplit = self._model.reasoning_parser and not parsers.reasoning_parser
        if is_unsplit and outcome.verdict == "authentic":
            return outcome._replace(reason="It was made without a reasoning parser.")
        return outcome

    def _stop_the_clock(self, record: Record) -> None:
        """Gives the record's date to a request that asked for the clock's, and to no other."""
        if variables := record.dated_variables(self._api.engine.args.chat_template_date):
            assert isinstance(record.body, ChatBody)
            record.body.chat_template_kwargs = variables
            del record.reply["chat_template_date"]

    async def _other_cause(self, record: Record, failures: Sequence[_Attempt]) -> str | None:
        """Returns what could make an honest record differ, among what the fingerprint omits."""
        return (
            self._newer_revision(record)
            or self._other_cut(record, failures[0].reply)
            or self._recorded_parsers(record, Parsers.of(failures[0].api))
            or next(filter(None, [await self._correction(record, x) for x in failures]), None)
            or await self._matching_parsers(record, failures)
            or self._missing_parser(record)
        )

    def _newer_revision(self, record: Record) -> str | None:
        if record.revision <= REVISION:
            return None
        return (
            f"A newer samebit made it, of revision {brief(record.revision)}, and this one is of "
            f"revision {REVISION}. Verify it with that one."
        )

    async def _correction(self, record: Record, attempt: _Attempt) -> str | None:
        api, reply, outcome = attempt
        if record.revision == REVISION or (outcome.choice is None and not outcome.field):
            return None
        choice = outcome.choice or 0
        request = reply.requests[choice // record.body.n]
        mismatch = Mismatch(
            api.engine.model,
            record,
            request,
            choice,
            outcome.token,
            outcome.field,
            outcome.lacks_ids,
        )
        if not (correction := await asyncio.to_thread(correction_for, mismatch)):
            return None
        return (
            f"It is of revision {record.revision}, and since revision {correction.revision} "
            f"{correction.change}. Verify it with the samebit that made it."
        )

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

    def _recorded_parsers(self, record: Record, parsers: Parsers) -> str | None:
        for name, ours in parsers._asdict().items():
            theirs = record.settings.get(name, ours)
            if theirs != ours and (record.has_tools or name == "reasoning_parser"):
                return f"Its {flag(name)} was {brief(theirs)}, and this run's is {brief(ours)}."
        return None

    async def _matching_parsers(self, record: Record, failures: Sequence[_Attempt]) -> str | None:
        """A reply over HTTP does not name its parsers, so it is replayed under each."""
        if record.settings:
            return None
        tried, ours = [_parsing(x.api, x.reply) for x in failures], Parsers.of(self._api)
        for parsers in other_parsers(ours, with_tools=record.has_tools):
            api = parsers.applied_to(self._api)
            with suppress(InvalidRequestError, GenerationError):
                other = await api.reply_to(record.body)
                if (parsing := _parsing(api, other)) not in tried:
                    tried.append(parsing)
                    if (await Replay(api, record, other).run()).verdict != "altered":
                        return f"Other parsers made it: try {parsers.flags_unlike(ours)}."
        return None

    def _missing_parser(self, record: Record) -> str | None:
        """If this run lacks a parser that the record needs, a difference proves nothing."""
        if record.settings:
            return None
        if record.has_tools and not self._api.tool_call_parser:
            return "It has tools and does not match, and this run has no --tool-call-parser."
        if record.has_reasoning and not self._model.reasoning_parser:
            return "It has a reasoning field, and this run has no --reasoning-parser."
        return None


def _other_model(theirs: str, ours: str, hint: str = "") -> Outcome:
    return Outcome(
        "other_settings",
        f"Other weights, adapters or settings made it: its fingerprint is {brief(theirs)}, "
        f"and this model's is {brief(ours)}.{hint} {_FLAGS_TO_TRY}",
    )


def _parsing(api: Api, reply: Reply) -> tuple[object, ...]:
    """Returns a key that is equal for parsers that would give the same reply."""
    constraints = (request.constraints for request in reply.requests)
    return api.tool_call_parser, *((one.layout, one.given) for one in constraints)
