"""Plans each step, and commits its results to the sequences."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.sampling import SamplerOutput
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.budget import SchedulerLimits, StepBudget
from samebit.scheduler.sequence import Finish, Sequence
from samebit.scheduler.waiting import WaitingQueue
from samebit.step import Chunk, ChunkResult, StepPlan, StepResult, Transfer

# Returns draft tokens, given the most that each decoding sequence could use and the number of rows
# already in the step. Nothing that it returns can change an answer.
Propose: TypeAlias = Callable[[Mapping[Sequence, int], int], Mapping[Sequence, list[int]]]


@dataclass
class SchedulerCounts:
    """The scheduler's counters since start-up, for metrics.

    The prefix cache's counters cover only each sequence's first chunk.
    """

    preemptions: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    swapped_out_blocks: int = 0
    swapped_in_blocks: int = 0
    disk_read_blocks: int = 0
    swap_failures: int = 0
    encoded_tiles: int = 0

    @classmethod
    def total(cls, parts: Iterable[Self]) -> Self:
        return cls(**sum((Counter(vars(own)) for own in parts), Counter[str]()))


class Progress(NamedTuple):
    """What one step added to a sequence. A finish or an error means that it has been removed."""

    sequence: Sequence
    prompt_samples: tuple[SamplerOutput, ...] = ()
    samples: tuple[SamplerOutput, ...] = ()
    finish: Finish | None = None
    error: str | None = None
    pooled: NDArray[np.float32] | None = None


class Encoding(NamedTuple):
    """A sequence that waits for the vision encoder, and how many tokens' time that may take."""

    sequence: Sequence
    tokens: float


