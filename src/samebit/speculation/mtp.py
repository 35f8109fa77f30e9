"""Drafts with the checkpoint's own multi-token prediction (MTP) head."""

from collections import deque
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from samebit.backends.base import Backend, Floats, Matrix
from samebit.cache.pool import BlockPool, blocks_for
from samebit.models.layers.draft_rows import as_prompt_embeds
from samebit.models.mtp import MtpHead
from samebit.runner.runner import Runner
from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken, graded, within_vocabulary
from samebit.speculation.rounding import Rounding
from samebit.step import Chunk, LogitsRequest, MemoryPlan, StepPlan

POOL_TOKENS = 2**15  # of the head's own KV cache, which has one layer
_CONTEXT_TOKENS = 4096  # past this many, a sequence's context begins again
_MAX_UNREAD = 64  # and so it does if this many tokens have come without a draft


@dataclass
class _Context:
    """What the head has read of one sequence."""

    blocks: list[int] = field(default_factory=list)
    length: int = 0  # rows that it has computed from the target's hidden states
    # The tokens after those, each with the target's hidden state that it was sampled from.
    unread: deque[tuple[int, Floats]] = field(default_factory=lambda: deque(maxlen=_MAX_UNREAD))
    outputs: list[Floats] = field(default_factory=list)  # its own state behind each new draft


class MtpDrafter(Drafter):
    """Proposes tokens with one extra layer, from the target's hidden states and then from its own.

    The layer attends only to the reply. The prompt's hidden states are gone after a prefix cache
    hit, and a prefill does not compute them.
    """

    wants_hidden = True

    def __init__(
        self,
        head: MtpHead,
        backend: Backend,
        plan: MemoryPlan,
        cost: float,
        start: Callable[[Callable[[Mapping[str, Matrix]], None]], Rounding],
    ) -> None:
        """`start` begins to make one matrix, the cut-down LM head."""
        self.cost, self.pool = cost, BlockPool(plan.blocks)
        self._head, self._plan = head, plan
        self._runner: Runner | None = None
        self._contexts: dict[int, _Context] = {}

        def on_ready(copies: Mapping[str, Matrix]) -> None:
            (head.lm_head,) = copies.values()
            runner = Runner(head, backend, plan)
            runner.keeps_hidden, self._runner = True, runner

        self.rounding = start(on_ready)

    @property
    def is_ready(self) -> bool:
        return self._runner is not None

    def observe(self, sequence: Sequence, hidden: Floats) -> None:
        context = self._contexts.setdefault(sequence.id, _Context())
        unread = len(context.unread) + len(hidden)
        if unread > _MAX_UNREAD or context.length + unread > _CONTEXT_TOKENS:
            self.pool.release(context.blocks)
            context.blocks, context.length = [], 0
        context.unread += zip(sequence.output_ids[-len(hidden) :], hidden, strict=True)
        context.outputs = []

    def backlog(self, sequence: Sequence) -> int:
        context = self._contexts.get(sequence.id)
        return max(1, len(context.unread)) if context else 1

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        assert self._runner
        chunks, budget = {}, self._plan.max_rows
        for sequence, so_far in drafts.items():
            if chunk := self._chunk(sequence, so_far, budget):
                chunks[sequence] = chunk
                budget -= len(chunk.input.token_ids)
        results, proposals = self._runner.execute(StepPlan(tuple(chunks.values()))).chunks, {}
        for sequence, result in zip(chunks, results, strict=True):
            if result.samples and result.hidden is not None:
                context = self._contexts[sequence.id]
                context.length += len(context.unread)
                context.unread.clear()
                context.outputs.append(result.hidden[0])
                proposals[sequence] = graded(*result.samples)
        return proposals

    def retain(self, running: Container[int]) -> None:
        for key in [key for key in self._contexts if key not in running]:
            self.pool.release(self._contexts.pop(key).blocks)

    def close(self) -> None:
        self.rounding.close()

    def _chunk(self, sequence: Sequence, drafts: list[int], budget: int) -> Chunk | None:
        """Returns None unless it has a state behind each of `drafts`, and room."""
        context = self._contexts.get(sequence.id)
        if context is None or len(drafts) != len(context.outputs):
            return None
        rows = [(drafts[-1], context.outputs[-1])] if drafts else [*context.unread]
        start = context.length + max(0, len(drafts) - 1)
        blocks = blocks_for(start + len(rows), self._plan.block_size)
        if not (0 < len(rows) <= budget and self.pool.extend_table(context.blocks, blocks)):
            return None
        token_ids, hidden = zip(*rows, strict=True)
        given = as_prompt_embeds(self._head.inputs(token_ids, np.stack(hidden)), start)
        assert self._head.lm_head
        sampler_input = within_vocabulary(
            sequence.sampler_input(drafts), self._head.lm_head.outputs
        )
        request = LogitsRequest(len(rows) - 1, sampler_input, 0)
        return Chunk(sequence.id, given, tuple(context.blocks), (request,))
