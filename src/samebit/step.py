"""What the scheduler and the runner say to each other. All of it is immutable."""

from dataclasses import dataclass
from typing import NamedTuple

from samebit.sampling.draw import Draw, Pick


@dataclass(frozen=True, slots=True)
class ModelInput:
    """All that the model is given for some consecutive positions of a sequence.

    A block's cache key hashes every field of this class, so nothing can reach the model without
    reaching the key.
    """

    start: int
    token_ids: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Query(NamedTuple):
    """A question for the logits of one row."""

    row: int
    token: int | Draw  # a known token to score, or how to draw one
    top_count: int | None  # how many alternatives to list; None for no logprobs at all


class Chunk(NamedTuple):
    """One sequence's part of a step. Its queries count rows from its own first."""

    sequence_id: int
    input: ModelInput
    blocks: tuple[int, ...]  # hold positions 0 to input.end
    queries: tuple[Query, ...]


class StepPlan(NamedTuple):
    chunks: tuple[Chunk, ...]


class ChunkResult(NamedTuple):
    """A pick for each query, or the reason why the chunk's cache writes must not be trusted."""

    picks: tuple[Pick, ...] = ()
    error: str | None = None


class StepResult(NamedTuple):
    chunks: tuple[ChunkResult, ...]  # in the plan's order
