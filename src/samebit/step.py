"""The immutable messages between the scheduler and the runner: `StepPlan` and `StepResult`."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.sampling import SamplerInput, SamplerOutput

KVFormat: TypeAlias = Literal["float16", "fp8"]


class CacheKind(IntEnum):
    """The kinds of cache. Each has its own pool, whose blocks span all layers of that kind."""

    FULL = 0  # keys and values of every position
    WINDOW = 1  # keys and values within a sliding window
    STATE = 2  # a recurrent state, which is one block


class PerKind(NamedTuple):
    """A number for each `CacheKind`, which can index it."""

    full: int = 0
    window: int = 0
    state: int = 0


class DiskPlan(NamedTuple):
    """Where the prefix cache's disk tier is, and its limit."""

    folder: str
    max_gib: float


class MemoryPlan(NamedTuple):
    """The sizes of the caches, the swap space and a step, chosen before any weight is read."""

    kv_format: KVFormat
    blocks: int
    block_size: int
    max_rows: int  # the most tokens in one step
    max_model_len: int
    window: int | None = None  # if None, windowed layers keep every position, in `blocks`
    window_blocks: int = 0
    state_slots: int = 0
    swap_pages: PerKind = PerKind()
    disk: DiskPlan | None = None

    @property
    def capacities(self) -> PerKind:
        return PerKind(self.blocks, self.window_blocks, self.state_slots)


@dataclass(frozen=True, slots=True)
class EmbeddingSpan:
    """The engine's immutable copy of the prompt embeddings at positions [start, end).

    They replace the token embeddings at those positions.
    """

    start: int
    end: int
    data: bytes  # float32, [end - start, hidden]

    def within(self, start: int, end: int) -> "EmbeddingSpan | None":
        """Returns the part of the span that lies in [start, end), if there is any."""
        start, end = max(start, self.start), min(end, self.end)
        if start >= end:
            return None
        row_bytes = len(self.data) // (self.end - self.start)
        data = self.data[(start - self.start) * row_bytes : (end - self.start) * row_bytes]
        return EmbeddingSpan(start, end, data)


