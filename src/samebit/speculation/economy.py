"""Decides which guesses are worth their time. Costs are in units of one pass over the weights."""

import math
from collections import defaultdict
from dataclasses import dataclass

# At about this many rows, a CPU's arithmetic takes as long as reading 16-bit weights does. Machines
# with more cores for their memory could afford more, so this errs towards fewer drafts.
BALANCED_ROWS = 6.0
# The share of all time that may go into drafts that look unprofitable, to see if they still are.
PROBE_SHARE = 0.02


# A new drafter's first guesses are all sent, since too little is known to turn any down: this many,
# or as many as this cost buys.
TRIAL_GUESSES, TRIAL_COST = 8, 2.0


def pass_cost(rows: float) -> float:
    return math.hypot(1, rows / BALANCED_ROWS)


@dataclass
class _Rate:
    """A share of successes that forgets. Its first value has the weight of one trial."""

    successes: float
    trials: float = 1.0

    def record(self, success: bool) -> None:
        self.successes = 0.98 * self.successes + success
        self.trials = 0.98 * self.trials + 1

    @property
    def value(self) -> float:
        return self.successes / self.trials


class Acceptance:
    """How often guesses have come true lately, for each grade."""

    def __init__(self, guess_cost: float) -> None:
        self._overall = _Rate(0.9)  # hopeful, so that a drafter gets tried
        self._rates: defaultdict[int, _Rate] = defaultdict(lambda: _Rate(self.overall))
        self.trials_left = math.ceil(TRIAL_COST / max(guess_cost, TRIAL_COST / TRIAL_GUESSES))

    def record(self, grade: int, came_true: bool) -> None:
        self._rates[grade].record(came_true)
        self._overall.record(came_true)
        self.trials_left = max(0, self.trials_left - 1)

    def of(self, grade: int) -> float:
        return self._rates[grade].value

    @property
    def overall(self) -> float:
        return self._overall.value


class Ledger:
    """One step's expected cost and yield. An addition pays if it lowers the cost of a token."""

    def __init__(self, rows: int) -> None:
        self.drafting = 0.0
        self._rows = rows
        self._tokens = float(rows)

    @property
    def cost(self) -> float:
        return pass_cost(self._rows) + self.drafting

    def pays(self, tokens: float, rows: int, drafting: float = 0.0) -> bool:
        extra = pass_cost(self._rows + rows) - pass_cost(self._rows) + drafting
        return tokens * self.cost > extra * self._tokens

    def add_row(self, chance: float) -> None:
        self._rows += 1
        self._tokens += chance
