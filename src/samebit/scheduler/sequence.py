"""One choice of a request, as the scheduler sees it."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from samebit.cache.keys import BlockKey, block_key
from samebit.sampling.draw import DrawRule
from samebit.step import ModelInput, Query

FinishReason = Literal["stop", "length", "abort"]


class Finish(NamedTuple):
    reason: FinishReason
    stop_reason: int | str | None = None  # the stop id or string, unless it was end-of-sequence


class StopChecker(Protocol):
    def accept(self, token_id: int) -> Finish | None:
        """Sees each committed token once, in order, and says whether it ends the sequence."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """It has tokens known and tokens computed, and every step narrows the gap between them."""

    id: int
    prompt_ids: tuple[int, ...]
    root_key: BlockKey
    max_tokens: int
    draws: DrawRule
    stop_checker: StopChecker
    top_count: int | None = None  # logprobs of the output
    prompt_top_count: int | None = None  # logprobs of the prompt

    output_ids: list[int] = field(default_factory=list)
    computed: int = 0  # positions whose keys and values are in `blocks`
    blocks: list[int] = field(default_factory=list)
    scored: int = 0  # prompt positions whose logits have been scored
    cached_tokens: int | None = None  # what the cache had when it was first admitted
    _keys: list[BlockKey] = field(default_factory=list)

    @property
    def known(self) -> int:
        return len(self.prompt_ids) + len(self.output_ids)

    @property
    def first_queried(self) -> int:
        """The first position whose logits are still wanted. The cache cannot stand in for it."""
        if self.prompt_top_count is not None and self.scored < len(self.prompt_ids) - 1:
            return self.scored
        return self.known - 1

    def input(self, start: int, end: int) -> ModelInput:
        """The one source of both what the model reads and what the keys cover."""
        offset = len(self.prompt_ids)
        generated = self.output_ids[max(0, start - offset) : max(0, end - offset)]
        return ModelInput(start, (*self.prompt_ids[start:end], *generated))

    def key(self, index: int, block_size: int) -> BlockKey:
        """Of a block whose tokens are all known."""
        while (start := len(self._keys) * block_size) <= index * block_size:
            assert start + block_size <= self.known
            parent = self._keys[-1] if self._keys else self.root_key
            self._keys.append(block_key(parent, self.input(start, start + block_size)))
        return self._keys[index]

    def queries(self, start: int, end: int) -> tuple[Query, ...]:
        """What to ask of the logits of these positions: prompt scores, and then perhaps a draw."""
        unscored = range(self.first_queried, min(end, len(self.prompt_ids) - 1))
        queries = [
            Query(p - start, self.prompt_ids[p + 1], self.prompt_top_count) for p in unscored
        ]
        if end == self.known and len(self.output_ids) < self.max_tokens:
            queries.append(
                Query(end - 1 - start, self.draws.after(self.output_ids), self.top_count)
            )
        return tuple(queries)
