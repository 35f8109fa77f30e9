"""Drafts with a small model of the same vocabulary, sampled with the target's random numbers."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from samebit.cache.pool import BlockPool, blocks_for
from samebit.runner.runner import Runner
from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken, graded, within_vocabulary
from samebit.step import (
    CacheKind,
    Chunk,
    LogitsRequest,
    ModelInput,
    StateSlots,
    StateWrite,
    StepPlan,
)


@dataclass
class _Context:
    """The draft model's KV cache state for one sequence."""

    blocks: list[int] = field(default_factory=list)
    num_known: int = 0  # computed positions that hold committed tokens
    drafted: list[int] = field(default_factory=list)  # the drafts computed after those
    # For a recurrent model: the states that it can go back to, in order, and the next one's slot.
    states: list[StateWrite] = field(default_factory=list)
    spare: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.num_known + len(self.drafted)


class DraftModelDrafter(Drafter):
    """Proposes tokens with a smaller language model that has its own KV cache.

    It computes a sequence's tokens only when asked for a draft, so it costs nothing while idle. It
    reads only token ids, because the target's prompt embeddings and adapters do not fit it. Its
    windowed layers keep every position, and a recurrent one has no prefix cache.
    """

    def __init__(self, runner: Runner, vocab_size: int, cost: float) -> None:
        self.cost = cost
        self.pool = BlockPool(runner.memory_plan.blocks)
        self.states = BlockPool(runner.memory_plan.state_slots)
        self._runner = runner
        self._vocab_size = vocab_size
        self._block_size = runner.memory_plan.block_size
        self._contexts: dict[int, _Context] = {}

    def backlog(self, sequence: Sequence) -> int:
        if context := self._contexts.get(sequence.id):
            return max(1, sequence.num_tokens - context.end)
        return sequence.num_tokens - len(self._cached_blocks(sequence)) * self._block_size

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        """Runs a single forward pass, so that no stream waits for a long prompt.

        A sequence that the pass does not bring up to date gets no draft.
        """
        chunks, proposals, budget = {}, {}, self._runner.memory_plan.max_rows
        prepared = [sequence for sequence in drafts if self._prepare(sequence, drafts[sequence])]
        for sequence in sorted(prepared, key=self.backlog):
            if budget:
                chunks[sequence] = chunk = self._chunk(sequence, drafts[sequence], budget)
                budget -= len(chunk.input.token_ids)
        results = self._runner.execute(StepPlan(tuple(chunks.values()))).chunks
        for (sequence, chunk), result in zip(chunks.items(), results, strict=True):
            if result.error and sequence.sampler_input(drafts[sequence]).allowed_bits == b"":
                continue  # the sequence's grammar failed, not the drafter
            if result.error:
                raise RuntimeError(result.error)
            self._advance(sequence, drafts[sequence], chunk.input.end)
            if result.samples:
                proposals[sequence] = graded(*result.samples)
        return proposals

    def retain(self, running: Container[int]) -> None:
        for key in [key for key in self._contexts if key not in running]:
            context = self._contexts.pop(key)
            self.pool.release(context.blocks)
            self.states.release([*context.spare, *(state.slot for state in context.states)])

    def reset_prefix_cache(self) -> None:
        self.pool.forget()
        self._runner.discard(
            {CacheKind.FULL: self.pool.vacant(), CacheKind.STATE: self.states.vacant()}
        )

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        size = self._block_size
        return self.pool.lookup(sequence.keys(0, (sequence.num_tokens - 1) // size, size))

    def _prepare(self, sequence: Sequence, drafts: list[int]) -> bool:
        """Drops rejected drafts and allocates blocks. Returns False if the pool is full."""
        end = sequence.num_tokens + len(drafts)
        if (context := self._contexts.get(sequence.id)) is None:
            found = self._cached_blocks(sequence)
            if not self.pool.fits(found, 0):
                return False
            context = _Context(self.pool.acquire(found, 0), len(found) * self._block_size)
            self._contexts[sequence.id] = context
        # The last position is always computed, for its logits.
        context.num_known = min(context.num_known, end - 1)
        actual = sequence.token_ids(context.num_known, end - 1, drafts)
        pairs = enumerate(zip(context.drafted, actual, strict=False))
        del context.drafted[next((i for i, (a, b) in pairs if a != b), len(actual)) :]
        if self.states.capacity and not self._prepare_state(context):
            return False
        return self.pool.extend_table(context.blocks, blocks_for(end, self._block_size))

    def _prepare_state(self, context: _Context) -> bool:
        """Goes back to the last state that is still valid, and takes a slot for the next one."""
        valid = [state for state in context.states if state.position <= context.end]
        # The older of two committed states serves if the last position is computed again.
        kept = valid[max(0, sum(state.position <= context.num_known for state in valid) - 2) :]
        self.states.release([state.slot for state in context.states if state not in kept])
        context.states, position = kept, kept[-1].position if kept else 0
        context.num_known = min(context.num_known, position)
        del context.drafted[position - context.num_known :]
        return self.states.extend_table(context.spare, 1)

    def _chunk(self, sequence: Sequence, drafts: list[int], budget: int) -> Chunk:
        context, last = self._contexts[sequence.id], sequence.num_tokens + len(drafts)
        start = context.end
        ids = sequence.token_ids(start, min(last, start + budget), drafts)
        # Vocabularies may differ in their padding.
        given = ModelInput(start, tuple(i if i < self._vocab_size else 0 for i in ids))
        request = LogitsRequest(
            len(ids) - 1, within_vocabulary(sequence.sampler_input(drafts), self._vocab_size), 0
        )
        states = StateSlots(
            context.states[-1].slot if context.states else None,
            tuple(StateWrite(given.end, slot) for slot in context.spare),
        )
        requests = (request,) * (given.end == last)
        return Chunk(sequence.id, given, tuple(context.blocks), requests, states=states)

    def _advance(self, sequence: Sequence, drafts: list[int], computed: int) -> None:
        context, size = self._contexts[sequence.id], self._block_size
        num_known = min(computed, sequence.num_tokens)
        first = context.num_known // size
        if context.spare:
            context.states.append(StateWrite(computed, context.spare.pop()))
        else:
            keys = sequence.keys(first, num_known // size, size)
            self.pool.publish_table(context.blocks, first, keys)
        context.num_known, context.drafted = num_known, drafts[: computed - num_known]
