"""Adapts the number of draft tokens to their acceptance rate and the engine's load."""

import logging
import time
from collections.abc import Callable, Container, Iterable, Mapping
from collections.abc import Sequence as Items
from typing import NamedTuple

from samebit.sampling import allows
from samebit.scheduler.scheduler import Progress
from samebit.scheduler.sequence import Sequence
from samebit.speculation.cost_model import (
    PROBE_SHARE,
    AcceptanceRates,
    DraftCost,
    MachineBalance,
    StepCost,
    pass_cost,
)
from samebit.speculation.drafter import Drafter, DraftToken
from samebit.step import StepPlan, StepResult

logger = logging.getLogger(__name__)

# A drafter's catch-up cost is spread over a sequence's remaining tokens, up to this many.
HORIZON_TOKENS = 128
LONGEST_PAUSE_STEPS = 4096
# Lookups that find nothing may take this share of the time. Beyond it, a sequence skips some steps.
_LOOKUP_SHARE, _LONGEST_REST_STEPS = 0.01, 4
_NEARLY_SURE = 0.99  # no draft is looked for if even this acceptance rate would not pay


class _Offer(NamedTuple):
    """A drafter's token, and its chance to be accepted if the drafts before it are."""

    drafter: Drafter
    token: DraftToken
    rate: float


