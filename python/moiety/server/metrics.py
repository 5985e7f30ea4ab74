"""Prometheus series. Those that vLLM has keep its names, so that its dashboards work."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from moiety.server.status import Status

_MODEL = ["model_name"]
_TOKEN_SECONDS = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.075,
    0.1,
    0.15,
    0.2,
    0.3,
    0.5,
    0.75,
    1,
    2.5,
    5,
    10,
    20,
    40,
    80,
)
_REQUEST_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640, 2560)


class Metrics(Collector):
    """The collector behind /metrics: the requests' latencies and the engine's statistics."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        self._generated = 0

        def histogram(name: str, text: str, buckets: tuple[float, ...] = _REQUEST_SECONDS) -> Histogram:
            series = Histogram(f"vllm:{name}_seconds", text, _MODEL, registry=self._registry, buckets=buckets)
            return series.labels(status.model_name)

        self._first_token = histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens = histogram("inter_token_latency", "Between two outputs.", _TOKEN_SECONDS)
        self._per_token = histogram(
            "request_time_per_output_token",
            "A completion's time from its first output to its last, over the tokens that came in it.",
            _TOKEN_SECONDS,
        )
        self._whole = histogram("e2e_request_latency", "From a request's arrival to its last token.")
        self._queued = histogram("request_queue_time", "Until a request's first step.")
        ends = Counter(
            "vllm:request_success",
            "Ended completions.",
            [*_MODEL, "finished_reason"],
            registry=self._registry,
        )
        self._ends = {
            reason: ends.labels(status.model_name, reason) for reason in ("stop", "length", "abort", "error")
        }

    def count_start(self, first_token_seconds: float, queue_seconds: float) -> None:
        self._first_token.observe(first_token_seconds)
        self._queued.observe(queue_seconds)

    def count_tokens(self, tokens: int, seconds_since_last: float | None) -> None:
        self._generated += tokens
        if seconds_since_last is not None:
            self._between_tokens.observe(seconds_since_last)

    def count_pace(self, seconds_per_token: float) -> None:
        self._per_token.observe(seconds_per_token)

    def count_end(self, reason: str, seconds: float | None) -> None:
        self._ends[reason].inc()
        if seconds is not None:
            self._whole.observe(seconds)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        engine, model = self._status.engine, self._status.model_name
        stats = engine.stats()
        counters = [
            ("vllm:prompt_tokens", "Prompt tokens of the requests that have run.", stats.prompt_tokens),
            ("vllm:generation_tokens", "Generated tokens.", self._generated),
            ("vllm:prefix_cache_queries", "Prompt tokens that were looked up.", stats.prompt_tokens),
            ("vllm:prefix_cache_hits", "Prompt tokens that the prefix cache had.", stats.cached_tokens),
            ("vllm:num_preemptions", "Times that a request lost its KV pages.", stats.preemptions),
            ("vllm:spec_decode_num_drafts", "Drafts that were checked.", stats.drafts),
            ("vllm:spec_decode_num_draft_tokens", "Draft tokens that were checked.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens that were kept.", stats.accepted_tokens),
            ("moiety:failovers", "Ranks that were lost while they served.", stats.failovers),
            ("moiety:checksum_errors", "Corrupted messages between hosts.", stats.checksum_errors),
            ("moiety:replayed_requests", "Requests that lost their replica.", stats.replayed_requests),
            ("moiety:expert_hits", "Experts that a step found in memory.", stats.expert_hits),
            ("moiety:expert_misses", "Experts that a step read from disk.", stats.expert_misses),
            ("moiety:expert_read_bytes", "Bytes read for missed experts.", stats.expert_bytes_read),
            ("moiety:weight_cache_hits", "Parts that the weight cache had.", stats.weight_cache_hits),
            ("moiety:weight_cache_misses", "Parts that the weight cache lacked.", stats.weight_cache_misses),
            (
                "moiety:weight_cache_read_bytes",
                "Bytes read from the weight cache.",
                stats.weight_cache_bytes_read,
            ),
            ("moiety:restored_tokens", "Positions that came from kv_cache_dir.", stats.restored_tokens),
            ("moiety:kv_read_bytes", "Bytes read from kv_cache_dir.", stats.kv_bytes_read),
            ("moiety:kv_written_bytes", "Bytes written to kv_cache_dir.", stats.kv_bytes_written),
        ]
        gauges = [
            ("vllm:num_requests_running", "Requests that hold KV pages.", stats.running_requests),
            ("vllm:num_requests_waiting", "Requests that wait for a replica.", stats.waiting_requests),
            ("vllm:kv_cache_usage_perc", "The share of KV pages in use, up to 1.", stats.kv_cache_usage),
            ("moiety:kv_disk_bytes", "Bytes that kv_cache_dir holds.", stats.kv_bytes_on_disk),
            ("moiety:uncovered_experts", "Experts that no rank has.", engine.health().uncovered_experts),
            ("moiety:expert_imbalance", "The busiest rank's rows over the mean.", self._status.imbalance()),
        ]
        for kind, rows in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, text, value in rows:
                family = kind(name, text, labels=_MODEL)
                family.add_metric([model], value)
                yield family

        accepted = CounterMetricFamily(
            "vllm:spec_decode_num_accepted_tokens_per_pos",
            "Draft tokens that were kept, by their position in the draft.",
            labels=[*_MODEL, "position"],
        )
        for position, count in enumerate(stats.accepted_tokens_per_position):
            accepted.add_metric([model, str(position)], count)
        yield accepted

        states = GaugeMetricFamily(
            "moiety:rank_state", "1 for the state that a rank is in.", labels=[*_MODEL, "rank", "state"]
        )
        for rank in engine.ranks():
            for state in ("loading", "up", "down"):
                states.add_metric([model, str(rank.rank), state], rank.state == state)
        yield states
