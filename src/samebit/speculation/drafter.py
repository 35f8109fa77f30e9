"""The interface that every speculation method implements."""

from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

from samebit.backends.base import Floats
from samebit.sampling import SamplerInput, SamplerOutput
from samebit.scheduler.sequence import Sequence

_CONFIDENCE_EDGES = (-1.6, -1.0, -0.6, -0.35, -0.15, -0.05)  # logprobs, from 20% to 95%


class DraftToken(NamedTuple):
    """A token that a drafter proposes, with the drafter's confidence in it."""

    token_id: int
    # A confidence class of the drafter's choosing. The speculator learns each one's acceptance
    # rate, starting from `prior`, or else from the drafter's overall rate.
    grade: Hashable
    prior: float | None = None


class Drafter:
    """The base class of speculation methods, which propose one token per sequence at a time."""

    # The estimated cost of its forward pass, as a fraction of the target's. Zero for a lookup.
    cost: float = 0.0
    lookup_seconds = 0.0  # roughly what a lookup takes for each sequence, if that is noticeable
    wants_hidden = False

    @property
    def is_ready(self) -> bool:
        """False while its weights are still being made."""
        return True

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        """Returns the token to follow each sequence and its drafts so far. It may omit some."""
        raise NotImplementedError

    def backlog(self, sequence: Sequence) -> int:
        """Returns how many rows the drafter must compute for this sequence's next draft."""
        return 1

    def has_proposal(self, sequence: Sequence, drafts: list[int]) -> bool:
        """Returns whether an earlier pass has already found the token after these drafts."""
        return False

    def observe(self, sequence: Sequence, hidden: Floats) -> None:
        """Takes the target's hidden state behind each new token, if `wants_hidden` is set."""

    def remember(self, sequence: Sequence) -> None:
        """Takes a sequence that has finished."""

    def retain(self, running: Container[int]) -> None:
        """Ends a step. Drops the state of every sequence whose id is not in `running`."""

    def reset_prefix_cache(self) -> None:
        """Forgets all that it has kept of earlier requests."""

    def close(self) -> None:
        """Stops any work on other threads."""


def graded(sample: SamplerOutput) -> DraftToken:
    """Returns a sample as a draft token, graded by its logprob."""
    assert sample.logprob is not None
    return DraftToken(sample.token_id, sum(sample.logprob > edge for edge in _CONFIDENCE_EDGES))


def within_vocabulary(given: SamplerInput, size: int) -> SamplerInput:
    """Drops the token ids that a drafter's smaller vocabulary lacks."""
    lists = ("prompt_ids", "output_ids", "banned_ids", "allowed_ids")
    kept: dict[str, Any] = {
        name: [i for i in ids if i < size] for name in lists if (ids := getattr(given, name))
    }
    return given._replace(biases=[bias for bias in given.biases if bias[0] < size], **kept)
