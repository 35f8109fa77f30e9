"""Limits the work in one step, which is what splits long prompts into chunks."""

import math
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from samebit.scheduler.sequence import Sequence


class SchedulerLimits(NamedTuple):
    """The limits on the sequences, tokens and other work in one step."""

    max_sequences: int
    max_step_tokens: int
    # The time of a token at a given context length, relative to a prompt's first token.
    token_time: Callable[[float], float] = lambda _: 1.0
    # Limits on work that the token budget does not count, each worth about 0.1 s: the prompt blocks
    # that a step hashes and looks up, and the token ids that its sampler inputs list.
    max_step_lookups: int = 2**13
    max_step_listed_ids: int = 2**22
    # An encoder reads a text in one chunk. One that exceeds a step's tokens gets a step to itself.
    keeps_prompts_whole: bool = False


class StepBudget:
    """Divides a step's token budget among sequences, and caps prefill while others decode.

    Decoding sequences wait for the whole step. So when there are any (`streaming`), prompts get
    only the time that half a step's tokens take at the start of a context, and a token deep in a
    long context is charged its real cost.
    """

    def __init__(self, limits: SchedulerLimits, *, streaming: bool) -> None:
        self.tokens = limits.max_step_tokens
        self._time = limits.max_step_tokens / 2 if streaming else math.inf
        self.encoder_tokens = min(self.tokens, self._time)  # what a step's encoding may cost
        self._token_time = limits.token_time
        self._limits = limits
        self._reserved = 0  # tokens set aside so that `expected_ids` run in one chunk

    @property
    def is_open(self) -> bool:
        return self.tokens > self._reserved and self._time > 0

    def fits(self, sequence: Sequence) -> bool:
        """Whether a waiting sequence can start in this step."""
        can_cut, is_first = (
            not self._limits.keeps_prompts_whole,
            self.tokens == self._limits.max_step_tokens,
        )
        return can_cut or is_first or sequence.num_tokens <= self.tokens

    def take(self, sequence: Sequence) -> int:
        """Charges the sequence's next chunk to the budget. Returns the position where it ends.

        The chunk is empty if the sequence waits for the vision encoder, or behind one that did.
        """
        if self._limits.keeps_prompts_whole:
            self.tokens -= sequence.num_tokens
            return sequence.num_tokens
        if self.tokens <= 0:
            return sequence.num_computed_tokens
        count = min(
            sequence.num_tokens - sequence.num_computed_tokens, max(1, self.tokens - self._reserved)
        )

        if missing := sequence.missing_image:
            count = min(count, max(0, missing.start - sequence.num_computed_tokens))

        def time_of(tokens: int) -> float:
            return tokens * self._token_time(sequence.num_computed_tokens + tokens / 2)

        if count > 1:
            fitting = bisect_right(range(1, count + 1), self._time, key=time_of)
            self._time = self._time - time_of(count) if fitting == count else 0
            count = max(1, fitting)
        end = sequence.num_computed_tokens + count
        for span in sequence.prompt.images_within(end - 1, end) if count else ():
            count += (span.end - end) * span.is_two_way  # which cannot be cut
        self.tokens -= max(1, count)  # so that there is a row for each running sequence
        self._reserved += len(sequence.expected_drafts)
        return sequence.num_computed_tokens + count