class Scheduler:
    """Plans each step by priority and then by arrival, with chunked prefill and preemption.

    A sequence is admitted only when all running ones have been given all their uncomputed tokens.
    So at most the last running sequence is in mid-prompt, and prefill never displaces decoding.
    Drafts get the rest of the token budget. The pool must have room for the longest sequence, so
    that the most urgent can always advance.

    A sequence whose grammar mask is not ready keeps its place and skips the step, so a plan may be
    empty. So does one whose next image is not encoded, and the encoder then gets its budget.
    """

    def __init__(self, limits: SchedulerLimits, tables: BlockTables) -> None:
        self.limits = limits
        self.tables = tables
        self.pool = tables.pool
        self.counts = SchedulerCounts()
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.encoding: Encoding | None = None  # in the step that was planned last

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        longest = sequence.prompt.end + sequence.max_tokens
        assert sequence.num_tokens and self.tables.blocks_for(longest) <= self.pool.capacity
        self.waiting.add(sequence)

    def remove(self, sequence: Sequence, failed: Collection[Transfer] = ()) -> None:
        """Removes a sequence, if it is still there, and frees its blocks. Only between steps."""
        self.waiting.discard(sequence)
        self.running.pop(sequence.id, None)
        self.tables.detach(sequence, failed)

    def schedule(self, propose: Propose | None = None) -> StepPlan:
        preemptions = self.counts.preemptions
        for sequence in list(self.running.values()):
            self._make_room(sequence)
        running = self.running.values()
        streaming = any(s.output_ids and s.num_tokens - s.num_computed_tokens == 1 for s in running)
        budget = StepBudget(self.limits, streaming=streaming)
        in_order = sorted(running, key=lambda s: s.num_tokens - s.num_computed_tokens > 1)
        ends = {sequence: budget.take(sequence) for sequence in in_order}
        ends = {sequence: end for sequence, end in ends.items() if sequence.can_sample()}
        if self.waiting and self.counts.preemptions == preemptions:
            ends |= self._admit(budget)
        ends = {own: end for own, end in ends.items() if end > own.num_computed_tokens}
        self.encoding = self._next_encoding(budget)
        drafts = self._draft(propose, ends, budget.tokens)
        chunks = tuple(
            self.tables.place(sequence, sequence.chunk(end, drafts.get(sequence, ())))
            for sequence, end in ends.items()
        )
        return self.transfers()._replace(chunks=chunks)

    def transfers(self) -> StepPlan:
        """Returns a step that only saves blocks."""
        return StepPlan((), self.tables.spills, self.tables.used_files)

    def commit(self, plan: StepPlan, result: StepResult) -> list[Progress]:
        """Returns the progress of each chunk, in the plan's order."""
        self.tables.commit_spills(set(result.failed_spills))
        self.counts.swapped_out_blocks += _in_swap(plan.spills) - _in_swap(result.failed_spills)
        self.counts.swap_failures += len(result.failed_spills)
        progress = list(map(self._commit_chunk, plan.chunks, result.chunks))
        for step in progress:
            if step.finish or step.error:
                self.remove(step.sequence)
        return progress

    def check_invariants(self) -> None:
        self.tables.check_invariants(self.running.values())
        assert len(self.running) <= min(self.limits.max_sequences, self.limits.max_step_tokens)
        assert not any(sequence.num_computed_tokens for sequence in self.waiting.values())

    def _next_encoding(self, budget: StepBudget) -> Encoding | None:
        """One sequence has the encoder until its last image, or another could evict its tiles."""
        running = self.running.values()
        left = (
            s
            for s in running
            if s.prompt.images and s.prompt.images[-1].end > s.num_computed_tokens
        )
        if (first := min(left, key=lambda own: own.priority, default=None)) is None:
            return None
        is_waiting = (span := first.missing_image) and span.start <= first.num_computed_tokens
        return Encoding(first, budget.encoder_tokens) if is_waiting else None

    def _make_room(self, sequence: Sequence) -> None:
        """Allocates blocks for new tokens. It preempts the least urgent and youngest, even this."""
        while sequence.id in self.running and not self.tables.extend(sequence, sequence.num_tokens):
            self._requeue(max(reversed(self.running.values()), key=lambda own: own.priority))
            self.counts.preemptions += 1

    def _requeue(self, sequence: Sequence, failed: Collection[Transfer] = ()) -> None:
        """Moves a sequence to the head of the queue. It will resume from the prefix cache."""
        self.remove(sequence, failed)
        self.waiting.add(sequence, first=True)

    def _admit(self, budget: StepBudget) -> dict[Sequence, int]:
        """Starts waiting sequences. Returns the position where each one's chunk ends."""
        running, tables, limits, ends = self.running.values(), self.tables, self.limits, {}
        writers = {key: sequence for sequence in running for key in tables.unwritten_keys(sequence)}
        lookups, listed = 0, sum(sequence.num_listed_ids for sequence in running)
        fair_share = limits.max_step_listed_ids // limits.max_sequences
        for sequence in islice(self.waiting.values(), limits.max_sequences - len(running)):
            if not (budget.is_open and budget.fits(sequence)) or lookups >= limits.max_step_lookups:
                break
            lists_too_many = (
                listed >= limits.max_step_listed_ids and sequence.num_listed_ids > fair_share
            )
            if lists_too_many or not sequence.can_sample():
                continue  # it keeps its place
            lookups += tables.blocks_for(sequence.num_tokens)
            if tables.waits(sequence, writers):
                continue
            if not tables.attach(sequence):
                break
            ends[sequence] = budget.take(sequence)
            writers |= dict.fromkeys(tables.unwritten_keys(sequence), sequence)
            listed += sequence.num_listed_ids
        for sequence in ends:
            self.waiting.discard(sequence)
            self.running[sequence.id] = sequence
        return ends

    def _draft(
        self, propose: Propose | None, ends: Mapping[Sequence, int], budget: int
    ) -> dict[Sequence, list[int]]:
        """Returns each sequence's drafts. They use spare rows and blocks, and never preempt."""
        room = {
            sequence: limit
            for sequence, end in ends.items()
            if (sequence.expected_ids or (propose and sequence.output_ids))
            and end == sequence.num_tokens
            and (limit := min(budget, sequence.max_tokens - len(sequence.output_ids) - 1)) > 0
        }
        if room and (listed := sum(sequence.num_listed_ids for sequence in room)):
            limit = self.limits.max_step_listed_ids // listed
            room = {sequence: min(rows, limit) for sequence, rows in room.items() if limit}
        offers = {
            sequence: list(sequence.expected_drafts) for sequence in room if sequence.expected_ids
        }
        if propose:
            others = {
                sequence: limit for sequence, limit in room.items() if not sequence.expected_ids
            }
            offers |= propose(others, self.limits.max_step_tokens - budget)
        drafts = {}
        for sequence, proposed in offers.items():
            tokens = _while_ready(sequence, proposed[: min(room[sequence], budget)])
            while not self.tables.extend(sequence, sequence.num_tokens + len(tokens)):
                tokens.pop()
            drafts[sequence] = tokens
            budget -= len(tokens)
        return drafts

    def _commit_chunk(self, chunk: Chunk, result: ChunkResult) -> Progress:
        sequence = self.running[chunk.sequence_id]
        if result.failed_restores:
            self.counts.swap_failures += len(result.failed_restores)
            self._requeue(sequence, result.failed_restores)
        if result.failed_restores or result.error:
            return Progress(sequence, error=result.error)
        scores = sum(isinstance(request.token, int) for request in chunk.logits_requests)
        sequence.scored += scores
        known_end = chunk.input.end - chunk.drafts
        drafts = chunk.input.token_ids[known_end - chunk.input.start :]
        samples, finish = _accept(sequence, result.samples[scores:], drafts)
        self._count(sequence, chunk, samples, drafts)
        self.tables.advance(sequence, known_end + max(0, len(samples) - 1))
        is_full = len(sequence.output_ids) == sequence.max_tokens
        if not finish and is_full and sequence.num_computed_tokens >= sequence.prompt.end:
            finish = Finish("length")
        is_pooled = finish and sequence.pooled_position is not None
        pooled = result.hidden[0] if is_pooled and result.hidden is not None else None
        return Progress(sequence, result.samples[:scores], samples, finish, pooled=pooled)

    def _count(
        self,
        sequence: Sequence,
        chunk: Chunk,
        samples: tuple[SamplerOutput, ...],
        drafts: tuple[int, ...],
    ) -> None:
        counts = self.counts
        if restores := chunk.restores:
            counts.swapped_in_blocks += _in_swap(restores)
            counts.disk_read_blocks += len(restores) - _in_swap(restores)
        if drafts:
            counts.drafts += 1
            counts.draft_tokens += len(drafts)
            counts.accepted_tokens += sum(
                p.token_id == d for p, d in zip(samples, drafts, strict=False)
            )
        if sequence.cached_tokens is None:
            sequence.cached_tokens = chunk.input.start
            if self.tables.caching:
                counts.cache_query_tokens += sequence.prompt.end
                counts.cache_hit_tokens += chunk.input.start


