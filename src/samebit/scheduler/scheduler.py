"""Decides what each step computes, and takes in what it produced."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

from samebit.cache.keys import BlockKey
from samebit.cache.pool import BlockPool
from samebit.sampling.draw import Draw, Pick
from samebit.scheduler.sequence import Finish, Sequence
from samebit.step import Chunk, ChunkResult, StepPlan, StepResult


class SchedulerLimits(NamedTuple):
    block_size: int
    max_sequences: int
    max_step_tokens: int
    prefix_caching: bool = True


@dataclass
class SchedulerCounts:
    """Totals since the start. The cache's count each sequence's first admission only."""

    preemptions: int = 0
    cache_query_tokens: int = 0
    cache_hit_tokens: int = 0


class Progress(NamedTuple):
    """What one step added to a sequence. With a finish or an error, the sequence is gone."""

    sequence: Sequence
    prompt_picks: tuple[Pick, ...] = ()
    picks: tuple[Pick, ...] = ()
    finish: Finish | None = None
    error: str | None = None


class Scheduler:
    """First come, first served, under one budget of tokens a step.

    A sequence is admitted only when all before it have had their whole gap, so at most the last
    running one is in mid-prompt, and decoding is never squeezed out. The pool must have room for
    the longest sequence: the oldest can then always advance.
    """

    def __init__(self, limits: SchedulerLimits, pool: BlockPool) -> None:
        self.limits = limits
        self.pool = pool
        self.counts = SchedulerCounts()
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        longest = len(sequence.prompt_ids) + sequence.max_tokens
        assert sequence.prompt_ids and self._blocks_for(longest) <= self.pool.capacity
        self.waiting[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        """Between steps only. Removing a sequence that has already gone is harmless."""
        self.waiting.pop(sequence.id, None)
        self.running.pop(sequence.id, None)
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0

    def schedule(self) -> StepPlan:
        preemptions = self.counts.preemptions
        for sequence in list(self.running.values()):
            self._make_room(sequence)
        if self.counts.preemptions == preemptions:
            self._admit()
        chunks, budget = [], self.limits.max_step_tokens
        for sequence in self.running.values():
            start = sequence.computed
            end = min(sequence.known, start + budget)
            budget -= end - start
            blocks, queries = tuple(sequence.blocks), sequence.queries(start, end)
            chunks.append(Chunk(sequence.id, sequence.input(start, end), blocks, queries))
        return StepPlan(tuple(chunks))

    def commit(self, plan: StepPlan, result: StepResult) -> list[Progress]:
        progress = list(map(self._commit_chunk, plan.chunks, result.chunks))
        for step in progress:
            if step.finish or step.error:
                self.remove(step.sequence)
        return progress

    def check_invariants(self) -> None:
        self.pool.check_invariants(sequence.blocks for sequence in self.running.values())
        assert len(self.running) <= min(self.limits.max_sequences, self.limits.max_step_tokens)
        assert not any(sequence.blocks or sequence.computed for sequence in self.waiting.values())

    def _make_room(self, sequence: Sequence) -> None:
        """Finds blocks for its new tokens by preempting the youngest, which may be itself."""
        while sequence.id in self.running:
            missing = self._blocks_for(sequence.known) - len(sequence.blocks)
            if (blocks := self.pool.acquire((), missing)) is not None:
                sequence.blocks += blocks
                return
            # The victim's published blocks stay cached, and it resumes by an ordinary lookup.
            victim = next(reversed(self.running.values()))
            self.remove(victim)
            self.waiting[victim.id] = victim
            self.waiting.move_to_end(victim.id, last=False)
            self.counts.preemptions += 1

    def _admit(self) -> None:
        if not self.waiting:
            return
        budget = self.limits.max_step_tokens - sum(
            s.known - s.computed for s in self.running.values()
        )
        under_way = {key for sequence in self.running.values() for key in self._unwritten(sequence)}
        places, admitted = self.limits.max_sequences - len(self.running), []
        for sequence, _ in zip(self.waiting.values(), range(places), strict=False):
            if budget <= 0:
                break
            keys = self._keys(sequence, 0, sequence.first_queried)
            found = self.pool.lookup(keys)
            if len(found) < len(keys) and keys[len(found)] in under_way:
                continue  # another sequence is computing its next block; it keeps its place
            blocks = self.pool.acquire(found, self._blocks_for(sequence.known) - len(found))
            if blocks is None:
                break
            sequence.blocks, sequence.computed = blocks, len(found) * self.limits.block_size
            budget -= sequence.known - sequence.computed
            under_way.update(self._unwritten(sequence))
            admitted.append(sequence)
        for sequence in admitted:
            self.running[sequence.id] = self.waiting.pop(sequence.id)
            self._count_first_admission(sequence)

    def _count_first_admission(self, sequence: Sequence) -> None:
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed
            if self.limits.prefix_caching:
                self.counts.cache_query_tokens += sequence.known
                self.counts.cache_hit_tokens += sequence.computed

    def _commit_chunk(self, chunk: Chunk, result: ChunkResult) -> Progress:
        sequence = self.running[chunk.sequence_id]
        if result.error:
            return Progress(sequence, error=result.error)
        first_block = sequence.computed // self.limits.block_size
        sequence.computed = chunk.input.end
        for index, key in enumerate(
            self._keys(sequence, chunk.input.start, chunk.input.end), first_block
        ):
            sequence.blocks[index] = self.pool.publish(sequence.blocks[index], key)

        scores = sum(not isinstance(query.token, Draw) for query in chunk.queries)
        sequence.scored += scores
        picks, finish = result.picks[scores:], None
        for pick in picks:
            sequence.output_ids.append(pick.token_id)
            finish = sequence.stop_checker.accept(pick.token_id)
        prompt_is_done = sequence.computed >= len(sequence.prompt_ids)
        if not finish and prompt_is_done and len(sequence.output_ids) == sequence.max_tokens:
            finish = Finish("length")
        return Progress(sequence, result.picks[:scores], picks, finish)

    def _keys(self, sequence: Sequence, start: int, end: int) -> list[BlockKey]:
        """Of the blocks whose last position lies in [start, end). None, with caching off."""
        if not self.limits.prefix_caching:
            return []
        size = self.limits.block_size
        return [sequence.key(index, size) for index in range(start // size, end // size)]

    def _unwritten(self, sequence: Sequence) -> list[BlockKey]:
        return self._keys(sequence, sequence.computed, sequence.known)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)
