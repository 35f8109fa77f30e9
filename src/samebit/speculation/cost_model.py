"""Estimates which draft tokens save time. The unit of cost is one pass over the weights."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from samebit.speculation.drafter import DraftToken

# The fraction of all time that may go to unprofitable drafts, to notice when they improve.
PROBE_SHARE = 0.015
# A new drafter's first drafts are all verified, because its acceptance rate is unknown. The trial
# lasts for this many drafts, or as many as this cost buys.
TRIAL_DRAFTS, TRIAL_COST = 8, 2.0


def pass_cost(rows: float, balance: float) -> float:
    """Returns a forward pass's cost. At `balance` rows, compute time equals memory time."""
    return math.hypot(1, rows / balance)


class MachineBalance:
    """Estimates the batch size at which a step turns from memory-bound to compute-bound.

    The machine's speed drifts, so only consecutive steps are compared. Each candidate keeps a
    decaying sum of its errors in predicting the ratio of their times. Each error is capped, so that
    a stalled step has little effect.
    """

    _CANDIDATES = tuple(1.5 * 1.15**power for power in range(28))
    _INITIAL_ROWS = 6.0

    def __init__(self) -> None:
        self._errors = {
            rows: abs(math.log(rows / self._INITIAL_ROWS)) / 4 for rows in self._CANDIDATES
        }
        self._previous: tuple[int, int, float] | None = None
        self._drafted_steps, self._plain_step_interval = 0, 8
        self.rows = self._INITIAL_ROWS

    def is_loaded(self, rows: int) -> bool:
        """Whether a step of so many rows is mostly arithmetic, which no draft can save."""
        return rows > 1.5 * self.rows

    @property
    def needs_plain_step(self) -> bool:
        """Whether a step without drafts is due, for comparison. These become rarer over time."""
        return self._drafted_steps >= self._plain_step_interval

    def record(self, streams: int, rows: int, seconds: float) -> None:
        """Updates the estimate with the time of a decode-only step."""
        if rows == streams and self.needs_plain_step:
            self._plain_step_interval = min(self._plain_step_interval + 8, 128)
        self._drafted_steps = self._drafted_steps + 1 if rows > streams else 0
        previous, self._previous = self._previous, (streams, rows, seconds)
        if not previous or previous[0] != streams or previous[1] == rows:
            return
        _, old_rows, old_seconds = previous
        kept = 0.99 ** abs(math.log(rows / old_rows))  # steps of similar size tell little
        for candidate, errors in self._errors.items():
            expected = pass_cost(rows, candidate) / pass_cost(old_rows, candidate)
            error = abs(math.log(seconds / old_seconds / expected))
            self._errors[candidate] = kept * errors + min(error, 1.0)
        self.rows = min(self._errors, key=self._errors.__getitem__)


@dataclass
class _Rate:
    """A success rate with exponential decay. Its initial value has the weight of `trials`."""

    successes: float
    trials: float = 1.0

    def record(self, success: bool) -> None:
        self.successes = 0.98 * self.successes + success
        self.trials = 0.98 * self.trials + 1

    @property
    def value(self) -> float:
        return self.successes / self.trials


class AcceptanceRates:
    """The recent acceptance rate of draft tokens, overall and by confidence class (`grade`)."""

    def __init__(self, draft_cost: float) -> None:
        self._overall = _Rate(0.9)  # optimistic, so that a new drafter is tried
        self._rates: dict[Hashable, _Rate] = {}
        # A lookup needs no trial: its tokens are compared with the samples at no cost.
        trials = TRIAL_COST / max(draft_cost, TRIAL_COST / TRIAL_DRAFTS)
        self.trials_left = math.ceil(trials) if draft_cost else 0

    def record(self, token: DraftToken, accepted: bool) -> None:
        self._rate(token).record(accepted)
        self._overall.record(accepted)
        self.trials_left = max(0, self.trials_left - 1)

    def of(self, token: DraftToken) -> float:
        return self._rate(token).value

    def _rate(self, token: DraftToken) -> _Rate:
        if token.grade not in self._rates:
            prior, weight = (self.overall, 1) if token.prior is None else (token.prior, 3)
            self._rates[token.grade] = _Rate(prior * weight, weight)
        return self._rates[token.grade]

    @property
    def overall(self) -> float:
        return self._overall.value


class DraftCost:
    """The time of a drafter's pass, as a fraction of the target's in the same step.

    It starts from the ratio of their bytes, which leaves out attention and fixed costs.
    """

    def __init__(self, estimate: float) -> None:
        self.value = estimate
        self._seconds: list[float] = []

    def record_round(self, pass_seconds: float) -> None:
        self._seconds.append(pass_seconds)

    def compare(self, target_pass_seconds: float) -> None:
        """Moves toward this step's rounds, by no more than a stall could explain."""
        for seconds in self._seconds:
            self.value *= min(max(seconds / target_pass_seconds / self.value, 0.5), 2.0) ** 0.1

    def forget_rounds(self) -> None:
        self._seconds = []


class StepCost:
    """The expected cost and token yield of one step, as drafts are added to it."""

    def __init__(self, rows: int, balance: float) -> None:
        self.drafting = 0.0
        self._balance = balance
        self._rows = rows
        self._tokens = float(rows)

    @property
    def cost(self) -> float:
        return pass_cost(self._rows, self._balance) + self.drafting

    def pays(self, tokens: float, rows: int, drafting: float = 0.0) -> bool:
        """Returns whether these extra tokens, rows and drafting cost lower the cost per token."""
        extra = pass_cost(self._rows + rows, self._balance) + self.drafting + drafting - self.cost
        return tokens * self.cost > extra * self._tokens

    def add_row(self, chance: float) -> None:
        """Adds a draft token that is accepted with probability `chance`."""
        self._rows += 1
        self._tokens += chance