def _in_swap(transfers: Collection[Transfer]) -> int:
    return sum(isinstance(transfer.page, int) for transfer in transfers)


def _while_ready(sequence: Sequence, drafts: list[int]) -> list[int]:
    """Returns the drafts before the first one whose grammar mask is not ready."""
    counts = takewhile(lambda count: sequence.can_sample(drafts[:count]), range(1, len(drafts) + 1))
    return drafts[: max(counts, default=0)]


def _accept(
    sequence: Sequence, samples: tuple[SamplerOutput, ...], drafts: tuple[int, ...]
) -> tuple[tuple[SamplerOutput, ...], Finish | None]:
    """Appends samples to the output until one finishes it or differs from its draft.

    Every output token passes through here, with or without speculation.
    """
    for index, sample in enumerate(samples):
        sequence.output_ids.append(sample.token_id)
        finish = sequence.stop_checker.accept(sample.token_id) or _finish_on_mismatch(sequence)
        if finish or drafts[index : index + 1] != (sample.token_id,):
            return samples[: index + 1], finish
    return samples, None


def _finish_on_mismatch(sequence: Sequence) -> Finish | None:
    """Ends a sequence with `expected_ids` at the first sampled token that differs from them."""
    count = len(sequence.output_ids)
    if sequence.expected_ids and sequence.expected_ids[count - 1 : count] != (
        sequence.output_ids[-1],
    ):
        return Finish("abort")
    return None