class Speculator:
    """Asks drafters for tokens in each step, for as long as they are expected to save time.

    Lookups, which cost nothing, are asked first. A model, of which there is at most one, is asked
    only where they have no likely token.
    """

    def __init__(
        self,
        drafters: Items[Drafter],
        max_draft_tokens: int,
        vocab_size: int,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.drafters, self._clock = drafters, clock
        self.wants_hidden = any(drafter.wants_hidden for drafter in drafters)
        self._lookups = [drafter for drafter in drafters if not drafter.cost]
        self._model = next((drafter for drafter in drafters if drafter.cost), None)
        self._max_draft_tokens = max_draft_tokens
        self._vocab_size = vocab_size
        self._acceptance = {drafter: AcceptanceRates(drafter.cost) for drafter in drafters}
        self._balance = MachineBalance()
        self._model_cost = DraftCost(self._model.cost if self._model else 0.0)
        # This step's for each position, even those not verified.
        self._offers: dict[Sequence, list[list[_Offer]]] = {}
        self._rests: dict[int, int] = {}  # steps until a sequence's next slow lookup
        self._step_seconds = 1.0
        self._probe_credit = 0.0
        self._failures = 0
        self._paused_steps = 0

    def propose(self, room: Mapping[Sequence, int], rows: int) -> dict[Sequence, list[int]]:
        """Implements the scheduler's `Propose`. If a drafter fails, there are no drafts."""
        # A step costs at least one pass, even if the balance is wrong.
        self._probe_credit = min(self._probe_credit + PROBE_SHARE, 0.0)
        if self._paused_steps:
            self._paused_steps -= 1
            return {}
        is_plain = self._balance.needs_plain_step and rows == len(room)
        if is_plain or not room or self._balance.is_loaded(rows):
            return {}
        try:
            return self._draft(room, StepCost(rows, self._balance.rows))
        except Exception:
            if not self._failures:
                logger.exception("The drafter failed. Answers are unaffected, but may be slower.")
            # Starting again can cost a whole prefill, so each failure lengthens the pause.
            self._failures += 1
            self._paused_steps = min(16**self._failures, LONGEST_PAUSE_STEPS)
            self.retain(())
            return {}

    def learn(self, plan: StepPlan, outcome: StepResult, progress: Iterable[Progress]) -> None:
        """Updates the timing and acceptance estimates from a finished step."""
        rows = [len(chunk.input.token_ids) for chunk in plan.chunks]
        if rows and sum(rows) == sum(1 + chunk.drafts for chunk in plan.chunks):
            self._balance.record(len(rows), sum(rows), outcome.seconds)
            self._model_cost.compare(outcome.seconds / pass_cost(sum(rows), self._balance.rows))
            self._step_seconds = outcome.seconds
        for step, result in zip(progress, outcome.chunks, strict=True):
            offered = self._offers.get(step.sequence, ())
            for offers, sample in zip(offered, step.samples, strict=False):
                for drafter, token, _ in offers:
                    self._acceptance[drafter].record(token, token.token_id == sample.token_id)
            if self._model and step.samples and result.hidden is not None:
                hidden = result.hidden[len(step.prompt_samples) :][: len(step.samples)]
                self._model.observe(step.sequence, hidden)
            for drafter in self.drafters if step.finish else ():
                drafter.remember(step.sequence)

    def retain(self, running: Container[int]) -> None:
        """Ends a step. Drops the state of every sequence whose id is not in `running`."""
        self._offers = {}
        self._rests = {key: left - 1 for key, left in self._rests.items() if left}
        self._model_cost.forget_rounds()
        for drafter in self.drafters:
            drafter.retain(running)

    def reset_prefix_cache(self) -> None:
        for drafter in self.drafters:
            drafter.reset_prefix_cache()

    def close(self) -> None:
        for drafter in self.drafters:
            drafter.close()

    def _draft(
        self, room: Mapping[Sequence, int], step_cost: StepCost
    ) -> dict[Sequence, list[int]]:
        drafts: dict[Sequence, list[int]] = {sequence: [] for sequence in room}
        chances = dict.fromkeys(room, 1.0)  # that all of a sequence's drafts so far are accepted
        while chances := {
            s: own for s, own in chances.items() if step_cost.pays(own * _NEARLY_SURE, 1)
        }:
            so_far, best = (
                {sequence: drafts[sequence] for sequence in chances},
                dict[Sequence, _Offer](),
            )
            for sequence in chances:
                self._offers.setdefault(sequence, []).append([])
            for drafter in self._lookups:
                self._ask(drafter, self._awake(drafter, so_far), best)
            if self._model and self._model.is_ready:
                self._ask_model(self._model, so_far, chances, room, step_cost, best)
            continuing = {}
            for sequence, (drafter, token, rate) in best.items():
                chance, own = chances[sequence] * rate, drafts[sequence]
                on_trial = self._acceptance[drafter].trials_left and not own
                if on_trial or step_cost.pays(chance, 1):
                    step_cost.add_row(chance)
                    own.append(token.token_id)
                    has_room = len(own) < min(room[sequence], self._max_draft_tokens)
                    if has_room and sequence.can_sample(own):
                        continuing[sequence] = chance
            chances = continuing
        self._rest([sequence for sequence in self._offers if not drafts[sequence]], len(room))
        return drafts

    def _awake(
        self, lookup: Drafter, drafts: Mapping[Sequence, list[int]]
    ) -> Mapping[Sequence, list[int]]:
        if not lookup.lookup_seconds:
            return drafts
        return {sequence: own for sequence, own in drafts.items() if sequence.id not in self._rests}

    def _rest(self, fruitless: Iterable[Sequence], streams: int) -> None:
        seconds = streams * sum(lookup.lookup_seconds for lookup in self._lookups)
        steps = min(int(seconds / (_LOOKUP_SHARE * self._step_seconds)), _LONGEST_REST_STEPS)
        for sequence in fruitless:
            self._rests.setdefault(sequence.id, steps)

    def _ask(
        self, drafter: Drafter, drafts: Mapping[Sequence, list[int]], best: dict[Sequence, _Offer]
    ) -> None:
        """Puts the drafter's tokens into `best`, where they are possible and more likely."""
        for sequence, token in drafter.propose(drafts).items():
            mask = sequence.allowed_bits(drafts[sequence])
            if 0 <= token.token_id < self._vocab_size and (
                not mask or allows(mask, token.token_id)
            ):
                offer = _Offer(drafter, token, self._acceptance[drafter].of(token))
                self._offers[sequence][-1].append(offer)
                if sequence not in best or offer.rate > best[sequence].rate:
                    best[sequence] = offer

    def _ask_model(
        self,
        model: Drafter,
        drafts: Mapping[Sequence, list[int]],
        chances: Mapping[Sequence, float],
        room: Mapping[Sequence, int],
        step_cost: StepCost,
        best: dict[Sequence, _Offer],
    ) -> None:
        known = {s: own for s, own in drafts.items() if model.has_proposal(s, own)}
        if known:
            self._ask(model, known, best)
        # A lookup's token is as good as the model's if it is less likely by no more than the cost.
        good_enough = self._acceptance[model].overall - self._model_cost.value
        unsure = {
            sequence: chance
            for sequence, chance in chances.items()
            if sequence not in known
            and (sequence not in best or best[sequence].rate < max(good_enough, 0.5))
        }
        is_first = not any(drafts.values())
        if chosen := self._select(model, unsure, room, step_cost, is_first=is_first):
            step_cost.drafting += self._round_cost(len(chosen))
            rows, started = sum(map(model.backlog, chosen)), self._clock()
            self._ask(model, {sequence: drafts[sequence] for sequence in chosen}, best)
            if rows == len(chosen):
                seconds = self._clock() - started
                self._model_cost.record_round(seconds / pass_cost(rows, self._balance.rows))

    def _select(
        self,
        model: Drafter,
        chances: Mapping[Sequence, float],
        room: Mapping[Sequence, int],
        step_cost: StepCost,
        *,
        is_first: bool,
    ) -> list[Sequence]:
        """Returns the sequences for which a round of the model should pay, or is worth testing."""
        acceptance = self._acceptance[model]
        if is_first and acceptance.trials_left:
            return list(chances)[: acceptance.trials_left]
        row_cost = self._model_cost.value / self._balance.rows
        backlogs = {sequence: row_cost * model.backlog(sequence) for sequence in chances}
        gains = {
            sequence: gain
            for sequence, backlog in backlogs.items()
            if step_cost.pays(
                gain := chances[sequence] * acceptance.overall,
                1,
                backlog / min(HORIZON_TOKENS, room[sequence]),
            )
        }
        if gains and step_cost.pays(sum(gains.values()), len(gains), self._round_cost(len(gains))):
            return list(gains)
        count = len(chances)
        could_pay = count and step_cost.pays(_NEARLY_SURE * count, count, self._round_cost(count))
        if not (is_first and could_pay) or self._probe_credit < 0:
            return []
        cheapest = min(backlogs, key=backlogs.__getitem__)
        self._probe_credit -= self._round_cost(1) + backlogs[cheapest]
        return [cheapest]

    def _round_cost(self, sequences: int) -> float:
        return self._model_cost.value * pass_cost(sequences, self._balance.rows)
