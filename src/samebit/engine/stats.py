"""Counts and times what the engine does, for logs and metrics."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from samebit.engine.core import Delta, EngineCore
from samebit.engine.inputs.processor import Request
from samebit.errors import brief

logger = logging.getLogger(__name__)

LOG_INTERVAL_SECONDS = 10.0


class LatencyObserver(Protocol):
    """Receives request latencies for metrics. The engine's thread calls it."""

    def first_token(self, seconds: float) -> None: ...

    def next_token(self, seconds: float) -> None: ...

    def finished(self, seconds: float, reason: str) -> None:
        """Is called once for each choice. `reason` is a finish reason, or "error"."""


@dataclass
class _Timing:
    arrived: float
    last_token: dict[int, float] = field(default_factory=dict)  # by choice
    tokens: int = 0
    cached_tokens: int = 0
    reasons: set[str] = field(default_factory=set)


class Stats:
    """Counts tokens, times requests and logs throughput.

    Only the engine's thread writes to it. Any thread may read the totals and the load.
    """

    def __init__(self, engine: EngineCore, *, log_stats: bool, log_requests: bool) -> None:
        self.prompt_tokens = 0
        self.generation_tokens = 0
        self.load = engine.load
        self.observer: LatencyObserver | None = None
        self._log_stats, self._log_requests = log_stats, log_requests
        self._timings: dict[Request, _Timing] = {}
        self._logged = (time.monotonic(), 0, 0)

    def arrived(self, request: Request, at: float) -> None:
        if not self._timings:  # idle time does not count toward throughput
            self._logged = (at, self.prompt_tokens, self.generation_tokens)
        self._timings[request] = _Timing(at)

    def record(self, deltas: Iterable[Delta]) -> None:
        now = time.monotonic()
        for delta in deltas:
            self._record(delta, self._timings[delta.request], now)
        if self._log_stats and now - self._logged[0] >= LOG_INTERVAL_SECONDS:
            self._log_throughput(now)

    def ended(self, request: Request) -> None:
        timing = self._timings.pop(request)
        if self._log_requests and request.pooled_position is None:  # a call has thousands
            logger.info(
                "Request %s: %d prompt tokens (%d cached), %d generated, %s, %.2f s.",
                brief(str(request.id)),
                len(request.prompt_ids),
                timing.cached_tokens,
                timing.tokens,
                "/".join(sorted(timing.reasons)),
                time.monotonic() - timing.arrived,
            )

    def _record(self, delta: Delta, timing: _Timing, now: float) -> None:
        previous = timing.last_token.get(delta.choice)
        reason = "error" if delta.error else delta.finish and delta.finish.reason
        if delta.pooled is not None:
            reason = "stop"
        if (
            delta.choice == 0
            and previous is None
            and (delta.samples or reason in ("length", "stop"))
        ):
            self.prompt_tokens += len(delta.request.prompt_ids)
            timing.cached_tokens = delta.cached_tokens
        if delta.samples:
            self.generation_tokens += len(delta.samples)
            timing.tokens += len(delta.samples)
            timing.last_token[delta.choice] = now
            if self.observer and previous is None:
                self.observer.first_token(now - timing.arrived)
            elif self.observer and previous is not None:
                self.observer.next_token(now - previous)
        if reason:
            timing.reasons.add(reason)
            if self.observer:
                self.observer.finished(now - timing.arrived, reason)

    def _log_throughput(self, now: float) -> None:
        then, prompt_tokens, generation_tokens = self._logged
        self._logged = (now, self.prompt_tokens, self.generation_tokens)
        load = self.load()
        accepted, drafted = load.counts.accepted_tokens, load.counts.draft_tokens
        drafts = f", drafts accepted {accepted / drafted:.1%}" if drafted else ""
        logger.info(
            "Prompt %.0f tokens/s, generation %.1f tokens/s, %d running, %d waiting, "
            "KV pool %.1f%% in use, prefix cache hit rate %.1f%%%s.",
            (self.prompt_tokens - prompt_tokens) / (now - then),
            (self.generation_tokens - generation_tokens) / (now - then),
            load.running,
            load.waiting,
            100 * load.kv_usage,
            100 * load.counts.cache_hit_tokens / max(1, load.counts.cache_query_tokens),
            drafts,
        )
