"""Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from serving.core.outputs import RequestOutput

LABELS = ["model_name", "engine"]
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
COUNTERS = {
    "vllm:prompt_tokens": ("engine", "prompt_tokens", "Prompt tokens served"),
    "vllm:generation_tokens": ("engine", "generated_tokens", "Tokens generated"),
    "vllm:num_preemptions": ("engine", "preemptions", "Requests that had to give up their cache"),
    "vllm:prefix_cache_queries": ("engine", "admitted_tokens", "Tokens looked for in the cache"),
    "vllm:prefix_cache_hits": ("engine", "reused_tokens", "Those that were found"),
    "vllm:spec_decode_num_drafts": ("speculation", "drafts", "Drafts verified"),
    "vllm:spec_decode_num_draft_tokens": ("speculation", "drafted", "Tokens drafted"),
    "vllm:spec_decode_num_accepted_tokens": ("speculation", "accepted", "Drafted tokens accepted"),
    "draftloop:decode_seconds": ("speculation", "seconds", "Time of the steps that could draft"),
    "draftloop:plain_seconds": ("speculation", "plain_seconds", "Its estimate for plain decoding"),
    "draftloop:engine_restarts": ("engine", "restarts", "Engine processes replaced"),
    "draftloop:traces_dropped": ("traces", "dropped", "Traces that could not be stored"),
    "draftloop:traces_unsampled": ("traces", "unsampled", "Traces beyond the set rate"),
    "draftloop:trainer_steps": ("trainer", "steps", "Training steps"),
    "draftloop:trainer_restarts": ("trainer", "restarts", "Trainer processes replaced"),
    "draftloop:rollbacks": ("trainer", "rollbacks", "Versions rolled back for low acceptance"),
    "draftloop:traffic_shifts": ("trainer", "shifts", "Times that the traffic became another kind"),
}
GAUGES = {
    "vllm:num_requests_running": ("engine", "running", "Requests in the batch"),
    "vllm:num_requests_waiting": ("engine", "waiting", "Requests in the queue"),
    "vllm:kv_cache_usage_perc": ("engine", "cache_used", "Share of the cache held, from 0 to 1"),
    "draftloop:replicas": ("engine", "replicas", "Replicas that are serving"),
    "draftloop:drafter_version": ("drafter", "version", "The version being served, or 0"),
    "draftloop:drafter_asked": ("drafter", "asked", "Tokens that this version has had to guess"),
    "draftloop:drafter_right": ("drafter", "right", "Those that were among its guesses"),
    "draftloop:index_tokens": ("index", "tokens", "Tokens in the index of past replies"),
    "draftloop:traces_stored": ("traces", "stored", "Traces held"),
    "draftloop:traffic_drift": ("trainer", "drift", "About 1 on steady traffic; over 6 is a shift"),
    "draftloop:trainer_asleep": ("trainer", "asleep", "1 while learning rests on a plateau"),
}
# Counters with one more label, which is the last item.
BREAKDOWNS = {
    "vllm:spec_decode_num_accepted_tokens_per_pos": ("speculation", "by_position", "position"),
    "draftloop:accepted_tokens": ("speculation", "by_source", "source"),
    "draftloop:drafted_tokens": ("speculation", "drafted_by_source", "source"),
    "draftloop:gate_decisions": ("trainer", "decisions", "decision"),
}
STAGES = {
    "request_queue_time": ("queued",),
    "request_prefill_time": ("prefill",),
    "request_decode_time": ("decode",),
    "time_to_first_token": ("queued", "prefill"),
    "e2e_request_latency": ("queued", "prefill", "decode"),
}


class Metrics:
    def __init__(self, model: str) -> None:
        self._labels, self._registry = [model, "0"], CollectorRegistry()
        self._status: dict[str, Any] = {}
        self._finished, self._failed = (
            Counter(name, description, [*LABELS, label], registry=self._registry)
            for name, description, label in (
                ("vllm:request_success", "Requests finished", "finished_reason"),
                ("draftloop:request_errors", "Requests answered with an error", "status"),
            )
        )
        for status in (429, 500, 503):  # an alert on a rise needs a zero to rise from
            self._failed.labels(*self._labels, status)
        self._latencies = {
            stages: self._histogram(name, f"Seconds in the engine: {' + '.join(stages)}")
            for name, stages in STAGES.items()
        }
        self._gaps = self._histogram("inter_token_latency", "Seconds between a stream's chunks")
        self._per_token = self._histogram("request_time_per_output_token", "After the first token")
        self._registry.register(self)

    def observe(self, event: RequestOutput, gap: float | None) -> None:
        if gap:
            self._gaps.observe(gap)
        if event.finish:
            self._finished.labels(*self._labels, event.finish).inc()
        if event.timing:
            for stages, histogram in self._latencies.items():
                histogram.observe(sum(getattr(event.timing, stage) for stage in stages))
            if event.timing.per_token is not None:
                self._per_token.observe(event.timing.per_token)

    def observe_error(self, status: int) -> None:
        self._failed.labels(*self._labels, status).inc()

    def render(self, status: dict[str, Any]) -> bytes:
        drafter = status["drafter"]
        self._status = status | {"drafter": drafter | {"version": drafter["version"] or 0}}
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """A figure that is unknown just now is left out, as a zero would read as a reset."""
        for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (section, key, description) in table.items():
                if (value := self._status[section].get(key)) is not None:
                    family = kind(name, description, labels=LABELS)
                    family.add_metric(self._labels, value)
                    yield family
        for name, (section, key, label) in BREAKDOWNS.items():
            counts = CounterMetricFamily(name, f"By {label}", labels=[*LABELS, label])
            for value, count in self._status[section].get(key, {}).items():
                counts.add_metric([*self._labels, str(value)], count)
            yield counts
        parts = GaugeMetricFamily("draftloop:up", "1 if the part is well", labels=[*LABELS, "part"])
        for part, trouble in self._status["parts"].items():
            parts.add_metric([*self._labels, part], not trouble)
        yield parts

    def _histogram(self, name: str, description: str) -> Histogram:
        family = Histogram(
            f"vllm:{name}_seconds", description, LABELS, buckets=SECONDS, registry=self._registry
        )
        return family.labels(*self._labels)
