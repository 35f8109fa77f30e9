"""Prometheus metrics, under vLLM's names so that its dashboards and routers work."""

from collections.abc import Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from samebit.entrypoints.live.totals import Totals

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2, 3.5, 5, 7.5)]


_LATENCIES = {
    "time_to_first_token": "From arrival to first token.",
    "inter_token_latency": "Between a choice's tokens.",
    "e2e_request_latency": "From arrival to a choice's end.",
}


class _Observer:
    """One model's `LatencyObserver`."""

    def __init__(self, model_name: str, latencies: Sequence[Histogram], finished: Counter) -> None:
        self._model_name, self._finished = model_name, finished
        self._first_token, self._next_token, self._end_to_end = (
            family.labels(model_name) for family in latencies
        )
        for reason in ("stop", "length", "abort", "error"):
            finished.labels(model_name, reason)

    def first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def next_token(self, seconds: float) -> None:
        self._next_token.observe(seconds)

    def finished(self, seconds: float, reason: str) -> None:
        self._end_to_end.observe(seconds)
        self._finished.labels(self._model_name, reason).inc()


class Metrics(Collector):
    """Collects the statistics of each model's engine for /metrics."""

    def __init__(self, stats_by_model: Mapping[str, Totals]) -> None:
        self._stats_by_model = stats_by_model
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        latencies = [
            Histogram(
                f"vllm:{name}_seconds", text, ["model_name"], registry=registry, buckets=_SECONDS
            )
            for name, text in _LATENCIES.items()
        ]
        labels = ["model_name", "finished_reason"]
        finished = Counter("vllm:request_success", "Choices ended.", labels, registry=registry)
        for name, stats in stats_by_model.items():
            stats.observe(_Observer(name, latencies, finished))

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        for model_name, stats in self._stats_by_model.items():
            for kind, name, description, value in _values(stats):
                family = kind(f"vllm:{name}", description, labels=["model_name"])
                families.setdefault(name, family).add_metric([model_name], value)
        yield from families.values()


def _values(
    stats: Totals,
) -> Sequence[tuple[type[GaugeMetricFamily | CounterMetricFamily], str, str, float]]:
    gauge, counter = GaugeMetricFamily, CounterMetricFamily
    prompt_tokens, generation_tokens, load = stats.read()
    counts = load.counts
    return (
        (gauge, "num_requests_running", "Sequences in the batch.", load.running),
        (gauge, "num_requests_waiting", "Sequences in the queue.", load.waiting),
        (gauge, "kv_cache_usage_perc", "Share of KV blocks held, 0 to 1.", load.kv_usage),
        (gauge, "num_replicas", "Replicas that are up.", load.replicas),
        (counter, "resumed_requests", "Moved off a dead replica.", load.resumed_requests),
        (counter, "prompt_tokens", "Prompt tokens, cached or not.", prompt_tokens),
        (counter, "generation_tokens", "Tokens generated.", generation_tokens),
        (counter, "prefix_cache_queries", "Tokens looked up.", counts.cache_query_tokens),
        (counter, "prefix_cache_hits", "Tokens found.", counts.cache_hit_tokens),
        (counter, "num_preemptions", "Sequences sent back to wait.", counts.preemptions),
        (counter, "spec_decode_num_drafts", "Chunks that had drafts.", counts.drafts),
        (counter, "spec_decode_num_draft_tokens", "Tokens drafted.", counts.draft_tokens),
        (counter, "spec_decode_num_accepted_tokens", "Those accepted.", counts.accepted_tokens),
        (counter, "swap_out_blocks", "Blocks written to swap.", counts.swapped_out_blocks),
        (counter, "swap_in_blocks", "Blocks read back.", counts.swapped_in_blocks),
        (counter, "encoded_tiles", "Tiles of images that were encoded.", counts.encoded_tiles),
        (counter, "disk_read_blocks", "Blocks read from --kv-cache-dir.", counts.disk_read_blocks),
        (
            counter,
            "swap_failures",
            "Blocks not written, or read back bad.",
            counts.swap_failures,
        ),
    )
