"""Drafts with a 4-bit copy of the model itself, in the model's own KV cache."""

from collections.abc import Callable, Container, Mapping
from collections.abc import Sequence as Items
from dataclasses import replace
from typing import Any, cast

from samebit.backends.base import Backend, CacheLayer, Linear, Matrix, Ops, Tensor
from samebit.models.base import Model
from samebit.runner.runner import Runner
from samebit.scheduler.block_tables import BlockTables
from samebit.scheduler.sequence import Sequence
from samebit.speculation.drafter import Drafter, DraftToken, graded, within_vocabulary
from samebit.speculation.rounding import Original, Rounding
from samebit.step import Chunk, LogitsRequest, StepPlan

HEAD = "lm_head"
_FREE_ROWS = 3  # a pass of up to this many rows takes about as long as one of a single row


class _SubstitutedOps:
    """Passes ops on, with the copies in place of their originals."""

    def __init__(self, ops: Ops, copies: Mapping[Matrix, Matrix]) -> None:
        self._ops, self._copies = ops, copies

    def linear(self, x: Tensor, *layers: Linear) -> Items[Tensor]:
        swapped = (Linear(self._copies.get(weight, weight), bias) for weight, bias in layers)
        return self._ops.linear(x, *swapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)


class _RoundedModel:
    """A `Model` that shares all but its large matrices with another."""

    def __init__(self, model: Model, copies: Mapping[Matrix, Matrix], head: Matrix) -> None:
        self._model, self._copies = model, copies
        self.cache_specs, self.lm_head, self.logit_cap = model.cache_specs, head, model.logit_cap

    def __call__(self, ops: Ops, caches: Items[CacheLayer]) -> Tensor:
        return self._model(cast(Ops, _SubstitutedOps(ops, self._copies)), caches)


class OwnCopyDrafter(Drafter):
    """Proposes tokens with the model's rounded weights, sampled with the same random numbers.

    It reads the keys and values that the model has computed, so it needs no prefill and no memory
    for a context. It writes only past them, where the step then writes the true ones.

    A few more rows cost its pass almost nothing, so it checks the `guide`'s guesses on the way,
    however unlikely. Each that it agrees with saves a pass.
    """

    def __init__(
        self,
        model: Model,
        originals: Mapping[str, Original],
        backend: Backend,
        target: Runner,
        tables: BlockTables,
        cost: float,
        guide: Drafter,
        start: Callable[[Callable[[Mapping[str, Matrix]], None]], Rounding],
    ) -> None:
        """`originals` has the LM head as `HEAD`. `start` begins to copy them."""
        self.cost, self._tables, self._guide = cost, tables, guide
        self._vocab_size = originals[HEAD].outputs
        self._runner: Runner | None = None
        # In this step: the drafts that it has computed, and the token that it found after each.
        self._computed: dict[Sequence, list[int]] = {}
        self._proposals: dict[tuple[Sequence, tuple[int, ...]], DraftToken] = {}

        def on_ready(copies: Mapping[str, Matrix]) -> None:
            layers = {own.matrix: copies[name] for name, own in originals.items() if name != HEAD}
            rounded = _RoundedModel(model, layers, copies[HEAD])
            self._runner = Runner(rounded, backend, target.memory_plan, caches=target.caches)

        self.rounding = start(on_ready)

    @property
    def is_ready(self) -> bool:
        return self._runner is not None

    def has_proposal(self, sequence: Sequence, drafts: list[int]) -> bool:
        return (sequence, tuple(drafts)) in self._proposals

    def propose(self, drafts: Mapping[Sequence, list[int]]) -> dict[Sequence, DraftToken]:
        if unknown := {s: own for s, own in drafts.items() if not self.has_proposal(s, own)}:
            self._run(unknown)
        found = {s: self._proposals.get((s, tuple(own))) for s, own in drafts.items()}
        return {sequence: token for sequence, token in found.items() if token}

    def retain(self, running: Container[int]) -> None:
        self._computed, self._proposals = {}, {}

    def close(self) -> None:
        self.rounding.close()

    def _run(self, drafts: Mapping[Sequence, list[int]]) -> None:
        assert self._runner
        chunks, budget = {}, self._runner.memory_plan.max_rows
        for sequence, so_far in drafts.items():
            if sequence.num_tokens - sequence.num_computed_tokens == 1 and not sequence.restores:
                ahead = self._with_guesses(sequence, so_far, _FREE_ROWS // len(drafts) - 1)
                if len(ahead) < budget and self._extend(sequence, ahead):
                    chunks[sequence] = self._chunk(sequence, ahead, len(so_far)), ahead
                    budget -= len(ahead) + 1
        if self._tables.spills:
            return
        results = self._runner.execute(StepPlan(tuple(own for own, _ in chunks.values()))).chunks
        for (sequence, (_, ahead)), result in zip(chunks.items(), results, strict=True):
            self._computed[sequence] = ahead
            for count, sample in enumerate(result.samples, len(drafts[sequence])):
                self._proposals[sequence, (*ahead[:count],)] = graded(sample)

    def _with_guesses(self, sequence: Sequence, drafts: list[int], most: int) -> list[int]:
        ahead = [*drafts]
        left = sequence.max_tokens - len(sequence.output_ids) - 1
        while len(ahead) < min(len(drafts) + most, left):
            guess = self._guide.propose({sequence: ahead}).get(sequence)
            longer = [*ahead, guess.token_id] if guess else []
            if not (longer and self._extend(sequence, longer) and sequence.can_sample(longer)):
                break
            ahead = longer
        return ahead

    def _extend(self, sequence: Sequence, drafts: list[int]) -> bool:
        return self._tables.extend(sequence, sequence.num_tokens + len(drafts))

    def _chunk(self, sequence: Sequence, ahead: list[int], first: int) -> Chunk:
        """Samples after `ahead[:first]` and after each longer part. It leaves out any adapter."""
        start = base = sequence.num_computed_tokens
        if (computed := self._computed.get(sequence)) is not None:
            pairs = enumerate(zip(computed, ahead, strict=False))
            start += min(first, 1 + next((i for i, (a, b) in pairs if a != b), len(computed)))
        given = replace(sequence.input(start, base + 1 + len(ahead), ahead), adapter=None)
        requests = (
            LogitsRequest(
                base + count - start,
                within_vocabulary(sequence.sampler_input(ahead[:count]), self._vocab_size),
                0,
            )
            for count in range(first, len(ahead) + 1)
        )
        return self._tables.lend(sequence, Chunk(sequence.id, given, (), (*requests,)))
