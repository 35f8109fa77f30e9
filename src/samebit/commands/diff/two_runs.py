"""Compares two stored runs, request by request."""

from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from typing import Any

from samebit.commands.diff.answers import Answer, Exchange
from samebit.commands.diff.comparison import Comparison, compare, first_difference, whole
from samebit.commands.diff.own_models import OwnModels
from samebit.commands.diff.report import Report
from samebit.commands.diff.scoring import Scorer
from samebit.commands.diff.store import Row, Store
from samebit.errors import InvalidRequestError

_OTHER_VOCABULARY = "other vocabulary"


def compare_runs(store: Store, own_models: OwnModels, report: Report) -> None:
    store.pair()
    for side in ("a", "b"):
        report.notes += own_models.score(
            side, partial(_lacks_scores, store), partial(_scores, store)
        )
    for row in store.rows("a"):
        _compare(store, report, row, store.row(row.partner) if row.partner else None)
    for row in store.rows("b", "partner is null"):
        _compare(store, report, None, row)


def _compare(store: Store, report: Report, *rows: Row | None) -> None:
    a, b = (store.exchange(row) if row else None for row in rows)
    row, exchange = rows[0] or rows[1], a or b
    assert row and exchange
    pairs = zip_longest(a.answers if a else (), b.answers if b else ())
    for choice, (x, y) in enumerate(pairs):
        if x and y:
            found, shifts = compare(x, y)
            _fill_in(found, [((own and own.scores) or {}).get(str(choice)) for own in rows])
        else:
            found, shifts = Comparison(kind="only_in_a" if x else "only_in_b"), []
            found.a, found.b = x and whole(x), y and whole(y)
        if a and b and a.record and b.record and a.key != b.key:
            found.note = "The requests differ."
        for branch, own in zip((found.a, found.b), rows, strict=True):
            if branch and own:
                branch.place = own.place
        found.custom_id, found.choice, found.prompt = row.name, choice, exchange.prompt
        report.add(found, shifts)


def _fill_in(found: Comparison, scores: list[Any]) -> None:
    """Adds what `_scores` found in either run."""
    if found.kind != "parted" or not (found.a and found.b):
        return
    for own, other, given in ((found.a, found.b, scores[0]), (found.b, found.a, scores[1])):
        if _OTHER_VOCABULARY in scores:
            found.token = own.token = own.token_id = own.logprob = own.other_logprob = None
        elif given:
            (own.token, own.logprob), (other.token, own.other_logprob) = given
    found.with_shift()


def _partings(store: Store, row: Row, ours: Exchange) -> Iterator[tuple[int, Answer, Answer, int]]:
    """Yields each choice that has ids in both runs and parts, with the place."""
    theirs = store.exchange(store.row(row.partner)).answers if row.partner else []
    for choice, (own, other) in enumerate(zip(ours.answers, theirs, strict=False)):
        place = first_difference(own, other)
        if own.token_ids and other.token_ids and place is not None:
            yield choice, own, other, place


def _lacks_scores(store: Store, row: Row, exchange: Exchange) -> bool:
    branches = (compare(own, other)[0].a for _, own, other, _ in _partings(store, row, exchange))
    return any(branch and branch.other_logprob is None for branch in branches)


async def _scores(store: Store, row: Row, exchange: Exchange, scorer: Scorer) -> object:
    """Returns, by choice, the text and logprob of this run's token and of the other's."""
    found: dict[int, object] = {}
    for choice, own, other, place in _partings(store, row, exchange):
        try:
            scorer.check_vocabulary(other)
        except InvalidRequestError:
            found[choice] = _OTHER_VOCABULARY
            continue
        tokens = (next(iter(one.token_ids[place:]), None) for one in (own, other))
        found[choice] = [await scorer.token_after(choice, own.token_ids[:place], i) for i in tokens]
    return found
