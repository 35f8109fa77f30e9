"""One run of `samebit verify`: it loads each record's model, and checks records and chains."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from samebit.commands.batch.memory import image_bytes
from samebit.commands.batch.window import process_in_order
from samebit.commands.client.streams import Json
from samebit.commands.runs.files import Stored
from samebit.commands.runs.models import ManifestModels
from samebit.commands.verify.chains import ChainCheck
from samebit.commands.verify.outcome import Outcome
from samebit.commands.verify.pooled import PooledRecord
from samebit.commands.verify.records import Record, read_record
from samebit.commands.verify.row_ids import row_id_fault
from samebit.commands.verify.unchecked import unchecked_fields
from samebit.commands.verify.verifier import Verifier
from samebit.engine.args import EngineArgs
from samebit.engine.manifest import Manifest
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.options import ApiOptions
from samebit.errors import GenerationError, InvalidRequestError

FORMAT_VERSION = 1
_CHARACTER_BYTES = 16  # of memory, for a record and the reply that it is compared with

_Source: TypeAlias = Manifest | Literal["flags"] | None


class Result(NamedTuple):
    """One entry of the report: an `Outcome`, with its record's place."""

    file: Path
    line: int
    custom_id: str | int | None
    outcome: Outcome
    system_fingerprint: str | None = None  # these three are for an authentic record
    model: str | None = None
    unchecked: list[str] | None = None

    def as_json(self) -> Json:
        where = {"version": FORMAT_VERSION, "line": self.line, "custom_id": self.custom_id}
        verdict, reason, choice, token, *_ = self.outcome
        return where | {
            "verdict": verdict,
            "reason": reason,
            "choice": choice,
            "token": token,
            "file": str(self.file),
            "system_fingerprint": self.system_fingerprint,
            "model": self.model,
            "unchecked": self.unchecked,
        }


class Verification:
    """Checks records against their manifests' models, or with no `models` against the flags'."""

    def __init__(
        self, args: EngineArgs, options: ApiOptions, models: ManifestModels | None
    ) -> None:
        self._args, self._options, self._models = args, options, models
        self._named: Api | None = None  # the flags' model, once a record has needed it
        self._verifiers: dict[Api, Verifier] = {}

    def run(
        self, entries: Iterable[Stored], chains: ChainCheck, on_result: Callable[[Result], None]
    ) -> None:
        def start(entry: tuple[Stored, str | None]) -> tuple[int, Coroutine[Any, Any, Result]]:
            text = entry[0].text
            return _CHARACTER_BYTES * len(text) + image_bytes(text), self._verify(*entry)

        checked = ((stored, chains.add(stored)) for stored in entries)
        due = (own for own in checked if own[1] or own[0].problem or not own[0].is_manifest)
        for source, group in groupby(due, lambda own: self._source_of(own[0])):
            self._load(source)
            asyncio.run(process_in_order(group, start, on_result, self._args.total_num_seqs))
        for file, line, reason in chains.faults():
            on_result(Result(file, line, None, Outcome("altered", reason)))

    def close(self) -> None:
        if self._named:
            self._named.close()

    def _source_of(self, stored: Stored) -> _Source:
        """Returns what chooses an entry's model, or None if it needs none."""
        if not self._models:
            return "flags"
        return stored.manifest or (None if stored.problem or stored.is_chained else "flags")

    def _load(self, source: _Source) -> None:
        self._verifiers.clear()
        if self._models and isinstance(source, Manifest):
            self._models.load(source)
        elif source and not self._named:
            self._named = Api(self._args, self._options)

    async def _verify(self, stored: Stored, fault: str | None) -> Result:
        result = Result(stored.file, stored.line, stored.name, Outcome("authentic"))
        try:
            if stored.is_torn:
                raise InvalidRequestError(_TORN)
            if stored.problem:
                raise InvalidRequestError(stored.problem)
            if not self._source_of(stored):
                raise InvalidRequestError("Its manifest is missing. Give --manifest, or the MODEL.")
            if not stored.is_manifest:
                result = await self._replayed(stored, read_record(stored.given), result)
        except (InvalidRequestError, GenerationError) as error:
            result = result._replace(outcome=Outcome("unverifiable", str(error)))
        if not fault:
            return result
        outcome = result.outcome if result.outcome.verdict == "altered" else Outcome("altered")
        return Result(
            *result[:3], outcome._replace(reason=f"{fault} {outcome.reason or ''}".strip())
        )

    async def _replayed(
        self, stored: Stored, record: Record | PooledRecord, result: Result
    ) -> Result:
        manifest, api = stored.manifest, self._named
        described = manifest.model_of(record.fingerprint) if manifest else None
        if described and isinstance(record, Record) and not record.settings:
            names = {"reasoning_parser", "tool_call_parser", "max_model_len"}
            record = record._replace(settings=described.model_dump(include=names))
        if self._models and manifest:
            if isinstance(found := self._models.find(manifest, record.fingerprint), str):
                return result._replace(outcome=Outcome("other_settings", found))
            api = found
        assert api
        if api not in self._verifiers:
            self._verifiers[api] = Verifier(api)
        outcome, model = await self._verifiers[api].judge(record)
        if outcome.verdict == "authentic":
            fault = await asyncio.to_thread(row_id_fault, stored.given)
            outcome = fault or outcome
        elif outcome.verdict == "other_settings" and described and not self._models:
            hint = f"Its manifest names {described}. Without MODEL and its flags, that is used."
            outcome = outcome._replace(reason=f"{outcome.reason} {hint}")
        if outcome.verdict != "authentic":
            return result._replace(outcome=outcome)
        return Result(
            *result[:3], outcome, record.fingerprint, model, unchecked_fields(record.whole)
        )


_TORN = "It was cut short, as by a crash before its reply ended. A restart drops such a line."
