"""Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, Sample

from serving.core.outputs import RequestOutput
from serving.core.status import WAIT_REASONS, ServerStatus


class Scalar(NamedTuple):
    """A metric that is one number in the status."""

    description: str
    read: Callable[[ServerStatus], float | None]  # None if it is unknown just now


class Breakdown(NamedTuple):
    """A counter with one more label, whose values are the keys of a mapping in the status."""

    label: str
    read: Callable[[ServerStatus], Mapping[Any, Any]]


LABELS = ["model_name", "engine"]
LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
COUNTERS = {
    "vllm:prompt_tokens": Scalar("Prompt tokens served", lambda s: s["engine"]["prompt_tokens"]),
    "vllm:generation_tokens": Scalar("Tokens generated", lambda s: s["engine"]["generated_tokens"]),
    "vllm:num_preemptions": Scalar(
        "Requests that had to give up their cache", lambda s: s["engine"]["preemptions"]
    ),
    "vllm:prefix_cache_queries": Scalar(
        "Tokens looked for in the cache", lambda s: s["engine"]["admitted_tokens"]
    ),
    "vllm:prefix_cache_hits": Scalar(
        "Those that were found", lambda s: s["engine"]["reused_tokens"]
    ),
    "vllm:spec_decode_num_drafts": Scalar("Drafts verified", lambda s: s["speculation"]["drafts"]),
    "vllm:spec_decode_num_draft_tokens": Scalar(
        "Tokens drafted", lambda s: s["speculation"]["drafted"]
    ),
    "vllm:spec_decode_num_accepted_tokens": Scalar(
        "Drafted tokens accepted", lambda s: s["speculation"]["accepted"]
    ),
    "draftloop:decode_seconds": Scalar(
        "Time of the steps that could draft", lambda s: s["speculation"]["seconds"]
    ),
    "draftloop:plain_seconds": Scalar(
        "Its estimate for plain decoding", lambda s: s["speculation"]["plain_seconds"]
    ),
    "draftloop:engine_restarts": Scalar(
        "Engine processes replaced", lambda s: s["engine"]["restarts"]
    ),
    "draftloop:traces_dropped": Scalar(
        "Traces that could not be stored", lambda s: s["traces"]["dropped"]
    ),
    "draftloop:traces_unsampled": Scalar(
        "Traces beyond the set rate", lambda s: s["traces"]["unsampled"]
    ),
    "draftloop:trainer_steps": Scalar("Training steps", lambda s: s["trainer"]["steps"]),
    "draftloop:trainer_restarts": Scalar(
        "Trainer processes replaced", lambda s: s["trainer"]["restarts"]
    ),
    "draftloop:rollbacks": Scalar(
        "Versions rolled back for low acceptance", lambda s: s["trainer"].get("rollbacks")
    ),
    "draftloop:traffic_shifts": Scalar(
        "Times that the traffic became another kind", lambda s: s["trainer"].get("shifts")
    ),
}
GAUGES = {
    "vllm:num_requests_running": Scalar("Requests in the batch", lambda s: s["engine"]["running"]),
    "vllm:num_requests_waiting": Scalar("Requests in the queue", lambda s: s["engine"]["waiting"]),
    "vllm:kv_cache_usage_perc": Scalar(
        "Share of the cache held, from 0 to 1", lambda s: s["engine"]["cache_used"]
    ),
    "draftloop:replicas": Scalar(
        "Replicas that are serving", lambda s: s["engine"].get("replicas")
    ),
    "draftloop:drafter_version": Scalar(
        "The version being served, or 0", lambda s: s["drafter"]["version"] or 0
    ),
    "draftloop:drafter_asked": Scalar(
        "Tokens that this version has had to guess", lambda s: s["drafter"]["asked"]
    ),
    "draftloop:drafter_right": Scalar(
        "Those that were among its guesses", lambda s: s["drafter"]["right"]
    ),
    "draftloop:index_tokens": Scalar(
        "Tokens in the index of past replies", lambda s: s["index"]["tokens"]
    ),
    "draftloop:traces_stored": Scalar("Traces held", lambda s: s["traces"]["stored"]),
    "draftloop:traffic_drift": Scalar(
        "About 1 on steady traffic; over 6 is a shift", lambda s: s["trainer"].get("drift")
    ),
    "draftloop:trainer_asleep": Scalar(
        "1 while learning rests on a plateau", lambda s: s["trainer"].get("asleep")
    ),
}
BREAKDOWNS = {
    "vllm:spec_decode_num_accepted_tokens_per_pos": Breakdown(
        "position", lambda s: s["speculation"]["by_position"]
    ),
    "draftloop:accepted_tokens": Breakdown("source", lambda s: s["speculation"]["by_source"]),
    "draftloop:drafted_tokens": Breakdown(
        "source", lambda s: s["speculation"]["drafted_by_source"]
    ),
    "draftloop:gate_decisions": Breakdown("decision", lambda s: s["trainer"].get("decisions", {})),
}


class Metrics:
    """Counts requests as they finish. All other metrics are read from the status at each scrape."""

    def __init__(self, model: str) -> None:
        self._labels = [model, "0"]
        self._registry = CollectorRegistry()
        self._finished = self._counter(
            "vllm:request_success", "Requests finished", "finished_reason"
        )
        self._errors = self._counter(
            "draftloop:request_errors", "Requests answered with an error", "status"
        )
        for status_code in (429, 500, 503):  # an alert on a rise needs a zero to rise from
            self._errors.labels(*self._labels, status_code)
        self._queue_time = self._stage_histogram("request_queue_time", "queued")
        self._prefill_time = self._stage_histogram("request_prefill_time", "prefill")
        self._decode_time = self._stage_histogram("request_decode_time", "decode")
        self._time_to_first_token = self._stage_histogram("time_to_first_token", "queued + prefill")
        self._e2e_latency = self._stage_histogram(
            "e2e_request_latency", "queued + prefill + decode"
        )
        self._inter_token_latency = self._histogram(
            "inter_token_latency", "Seconds between a stream's chunks"
        )
        self._time_per_token = self._histogram(
            "request_time_per_output_token", "After the first token"
        )

    def observe(self, output: RequestOutput, gap: float | None) -> None:
        """Count an output. `gap` is the time since its request's previous one, if there was one."""
        if gap:
            self._inter_token_latency.observe(gap)
        if output.finish:
            self._finished.labels(*self._labels, output.finish).inc()
        if timing := output.timing:
            self._queue_time.observe(timing.queued)
            self._prefill_time.observe(timing.prefill)
            self._decode_time.observe(timing.decode)
            self._time_to_first_token.observe(timing.queued + timing.prefill)
            self._e2e_latency.observe(timing.queued + timing.prefill + timing.decode)
            if timing.per_token is not None:
                self._time_per_token.observe(timing.per_token)

    def observe_error(self, status_code: int) -> None:
        self._errors.labels(*self._labels, status_code).inc()

    def of_requests(self) -> list[Metric]:
        """Return what this process has counted."""
        return list(self._registry.collect())

    def render(self, status: ServerStatus, of_requests: Sequence[Metric]) -> bytes:
        """Return the body of /metrics."""
        return generate_latest(_Collector(status, of_requests, self._labels))

    def _counter(self, name: str, description: str, label: str) -> Counter:
        return Counter(name, description, [*LABELS, label], registry=self._registry)

    def _stage_histogram(self, name: str, stages: str) -> Histogram:
        return self._histogram(name, f"Seconds in the engine: {stages}")

    def _histogram(self, name: str, description: str) -> Histogram:
        family = Histogram(
            f"vllm:{name}_seconds",
            description,
            LABELS,
            buckets=LATENCY_BUCKETS,
            registry=self._registry,
        )
        return family.labels(*self._labels)


