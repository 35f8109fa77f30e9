"""Tracks each choice's position in its grammar, and fetches token masks from grammar workers.

The engine's thread waits only briefly for a mask. A choice whose mask is late skips the step.
"""

import itertools
import threading
import time
from collections.abc import Iterable, Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple, Protocol

from samebit.errors import GenerationError, InvalidRequestError, SamebitError
from samebit.processing.grammars.host import MASK_LIMITS, GrammarHost, HostEndedError, poll_workers
from samebit.processing.grammars.worker import Limits, Prefix
from samebit.sampling import MaskSource, allows

# How long a step waits for one mask, and for all together. Neither affects any output.
MASK_WAIT_SECONDS, STEP_WAIT_SECONDS = 0.025, 0.1
MAX_DRAFTS = 64  # per choice and step, because each draft needs a copy of the matcher
IDLE_WORKERS, IDLE_BYTES = 32, 256 * 2**20
# A worker starts light, limited to `LIGHT_BYTES`. If it needs more it becomes heavy, limited by
# `MASK_LIMITS`. The two kinds queue separately, so costly grammars never delay ordinary ones.
LIGHT_BYTES = 16 * 2**20
BUSY_LIGHT_WORKERS, BUSY_HEAVY_WORKERS = 32, 2
RESTING_BYTES = 2**30  # the total for workers that are in use but not busy

_matcher_ids = itertools.count(1)


class Masks(MaskSource, Protocol):
    """A `MaskSource` that can fail and be closed: a `Matcher`, or a wrapper around matchers.

    Each choice has its own. A wrapper constrains only parts of the reply.
    """

    @property
    def error(self) -> SamebitError | None:
        """The reason why no token is allowed, or None."""

    def close(self) -> None:
        """Frees the choice's state. Call it when the choice has finished."""


class WorkerPool:
    """Bounds the number and memory of grammar workers, and keeps recent idle ones for reuse.

    A grammar is in use while it has matchers, and idle otherwise. The worker of a grammar in use is
    busy while it computes a mask, and resting in between. `cache_if_idle` is thread-safe, and the
    other methods are for the engine's thread.
    """

    def __init__(self, host: GrammarHost) -> None:
        self.host = host
        self.wait_left = STEP_WAIT_SECONDS  # seconds that this step may still wait
        self.light, self.heavy = _BusyLimit(BUSY_LIGHT_WORKERS), _BusyLimit(BUSY_HEAVY_WORKERS)
        self._in_use: set[Grammar] = set()
        self._resting_bytes = 0  # an upper bound
        self._idle: dict[Grammar, None] = {}  # least recently used first
        self._lock = threading.RLock()

    def begin_step(self) -> None:
        self.wait_left = STEP_WAIT_SECONDS

    def wait(self) -> None:
        """Sleeps until any mask arrives, for at most `MASK_WAIT_SECONDS`."""
        _receive_any(self._in_use, MASK_WAIT_SECONDS)

    def rest(self, grammar: "Grammar") -> None:
        """Counts the grammar's worker as resting. Over `RESTING_BYTES`, stops the largest ones."""
        self._resting_bytes += grammar.worker_bytes
        if self._resting_bytes > RESTING_BYTES:
            resting = sorted((g for g in self._in_use if not g.is_busy), key=lambda g: g.size)
            self._resting_bytes = sum(each.worker_bytes for each in resting)
            while self._resting_bytes > RESTING_BYTES:
                self._resting_bytes -= resting[-1].worker_bytes
                resting.pop().stop()

    def cache_if_idle(self, grammar: "Grammar") -> None:
        """Marks an idle grammar as recently used, and stops the oldest workers over the limits."""
        with self._lock:
            if grammar not in self._in_use:
                self._idle.pop(grammar, None)
                self._idle[grammar] = None
            while len(self._idle) > IDLE_WORKERS or sum(g.size for g in self._idle) > IDLE_BYTES:
                del self._idle[oldest := next(iter(self._idle))]
                oldest.stop()

    def acquire(self, grammar: "Grammar") -> None:
        with self._lock:
            self._idle.pop(grammar, None)
            self._in_use.add(grammar)
        self.rest(grammar)

    def release(self, grammar: "Grammar") -> None:
        with self._lock:
            self._in_use.remove(grammar)
            self.cache_if_idle(grammar)

    def close(self) -> None:
        with self._lock:
            for grammar in (*self._idle, *self._in_use):
                grammar.stop()
        self.host.close()


