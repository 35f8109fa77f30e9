"""Encodes the images that sequences wait for, within a step's budget, and caches their features."""

from collections import OrderedDict
from collections.abc import Callable, Generator, Hashable

from samebit.backends.base import Floats
from samebit.cache.keys import BlockKey
from samebit.runner.encoder import ImageEncoder
from samebit.scheduler.scheduler import Encoding
from samebit.step import ImageSpan


class ImageFeatures:
    """The vision encoder's outputs, by content. They are shared as the prefix cache is.

    The encoder serves one sequence at a time, so it is enough that the newest is never evicted.
    """

    def __init__(
        self, encoder: ImageEncoder, token_products: float, max_bytes: int, *, is_shared: bool
    ) -> None:
        """`token_products` is the language model's multiply-adds for one token."""
        self._encoder, self._token_products = encoder, token_products
        self._max_bytes, self._is_shared = max_bytes if is_shared else 0, is_shared
        self._cached: OrderedDict[Hashable, bytes] = OrderedDict()
        self._size_bytes = 0
        self._job: tuple[Hashable, Generator[float, None, Floats]] | None = None

    def finder(self, root_key: BlockKey, sequence_id: int) -> Callable[[ImageSpan], bytes | None]:
        """Returns a sequence's `features`."""

        def find(span: ImageSpan) -> bytes | None:
            if (
                found := self._cached.get(key := self._key(root_key, sequence_id, span))
            ) is not None:
                self._cached.move_to_end(key)
            return found

        return find

    def advance(self, encoding: Encoding) -> bool:
        """Does a step's share of the sequence's next tile. Returns whether that is finished."""
        sequence, left = encoding.sequence, encoding.tokens * self._token_products
        span = sequence.missing_image
        assert span
        key, job, self._job = self._key(sequence.root_key, sequence.id, span), self._job, None
        pieces = job[1] if job and job[0] == key else self._encoder.encode(span.tile.pixels)
        try:
            while left > 0:
                left -= next(pieces)
        except StopIteration as end:
            self._add(key, end.value.tobytes())
            return True
        self._job = (key, pieces)
        return False

    def abandon(self) -> None:
        """Gives back the memory of a tile that no sequence waits for."""
        self._job = None

    def forget(self) -> None:
        self._cached.clear()
        self._size_bytes = 0

    def close(self) -> None:
        self._encoder.close()

    def _key(self, root_key: BlockKey, sequence_id: int, span: ImageSpan) -> Hashable:
        return root_key if self._is_shared else sequence_id, span.tile.digest

    def _add(self, key: Hashable, features: bytes) -> None:
        self._cached[key] = features
        self._size_bytes += len(features)
        while self._size_bytes > self._max_bytes and len(self._cached) > 1:
            self._size_bytes -= len(self._cached.popitem(last=False)[1])
