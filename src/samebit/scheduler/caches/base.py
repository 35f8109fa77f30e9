"""What the scheduler asks of each kind of cache."""

from abc import ABC, abstractmethod
from collections import abc
from collections.abc import Collection

from samebit.cache.keys import BlockKey
from samebit.cache.tiers import TieredCache
from samebit.scheduler.sequence import Sequence
from samebit.step import Chunk, Transfer


class CacheManager(ABC):
    """Owns one kind of cache, and each running sequence's part of it.

    `keys` are always a sequence's block keys from its start. To publish a block is to add it to the
    prefix cache.
    """

    def __init__(self, cache: TieredCache, block_size: int, *, caching: bool) -> None:
        self.cache, self.pool = cache, cache.pool
        self.block_size = block_size
        self.caching = caching

    @abstractmethod
    def hits(self, keys: abc.Sequence[BlockKey]) -> Collection[int]:
        """Returns the numbers of blocks after which a sequence can resume. Zero is one of them."""

    @abstractmethod
    def can_attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> bool: ...

    @abstractmethod
    def attach(self, sequence: Sequence, keys: abc.Sequence[BlockKey]) -> list[Transfer]:
        """Resumes a sequence after `keys`, with room for its next chunk. Returns its restores."""

    @abstractmethod
    def can_extend(self, sequence: Sequence, tokens: int) -> bool: ...

    @abstractmethod
    def extend(self, sequence: Sequence, tokens: int) -> None:
        """Makes room for the next chunk. `tokens` counts the sequence's tokens and its drafts."""

    @abstractmethod
    def place(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Tells a chunk where to read and write this kind of cache."""

    def lend(self, sequence: Sequence, chunk: Chunk) -> Chunk:
        """Like `place`, for a drafter's chunk. It changes nothing."""
        return self.place(sequence, chunk)

    @abstractmethod
    def advance(self, sequence: Sequence, computed: int) -> None:
        """After a successful step, publishes what is worth keeping, and frees what is not needed.

        The sequence's `num_computed_tokens` and `restores` are still those before the step.
        """

    @abstractmethod
    def detach(self, sequence: Sequence) -> None:
        """Frees all that a sequence holds, if it holds anything."""

    @abstractmethod
    def holdings(self) -> dict[Sequence, list[int]]:
        """Returns the blocks of each attached sequence, one for each reference."""

    def _checkpoints(self, sequence: Sequence, start: int, end: int) -> set[int]:
        """Returns the sequence's checkpoints in (start, end], each at the edge of a block."""
        edges = (position - position % self.block_size for position in sequence.checkpoints)
        return {edge for edge in edges if start < edge <= end} if self.caching else set()
