"""Computes the logprobs that records lack, each on the model that made it."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

from samebit.commands.batch.window import process_in_order
from samebit.commands.diff.answers import Exchange
from samebit.commands.diff.scoring import Scorer
from samebit.commands.diff.store import Row, Side, Store
from samebit.commands.runs.models import ManifestModels
from samebit.commands.verify.records import Record
from samebit.engine.manifest import Manifest
from samebit.errors import GenerationError, InvalidRequestError

Score: TypeAlias = Callable[[Row, Exchange, Scorer], Coroutine[Any, Any, object]]


class OwnModels(NamedTuple):
    """With no `models`, it computes nothing."""

    store: Store
    models: ManifestModels | None
    batch_size: int

    def score(self, side: Side, is_due: Callable[[Row, Exchange], bool], score: Score) -> list[str]:
        """Stores what `score` finds for each due record of a run. Returns notes on any failures."""
        if not self.models:
            return []
        store, failures = self.store, set[str | None]()
        each = ((row, store.exchange(row)) for row in store.rows(side, "manifest is not null"))
        due = (own for own in each if isinstance(own[1].record, Record) and is_due(*own))
        for number, group in groupby(due, lambda own: own[0].manifest):
            assert number
            self.models.load(manifest := store.manifest(number))
            start = partial(self._start, manifest, score)
            asyncio.run(process_in_order(group, start, failures.add, self.batch_size))
        self.models.close()
        reasons = sorted(filter(None, failures))
        return [f"Run {side.upper()} lacks some logprobs. {reason}" for reason in reasons]

    def _start(
        self, manifest: Manifest, score: Score, due: tuple[Row, Exchange]
    ) -> tuple[int, Coroutine[Any, Any, str | None]]:
        return self.store.held_bytes(due[0]), self._scored(manifest, score, *due)

    async def _scored(
        self, manifest: Manifest, score: Score, row: Row, exchange: Exchange
    ) -> str | None:
        """Returns why it failed, if it did."""
        record = exchange.record
        assert self.models and isinstance(record, Record)
        if isinstance(api := self.models.find(manifest, record.fingerprint), str):
            return api
        names = {card["system_fingerprint"]: card["id"] for card in api.cards()}
        if not (name := names.get(api.engine.model.respelled(record.fingerprint))):
            return "Its adapter has changed."
        try:
            scorer = await Scorer.of(api, record, name)
            self.store.set_scores(row, await score(row, exchange, scorer))
        except (InvalidRequestError, GenerationError):
            return "Its model refuses some of its requests or answers."
        return None