class _BusyLimit:
    """Limits how many workers are busy at once. The others wait in order of arrival."""

    def __init__(self, max_busy: int) -> None:
        self._max_busy = max_busy
        self._busy: list[Grammar] = []
        self._waiting: dict[Grammar, None] = {}

    def try_start(self, grammar: "Grammar") -> bool:
        """Queues the grammar's next mask request, and returns whether it has been sent."""
        self._waiting[grammar] = None
        if len(self._busy) >= self._max_busy:
            _receive_any(self._busy, 0)
        self._busy = [each for each in self._busy if each.is_busy]
        while self._waiting and len(self._busy) < self._max_busy:
            del self._waiting[first := next(iter(self._waiting))]
            first.send_request()
            self._busy.append(first)
        return grammar not in self._waiting


def _receive_any(grammars: Iterable["Grammar"], seconds: float) -> None:
    busy = {g.worker.fileno(): g for g in grammars if g.worker and g.is_busy}
    workers = [grammar.worker for grammar in busy.values() if grammar.worker]
    for descriptor in poll_workers(workers, seconds) if busy else ():
        busy[descriptor].receive()


class _PendingRequest(NamedTuple):
    """A mask request that a worker has not answered yet."""

    matcher: "Matcher"
    position: tuple[int, tuple[int, ...]]
    is_new_worker: bool  # the worker has served no other request
    time: float


class Grammar:
    """A compiled grammar and its worker process, which any number of requests can share.

    If the worker ends, a new one starts when a mask is next needed, and each choice's tokens are
    sent again. A choice fails only if it fails alone in a new worker, so never because of another
    choice.
    """

    def __init__(
        self,
        source: str,
        first_mask: bytes,
        workers: WorkerPool,
        worker: Connection | None = None,
        worker_bytes: int = 0,
    ) -> None:
        self.source = source
        self.first_mask = first_mask
        self.eos_token_ids = workers.host.eos_token_ids
        self.worker = worker
        self._workers = workers
        self.worker_bytes = worker_bytes
        self.is_heavy = worker_bytes > LIGHT_BYTES // 2
        self._tokens_sent: dict[Matcher, int | None] = {}  # how many tokens of each the worker has
        self._closed: list[int] = []  # matchers that the worker has yet to drop
        self._queue: dict[Matcher, None] = {}  # matchers that want a mask, oldest first
        self._pending: _PendingRequest | None = None
        self._host_ended = False  # during the previous request

    @property
    def size(self) -> int:
        return len(self.source) + self.worker_bytes

    @property
    def is_busy(self) -> bool:
        return self._pending is not None

    def can_begin_with(self, prefix: Prefix) -> bool:
        """Returns whether an output can start with `prefix`. May raise `ValueError`.

        It blocks, so do not call it on the engine's thread.
        """
        worker, mask, _ = self._workers.host.compile(self.source, prefix)
        worker.close()
        return bool(mask)

    def fetch(self, matcher: "Matcher") -> None:
        """Requests the mask that `matcher` wants, and waits briefly for it and earlier ones."""
        if not self._tokens_sent:
            self._workers.acquire(self)
        self._tokens_sent.setdefault(matcher)
        self._queue[matcher] = None
        while matcher in self._queue:
            began = time.monotonic()
            busy_limit = self._workers.heavy if self.is_heavy else self._workers.light
            if self._pending is None and not busy_limit.try_start(self):
                return
            if self._pending and self.worker:
                left = min(self._workers.wait_left, self._pending.time + MASK_WAIT_SECONDS - began)
                if poll_workers([self.worker], left):
                    self.receive()
            self._workers.wait_left -= time.monotonic() - began
            if self._pending:
                return

    def receive(self) -> None:
        """Reads the worker's response, which must have arrived, and passes it to its matcher."""
        assert self._pending and self.worker
        (matcher, position, is_new_worker, _), self._pending = self._pending, None
        was_heavy = self.is_heavy
        outcome, self.worker_bytes = self._workers.host.read_response(self.worker, MASK_LIMITS)
        host_ended_before, self._host_ended = self._host_ended, isinstance(outcome, HostEndedError)
        self.is_heavy |= self.worker_bytes > LIGHT_BYTES // 2
        self._workers.rest(self)
        if isinstance(outcome, Exception):
            self.stop()
            if self._host_ended and not host_ended_before:
                return  # the request is retried with a new fork server
            if not was_heavy:
                self.is_heavy = True
                return  # the request is retried with a heavy worker's memory limit
            if position[1]:
                matcher.accepts_drafts = False
            elif not is_new_worker:
                return  # it is still first in the queue, and so goes first in the next worker
        if position == matcher.wanted:
            self._queue.pop(matcher, None)
        matcher.set_mask(position, outcome)

    def drop(self, matcher: "Matcher") -> None:
        if matcher not in self._tokens_sent:
            return
        del self._tokens_sent[matcher]
        self._queue.pop(matcher, None)
        self._closed.append(matcher.id)
        if not self._tokens_sent:
            if self._pending:
                self.stop()
            self._workers.release(self)

    def stop(self) -> None:
        """Ends the worker process."""
        if self.worker:
            self.worker.close()
        self.worker, self.worker_bytes, self._pending = None, 0, None
        self._tokens_sent, self._closed = dict.fromkeys(self._tokens_sent), []

    def send_request(self) -> None:
        """Sends the oldest queued mask request to the worker. Only `_BusyLimit` calls this."""
        if not self._queue:
            return
        matcher = next(iter(self._queue))
        count, drafts = position = matcher.wanted
        sent = self._tokens_sent[matcher]
        prefix, token_ids = matcher.prefix if sent is None else (), matcher.token_ids[sent:]
        request = (matcher.id, prefix, token_ids, drafts, self._closed)
        is_new_worker = self.worker is None
        limits: Limits = MASK_LIMITS if self.is_heavy else (MASK_LIMITS[0], LIGHT_BYTES)
        try:
            if self.worker:
                self.worker.send((request, limits))
            else:
                self.worker = self._workers.host.fork(self.source, request, limits)
        except OSError as error:
            self.stop()
            if is_new_worker:
                del self._queue[matcher]
                matcher.set_mask(position, error)
            return
        self._tokens_sent[matcher], self._closed = count, []
        self._pending = _PendingRequest(matcher, position, is_new_worker, time.monotonic())


