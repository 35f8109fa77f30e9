"""Server-wide limits on sequences and memory. Use these only from the event loop's thread."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from samebit.entrypoints.server.errors import ServerFullError
from samebit.errors import InvalidRequestError

_SMALL_BYTES = 2**20


class Capacity:
    """Limits the number of sequences that are running or queued."""

    def __init__(self, max_sequences: int) -> None:
        self._limit = max_sequences
        self._reserved = 0

    @contextmanager
    def take(self, sequences: int) -> Iterator[None]:
        """Reserves room for `sequences`, or raises `ServerFullError`.

        An idle server accepts any request. Otherwise one that exceeds the limit could never run.
        """
        if self._reserved and self._reserved + sequences > self._limit:
            message = f"The server is full: {self._reserved} sequences are running or queued."
            raise ServerFullError(message)
        self._reserved += sequences
        try:
            yield
        finally:
            self._reserved -= sequences


class MemoryBudget:
    """Limits the total bytes that requests hold. The last quarter is reserved for small ones."""

    def __init__(self, subject: str, max_bytes: int) -> None:
        self._subject = subject
        self._limit = max_bytes
        self._held = 0

    @contextmanager
    def lease(self) -> Iterator["Lease"]:
        lease = Lease(self)
        try:
            yield lease
        finally:
            lease.add(-lease.held)

    def _change(self, size: int, lease_size: int) -> None:
        limit = self._limit if lease_size <= _SMALL_BYTES else self._limit * 3 // 4
        if size > 0 and lease_size > limit:
            raise InvalidRequestError(
                f"One request may hold {limit >> 20} MiB of {self._subject}, and this one needs "
                "more. Split the request, or raise --max-body-mib."
            )
        if size > 0 and self._held + size > limit:
            message = f"The server is full: it holds {self._held >> 20} MiB of {self._subject}."
            raise ServerFullError(message)
        self._held += size


class Lease:
    """The bytes that one request holds in a `MemoryBudget`."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.held = 0

    def add(self, size: int) -> None:
        """Charges `size` bytes, or frees them if negative. If they don't fit, it only raises."""
        self._budget._change(size, self.held + size)
        self.held += size


def unlimited_lease() -> AbstractContextManager[Lease]:
    """For the commands, which limit their memory by how many replies they run at once."""
    return MemoryBudget("replies", sys.maxsize).lease()