def add_up(processes: Iterable[Sequence[Metric]]) -> list[Metric]:
    """Sum the counters and histograms of several processes."""
    families: dict[str, Metric] = {}
    samples: dict[str, dict[object, Sample]] = {}
    for metric in chain.from_iterable(processes):
        families.setdefault(metric.name, Metric(metric.name, metric.documentation, metric.type))
        own = samples.setdefault(metric.name, {})
        for sample in metric.samples:
            key = sample.name, tuple(sample.labels.items())
            value = sample.value
            if known := own.get(key):
                is_time = sample.name.endswith("_created")
                value = min(value, known.value) if is_time else value + known.value
            own[key] = sample._replace(value=value)
    for name, family in families.items():
        family.samples = list(samples[name].values())
    return list(families.values())


class _Collector:
    def __init__(
        self, status: ServerStatus, of_requests: Sequence[Metric], labels: list[str]
    ) -> None:
        self._of_requests = of_requests
        self._status = status
        self._labels = labels

    def collect(self) -> Iterator[Metric]:
        yield from self._of_requests
        yield from self._scalars(CounterMetricFamily, COUNTERS)
        yield from self._scalars(GaugeMetricFamily, GAUGES)
        for name, (label, read) in BREAKDOWNS.items():
            counts = CounterMetricFamily(name, f"By {label}", labels=[*LABELS, label])
            for key, count in read(self._status).items():
                counts.add_metric([*self._labels, str(key)], count)
            yield counts
        up = GaugeMetricFamily("draftloop:up", "1 if the part is well", labels=[*LABELS, "part"])
        for part, error in self._status["parts"].items():
            up.add_metric([*self._labels, part], 0 if error else 1)
        yield up
        waiting = GaugeMetricFamily(
            "draftloop:trainer_waiting", "1 for what it waits for", labels=[*LABELS, "reason"]
        )
        for reason in WAIT_REASONS:
            is_waiting = reason == self._status["trainer"].get("waiting_for")
            waiting.add_metric([*self._labels, reason], int(is_waiting))
        yield waiting

    def _scalars(
        self,
        family_class: type[CounterMetricFamily | GaugeMetricFamily],
        scalars: dict[str, Scalar],
    ) -> Iterator[Metric]:
        """Yield the metrics that are known just now, as a zero would read as a reset."""
        for name, (description, read) in scalars.items():
            value = read(self._status)
            if value is not None:
                family = family_class(name, description, labels=LABELS)
                family.add_metric(self._labels, value)
                yield family
