"""Adds up the statistics of all the engines that have served one model."""

from samebit.engine.core import EngineLoad
from samebit.engine.stats import LatencyObserver, Stats
from samebit.scheduler.scheduler import SchedulerCounts


class Totals:
    """Its counters never go back when an engine is replaced. Any thread may read it."""

    def __init__(self) -> None:
        self._observer: LatencyObserver | None = None
        # The tokens in and out and the last load of closed engines, and then the open ones.
        self._state = (0, 0, EngineLoad(0, 0, 0.0, SchedulerCounts(), 0), tuple[Stats, ...]())

    def observe(self, observer: LatencyObserver) -> None:
        self._observer = observer
        for stats in self._state[-1]:
            stats.observer = observer

    def add(self, stats: Stats) -> None:
        stats.observer = self._observer
        self._state = (*self._state[:3], (*self._state[3], stats))

    def remove(self, stats: Stats) -> None:
        prompt, generated, closed, engines = self._state
        closed = _sum(closed, stats.load())._replace(running=0, waiting=0, kv_usage=0.0, replicas=0)
        tokens = (prompt + stats.prompt_tokens, generated + stats.generation_tokens)
        self._state = (*tokens, closed, (*(own for own in engines if own is not stats),))

    def read(self) -> tuple[int, int, EngineLoad]:
        """Returns the tokens in and out, and the load."""
        prompt, generated, load, engines = self._state
        for own in engines:
            prompt, generated = prompt + own.prompt_tokens, generated + own.generation_tokens
            load = _sum(load, own.load())
        return prompt, generated, load


def _sum(older: EngineLoad, newer: EngineLoad) -> EngineLoad:
    return newer._replace(
        running=older.running + newer.running,
        waiting=older.waiting + newer.waiting,
        counts=SchedulerCounts.total([older.counts, newer.counts]),
        resumed_requests=older.resumed_requests + newer.resumed_requests,
    )
