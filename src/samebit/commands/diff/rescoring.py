"""Compares a stored run with what another model would answer, without generating its answers."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeAlias

from samebit.commands.batch.window import process_in_order
from samebit.commands.diff.answers import Answer, Exchange, answers_of, failed
from samebit.commands.diff.comparison import (
    Comparison,
    around,
    compare,
    whole,
)
from samebit.commands.diff.own_models import OwnModels
from samebit.commands.diff.report import Report
from samebit.commands.diff.scoring import Scorer
from samebit.commands.diff.store import Row, Store
from samebit.commands.verify.pooled import PooledRecord
from samebit.commands.verify.records import Record
from samebit.entrypoints.server.openai.api import Api
from samebit.errors import GenerationError, InvalidRequestError

# The arguments of `Report.add`.
Rescored: TypeAlias = tuple[Comparison, list[float], list[bool]]


def rescore(
    store: Store, own_models: OwnModels, report: Report, open_api: Callable[[], Api]
) -> None:
    report.lacks(own_models.score("a", partial(_lacks_logprobs, store), _own_logprobs))
    with open_api() as api:
        store.fingerprints["b"] |= {
            own.system_fingerprint: str(own) for own in api.manifest().models
        }

        def start(row: Row) -> tuple[int, Coroutine[Any, Any, list[Rescored]]]:
            return store.held_bytes(row), _rescored(store, api, row)

        def add(results: list[Rescored]) -> None:
            for result in results:
                report.add(*result)

        asyncio.run(process_in_order(store.rows("a"), start, add, own_models.batch_size))


def _stored_logprobs(store: Store, row: Row, exchange: Exchange) -> list[list[float]]:
    """Returns each choice's logprobs, if the record has those of the raw logits."""
    model = exchange.record and store.model_of(row, exchange.record.fingerprint)
    is_raw = not (model and "logprobs_mode" in model.settings)
    return [[next(iter(x.values())) for x in own.logprobs if is_raw] for own in exchange.answers]


def _lacks_logprobs(store: Store, row: Row, exchange: Exchange) -> bool:
    pairs = zip(exchange.answers, _stored_logprobs(store, row, exchange), strict=True)
    return any(
        answer.token_ids and not (known or answer.prompt_logprobs) for answer, known in pairs
    )


async def _own_logprobs(_: Row, exchange: Exchange, scorer: Scorer) -> list[list[float]]:
    found = []
    for choice, ids in enumerate(answer.token_ids for answer in exchange.answers):
        entries = await scorer.logprobs(choice, ids) if ids else []
        found.append([entry[i].logprob for i, entry in zip(ids, entries, strict=True)])
    return found


async def _rescored(store: Store, api: Api, row: Row) -> list[Rescored]:
    exchange = store.exchange(row)
    record, answers = exchange.record, exchange.answers
    results: list[Rescored]
    try:
        if record is None:
            results = [_skipped(answers[0], "It holds an error, and no answer.")]
        elif isinstance(record, PooledRecord):
            pairs = zip(answers, await _pooled_again(api, record), strict=False)
            results = [(*compare(*pair), []) for pair in pairs]
        elif _needs_generating(store, api, row, record, answers):
            scorer = await Scorer.of(api, record, _name_in(api, record))
            pairs = zip(answers, await scorer.answers(answers), strict=False)
            results = [(*compare(*pair), []) for pair in pairs]
        else:
            scorer = await Scorer.of(api, record, _name_in(api, record))
            known = row.scores or _stored_logprobs(store, row, exchange)
            each = enumerate(zip(answers, known, strict=True))
            results = [await _rescored_choice(scorer, choice, *own) for choice, own in each]
    except (InvalidRequestError, GenerationError) as error:
        results = [(*compare(answer, failed(str(error))), []) for answer in answers]
    for choice, (found, *_) in enumerate(results):
        found.custom_id, found.choice, found.prompt = row.name, choice, exchange.prompt
        if found.a:
            found.a.place = row.place
    return results


def _needs_generating(
    store: Store, api: Api, row: Row, record: Record, answers: list[Answer]
) -> bool:
    """Scoring an answer's tokens says nothing of its prompt's logprobs, or of how it is parsed."""
    model = store.model_of(row, record.fingerprint)
    made = model.model_dump() if model else record.settings
    served, _ = api.find(_name_in(api, record), "generate")
    parsers = {"reasoning_parser": served.engine.model.reasoning_parser}
    parsers |= {"tool_call_parser": served.tool_call_parser} if record.has_tools else {}
    has_other_parsers = any(made.get(name, own) != own for name, own in parsers.items())
    return has_other_parsers or any(own.prompt_logprobs or not own.token_ids for own in answers)


async def _rescored_choice(
    scorer: Scorer, choice: int, answer: Answer, known: list[float]
) -> Rescored:
    """Returns also each token's shift, and whether it is this model's likeliest."""
    ids = answer.token_ids
    try:
        scorer.check_vocabulary(answer)
    except InvalidRequestError as error:
        return _skipped(answer, f"{error} Run the requests on it, and compare the two runs.")
    scores = await scorer.logprobs(choice, ids)
    own = [entry[i] for i, entry in zip(ids, scores, strict=True)]
    shifts = [ours.logprob - theirs for ours, theirs in zip(own, known, strict=False)]
    agrees = [score.rank == 1 for score in own]
    if (parting := await scorer.parting(choice, answer, scores)) is None:
        if not any(shifts):
            return Comparison(kind="equal"), shifts, agrees
        first = next(place for place, shift in enumerate(shifts) if shift)
        found = Comparison(
            kind="drifted", token=first, shift=max(map(abs, shifts)), a=whole(answer)
        )
        return found, shifts, agrees
    place, drawn = parting
    start, end = (len(scorer.text_of(ids[:count])) for count in (place, place + 1))
    a = around(text := scorer.text_of(ids), start, end)
    a.seed, a.finish_reason = answer.seed, answer.finish
    b = around(text[:start], start, start)
    if place < len(ids):
        a.token_id, a.token, b.other_logprob = (
            ids[place],
            own[place].decoded_token,
            own[place].logprob,
        )
        a.logprob = known[place] if known else None
    if place < len(scores) and drawn in scores[place]:
        b.token, b.logprob = scores[place][drawn].decoded_token, scores[place][drawn].logprob
    else:
        b.token, b.logprob = await scorer.token_after(choice, ids[:place], drawn)
    b.token_id, b.at = drawn, b.token or ""
    if place < len(answer.logprobs) and b.token != a.token and known:
        a.other_logprob = answer.logprobs[place].get(b.token or "")
    found = Comparison(kind="parted", token=place, character=start, a=a, b=b)
    return found.with_shift(), shifts, agrees


async def _pooled_again(api: Api, record: PooledRecord) -> list[Answer]:
    reply = await api.pool(record.body.model_copy(update={"model": _name_in(api, record)}))
    return answers_of(record._replace(reply=await reply.whole()))


def _name_in(api: Api, record: Record | PooledRecord) -> str | None:
    """A request goes to the model or adapter of its name, or else to the first that suits it."""
    name = record.body.model
    return name if any(name in own.registry.names for own in api.models) else None


def _skipped(answer: Answer, why: str) -> Rescored:
    return Comparison(kind="skipped", note=why, a=whole(answer)), [], []