class Matcher:
    """Tracks one choice's position in a grammar, starting after `prefix`, and holds its masks."""

    def __init__(self, grammar: Grammar, prefix: Prefix = ()) -> None:
        self.id = next(_matcher_ids)
        self.prefix = prefix
        self.token_ids: list[int] = []
        self.wanted: tuple[int, tuple[int, ...]] = (0, ())  # the token count and the drafts
        self.accepts_drafts = True  # until a draft makes a worker fail
        self.error: SamebitError | None = None
        self._grammar = grammar
        self._masks: dict[tuple[int, ...], bytes | None] = {}  # by drafts
        if not prefix:
            self._masks[()] = grammar.first_mask

    def is_ready(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bool:
        if len(output_ids) > len(self.token_ids):
            self.token_ids += output_ids[len(self.token_ids) :]
            self._masks = {}
        if (drafts := tuple(drafts)) in self._masks:
            return True
        if drafts:
            if len(drafts) > MAX_DRAFTS or not self.is_ready(output_ids, drafts[:-1]):
                return False
            last, mask = drafts[-1], self._masks[drafts[:-1]] or b""
            if last in self._grammar.eos_token_ids or not allows(mask, last):
                self._masks[drafts] = None  # no token will ever follow this draft
                return True
            if not self.accepts_drafts:
                return False
        self.wanted = (len(self.token_ids), drafts)
        self._grammar.fetch(self)
        return drafts in self._masks

    def allowed_bits(self, output_ids: Sequence[int], drafts: Sequence[int]) -> bytes | None:
        assert len(output_ids) == len(self.token_ids)
        return self._masks[tuple(drafts)]

    def set_mask(self, position: tuple[int, tuple[int, ...]], outcome: bytes | Exception) -> None:
        count, drafts = position
        if count != len(self.token_ids):
            return  # stale: the step ran without those drafts
        if isinstance(outcome, bytes) and outcome:
            self._masks[drafts] = outcome
        elif not drafts:
            self._masks[drafts], self.error = b"", _failure(outcome)

    def close(self) -> None:
        self._grammar.drop(self)


def _failure(outcome: bytes | Exception) -> SamebitError:
    if isinstance(outcome, OSError):
        return GenerationError(f"No process could be started for the grammar: {outcome}")
    cause = outcome or "the text so far does not fit it"
    return InvalidRequestError(f"The grammar cannot be followed any further: {cause!s}")
