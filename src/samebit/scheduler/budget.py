"""How much of a sequence's gap one step may close."""

import math
from typing import NamedTuple

from samebit.scheduler.sequence import Sequence


class SchedulerLimits(NamedTuple):
    max_sequences: int
    max_step_tokens: int
    # The position at which a token's attention takes as long as all the rest of it.
    attention_depth: float = math.inf


class StepBudget:
    """Tokens, and for prompts that share the step with running streams, also time.

    Those streams wait for the whole step. So prompts then get the time of half a step's tokens at
    the start of a context, and a token deep in a long one counts for what it really takes.
    """

    def __init__(self, limits: SchedulerLimits, *, streaming: bool) -> None:
        self.tokens = limits.max_step_tokens
        self._time = limits.max_step_tokens / 2 if streaming else math.inf
        self._attention_depth = limits.attention_depth

    @property
    def is_open(self) -> bool:
        return self.tokens > 0 and self._time > 0

    def take(self, sequence: Sequence) -> int:
        """Returns the position that the sequence gets to."""
        count = min(sequence.known - sequence.computed, self.tokens)
        if count > 1:
            each = 1 + sequence.computed / self._attention_depth
            if count * each < self._time:
                self._time -= count * each
            else:
                count, self._time = max(1, int(self._time / each)), 0
        self.tokens -= count
        return sequence.computed + count