@dataclass(frozen=True, slots=True)
class Tile:
    """An image, or a part of one, as the vision encoder reads it. Make it with `of`."""

    digest: bytes  # which stands for the tile in a cache key
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)  # [height, width, 3]

    @classmethod
    def of(cls, image_digest: bytes, pixels: NDArray[np.uint8]) -> Self:
        """The digest covers the whole image too, since resizing can erase a change to it."""
        own = pixels.copy()
        own.flags.writeable = False
        hasher = hashlib.sha256(image_digest + b"%d %d " % own.shape[:2])
        hasher.update(own.data)
        return cls(hasher.digest(), own)


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """The positions [start, end) that hold a tile's features. A slice keeps the whole span."""

    start: int
    end: int
    tile: Tile
    columns: int | None = None  # if set, RoPE sees its positions as a grid this wide
    is_two_way: bool = False  # its positions see each other, so no chunk may end inside it

    @property
    def shift(self) -> int:
        """By how much it moves RoPE's later positions: a grid takes only its longer side."""
        length = self.end - self.start
        return max(self.columns, length // self.columns) - length if self.columns else 0


@dataclass(frozen=True, slots=True)
class ModelInput:
    """Everything that the model reads for a range of consecutive positions of one sequence.

    A block's cache key hashes the name and value of every field, so any input that affects the
    model also affects the key.
    """

    start: int
    token_ids: tuple[int, ...]
    embeddings: tuple[EmbeddingSpan, ...] = ()  # sorted, and not overlapping
    adapter: str | None = None  # the digest of the LoRA adapter's contents
    second_text: int | None = None  # in a pair for an encoder, the first position of token type 1
    images: tuple[ImageSpan, ...] = ()  # sorted, and not overlapping
    rope_shift: int = 0  # the sum of the shifts of the images that end by `start`

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    def slice(self, start: int, end: int, continuation: Sequence[int] = ()) -> Self:
        """Returns positions [start, end). `continuation` has the tokens of any past `self.end`."""
        ids = (*self.token_ids[start - self.start : end - self.start], *continuation)
        spans = self._embeddings_within(start, end)
        if not self.images:
            return replace(self, start=start, token_ids=ids, embeddings=spans)
        passed = (span for span in self.images if span.end <= start and span.columns)
        shift = self.rope_shift + (
            sum(span.shift for span in passed) if self.images[0].columns else 0
        )
        images = self.images_within(start, end)
        return replace(
            self, start=start, token_ids=ids, embeddings=spans, images=images, rope_shift=shift
        )

    def images_within(self, start: int, end: int) -> tuple[ImageSpan, ...]:
        """Returns the images that have a position in [start, end)."""
        first = bisect_right(self.images, start, key=lambda span: span.end)
        return self.images[first : bisect_left(self.images, end, key=lambda span: span.start)]

    def coordinates(self) -> list[int]:
        """Returns each position's time, row and column for RoPE, or none if all three are it."""
        grids = [(span, span.columns) for span in self.images if span.columns]
        if not (grids or self.rope_shift):
            return []
        positions, shift = np.arange(self.start, self.end), self.rope_shift
        table = np.repeat(positions[:, None] + shift, 3, axis=1)
        for span, columns in grids:
            inside = (span.start <= positions) & (positions < span.end)
            row, column = np.divmod(positions[inside] - span.start, columns)
            table[inside] = np.stack([0 * row, row, column], axis=1) + span.start + shift
            table[positions >= span.end] += span.shift
            shift += span.shift
        return [*table.reshape(-1).tolist()]

    def moved_to(self, start: int) -> Self:
        """Returns the same input at the positions from `start` on, with nothing before it."""
        shift = start - self.start
        spans = (replace(s, start=s.start + shift, end=s.end + shift) for s in self.embeddings)
        images = (replace(s, start=s.start + shift, end=s.end + shift) for s in self.images)
        return replace(self, start=start, embeddings=(*spans,), images=(*images,), rope_shift=0)

    def _embeddings_within(self, start: int, end: int) -> tuple[EmbeddingSpan, ...]:
        if not (spans := self.embeddings):
            return ()
        first = bisect_right(spans, start, key=lambda span: span.end)
        last = bisect_left(spans, end, key=lambda span: span.start)
        return tuple(filter(None, (span.within(start, end) for span in spans[first:last])))


class LogitsRequest(NamedTuple):
    """Asks the runner to sample a token from one row's logits, or to score a given token.

    A pooling model has no logits, and returns the row's output itself.
    """

    row: int
    token: int | SamplerInput | None  # a token to score, how to sample one, or None to pool
    num_logprobs: int | None  # how many alternatives to list; None for no logprobs at all


class Transfer(NamedTuple):
    """One copy between a block of the KV pool and a lower tier of the prefix cache."""

    block: int
    page: int | str  # a page of the swap space, or the name of a file in the disk tier
    kind: CacheKind = CacheKind.FULL


class WindowBlocks(NamedTuple):
    """The block table of windowed layers, which begins at a sequence's block number `first`."""

    first: int
    blocks: tuple[int, ...]


class StateWrite(NamedTuple):
    """The recurrent state after `position` tokens, and its slot."""

    position: int
    slot: int


class StateSlots(NamedTuple):
    """Where a chunk finds its recurrent state, and where it leaves the later ones."""

    read: int | None = None  # None at the start of a sequence
    writes: tuple[StateWrite, ...] = ()  # ascending; one before each draft, and one at the end


class Chunk(NamedTuple):
    """The tokens that one sequence computes in one step, with its block table.

    The rows in `logits_requests` count from the chunk's first token.
    """

    sequence_id: int
    input: ModelInput
    blocks: tuple[int, ...]  # the block table for positions [0, input.end)
    logits_requests: tuple[LogitsRequest, ...]
    drafts: int = 0  # how many of the last tokens are drafts; each has a logits request
    restores: tuple[Transfer, ...] = ()  # blocks before the input, in a lower tier
    window: WindowBlocks | None = None  # if None, windowed layers use `blocks`
    states: StateSlots = StateSlots()
    features: tuple[EmbeddingSpan, ...] = ()  # the vision encoder's rows for the input's images

    def without_drafts(self) -> "Chunk":
        if not self.drafts:
            return self
        model_input = self.input.slice(self.input.start, self.input.end - self.drafts)
        return self._replace(
            input=model_input,
            logits_requests=self.logits_requests[: -self.drafts],
            drafts=0,
            states=self.states._replace(writes=self.states.writes[: -self.drafts]),
        )


class StepPlan(NamedTuple):
    """The scheduler's output for one step: the chunks to compute and the blocks to save."""

    chunks: tuple[Chunk, ...]
    spills: tuple[Transfer, ...] = ()  # to be saved before anything overwrites them
    used_files: tuple[str, ...] = ()  # of the disk tier, which evicts the later ones first


class ChunkResult(NamedTuple):
    """The outcome of one chunk: a sample for each logits request, or the reason for failure.

    After a failure, nothing that the chunk wrote to the KV cache is valid. A failed draft row is
    not an error: the samples end before that row.
    """

    samples: tuple[SamplerOutput, ...] = ()
    error: str | None = None
    failed_restores: tuple[Transfer, ...] = ()  # if there are any, the chunk did not run
    hidden: NDArray[np.float32] | None = None  # of each request's row, for pooling or a drafter


class StepResult(NamedTuple):
    """The runner's output for one step."""

    chunks: tuple[ChunkResult, ...]  # in the plan's order
    failed_spills: tuple[Transfer, ...] = ()
    seconds: float = 1.0  # compute time; only the number of drafts may depend on it
