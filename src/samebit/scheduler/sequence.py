"""The scheduler's state for one choice of a request."""

from collections import abc
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from samebit.cache.keys import BlockKey, block_key
from samebit.sampling import SamplerInput, SamplerInputBuilder
from samebit.step import Chunk, EmbeddingSpan, ImageSpan, LogitsRequest, ModelInput, Transfer

FinishReason = Literal["stop", "length", "abort"]


class Finish(NamedTuple):
    """Why a sequence ended."""

    reason: FinishReason
    stop_reason: int | str | None = None  # the stop id or string, unless it was end-of-sequence


class StopChecker(Protocol):
    """Decides whether a token ends a sequence."""

    def accept(self, token_id: int) -> Finish | None:
        """Takes each committed token once, in order. Returns a `Finish` if it is the last."""


@dataclass(eq=False, kw_only=True)
class Sequence:
    """One choice of a request: its tokens, and how far it has been computed.

    Every step moves `num_computed_tokens` toward `num_tokens`, in prefill and decode alike.
    """

    id: int
    prompt: ModelInput
    root_key: BlockKey
    prompt_keys: list[BlockKey] = field(default_factory=list)  # shared by a request's choices
    max_tokens: int
    sampler_builder: SamplerInputBuilder
    stop_checker: StopChecker
    num_logprobs: int | None = None  # logprobs of the output
    num_prompt_logprobs: int | None = None  # logprobs of the prompt
    expected_ids: tuple[int, ...] = ()  # a recorded output to verify, which serves as the drafts
    priority: int = 0  # lower runs sooner
    pooled_position: int | None = None  # if set, this position's output is the whole result
    # Returns the vision encoder's rows for an image of the prompt, or None if it has yet to run.
    features: abc.Callable[[ImageSpan], bytes | None] = lambda _: None

    output_ids: list[int] = field(default_factory=list)
    num_computed_tokens: int = 0
    restores: tuple[Transfer, ...] = ()  # computed blocks that are still in a lower tier
    # Positions from which other sequences may want to resume, in windowed or recurrent layers.
    checkpoints: set[int] = field(default_factory=set)
    scored: int = 0  # prompt positions whose logits have been scored
    cached_tokens: int | None = None  # the prefix cache hit of the first chunk
    _later_keys: list[BlockKey] = field(default_factory=list)  # of the blocks that hold output

    @property
    def num_tokens(self) -> int:
        return self.prompt.end + len(self.output_ids)

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed. A cache hit must end before it."""
        if self.pooled_position is not None:
            return self.pooled_position
        if self.num_prompt_logprobs is not None and self.scored < self.prompt.end - 1:
            return self.scored
        return self.num_tokens - 1

    @property
    def missing_image(self) -> ImageSpan | None:
        """The first image that is neither computed nor encoded. A chunk must end before it."""
        if not self.prompt.images:
            return None
        left = self.prompt.images_within(self.num_computed_tokens, self.num_tokens)
        return next((span for span in left if self.features(span) is None), None)

    @property
    def expected_drafts(self) -> tuple[int, ...]:
        """The rest of `expected_ids`, less the last token, which is sampled but never computed."""
        return self.expected_ids[
            len(self.output_ids) : min(len(self.expected_ids), self.max_tokens) - 1
        ]

    def token_ids(self, start: int, end: int, drafts: abc.Sequence[int] = ()) -> tuple[int, ...]:
        """Returns the tokens at positions [start, end), where `drafts` follow the output."""
        return (*self.prompt.token_ids[start:end], *self._continuation(start, end, drafts))

    def input(self, start: int, end: int, drafts: abc.Sequence[int] = ()) -> ModelInput:
        """Returns the input at [start, end). Both the model and the cache keys use only this."""
        return self.prompt.slice(start, end, self._continuation(start, end, drafts))

    def _continuation(self, start: int, end: int, drafts: abc.Sequence[int]) -> list[int]:
        """Returns the output and draft tokens at positions [start, end)."""
        generated = self.output_ids[max(0, start - self.prompt.end) : max(0, end - self.prompt.end)]
        generated += drafts[max(0, start - self.num_tokens) : max(0, end - self.num_tokens)]
        return generated

    def keys(self, first: int, last: int, block_size: int) -> list[BlockKey]:
        """Returns the cache keys of blocks [first, last), whose tokens must all be known."""
        shared, own, edge = self.prompt_keys, self._later_keys, self.prompt.end // block_size
        for index in range(len(shared) + len(own), last):
            start, parent = index * block_size, (own or shared or [self.root_key])[-1]
            assert start + block_size <= self.num_tokens
            key = block_key(parent, self.input(start, start + block_size))
            (shared if index < edge else own).append(key)
        return shared[first:last] + own[max(0, first - edge) : max(0, last - edge)]

    @property
    def num_listed_ids(self) -> int:
        return self.sampler_builder.num_listed_ids(len(self.output_ids))

    def can_sample(self, drafts: abc.Sequence[int] = ()) -> bool:
        """Returns False while the mask for the token after these drafts is being computed."""
        return self.sampler_builder.is_ready(self.output_ids, drafts)

    def allowed_bits(self, drafts: abc.Sequence[int]) -> bytes | None:
        """Returns the grammar's mask for the token after these drafts, once `can_sample` holds."""
        return self.sampler_builder.allowed_bits(self.output_ids, drafts)

    def sampler_input(self, drafts: abc.Sequence[int]) -> SamplerInput:
        """Returns the sampler's input for the token that would follow these drafts."""
        return self.sampler_builder.after(self.output_ids, drafts)

    def chunk(self, end: int, drafts: abc.Sequence[int] = ()) -> Chunk:
        """Returns the chunk that computes up to `end`, and then the drafts, without block tables.

        Its logits requests score prompt tokens first, and then sample.
        """
        start, ids = self.num_computed_tokens, self.prompt.token_ids
        if (position := self.pooled_position) is not None:
            pooled = (LogitsRequest(position - start, None, None),) * (start <= position < end)
            return Chunk(self.id, self.input(start, end), (), pooled, 0, self.restores)
        unscored = range(self.first_logits_position, min(end, len(ids) - 1))
        requests = [
            LogitsRequest(p - start, ids[p + 1], self.num_prompt_logprobs) for p in unscored
        ]
        if end == self.num_tokens and len(self.output_ids) < self.max_tokens:
            sampler_builder = (
                self.sampler_input(drafts[:count]) for count in range(len(drafts) + 1)
            )
            requests += (
                LogitsRequest(row, d, self.num_logprobs)
                for row, d in enumerate(sampler_builder, end - 1 - start)
            )
        model_input = self.input(start, end + len(drafts), drafts)
        chunk = Chunk(self.id, model_input, (), tuple(requests), len(drafts), self.restores)
        return self._with_features(chunk) if model_input.images else chunk

    def _with_features(self, chunk: Chunk) -> Chunk:
        """An image's positions get the token id 0, which is padding where a model reads it."""
        given, features = chunk.input, []
        ids = list(given.token_ids)
        for span in given.images:
            data = self.features(span)
            assert data is not None
            own = EmbeddingSpan(span.start, span.end, data).within(given.start, given.end)
            assert own
            features.append(own)
            ids[own.start - given.start : own.end - given.start] = [0] * (own.end - own.start)
        return chunk._replace(input=replace(given, token_ids=(*ids,)), features=(*features,))
