"""Prometheus metrics, under vLLM's names where it has one."""

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from serving.engine.messages import Event

LABELS = ["model_name", "engine"]
SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)
COUNTERS = {
    "vllm:prompt_tokens": ("engine", "prompt_tokens", "Prompt tokens served"),
    "vllm:generation_tokens": ("engine", "generated_tokens", "Tokens generated"),
    "vllm:num_preemptions": ("engine", "preemptions", "Requests that had to give up their cache"),
    "vllm:spec_decode_num_drafts": ("speculation", "drafts", "Drafts verified"),
    "vllm:spec_decode_num_draft_tokens": ("speculation", "drafted", "Tokens drafted"),
    "vllm:spec_decode_num_accepted_tokens": ("speculation", "accepted", "Drafted tokens accepted"),
    "draftloop:trainer_steps": ("trainer", "steps", "Training steps"),
    "draftloop:trainer_restarts": ("trainer", "restarts", "Trainer processes replaced"),
    "draftloop:traffic_shifts": ("trainer", "shifts", "Times that the traffic became another kind"),
}
GAUGES = {
    "vllm:num_requests_running": ("engine", "running", "Requests in the batch"),
    "vllm:num_requests_waiting": ("engine", "waiting", "Requests in the queue"),
    "vllm:kv_cache_usage_perc": ("engine", "cache_used", "Share of the cache held, from 0 to 1"),
    "draftloop:drafter_version": ("drafter", "version", "The version being served, or 0"),
    "draftloop:drafter_asked": (
        "drafter",
        "asked",
        "Next tokens that this version has had to guess",
    ),
    "draftloop:drafter_right": ("drafter", "right", "Those that were among its guesses"),
    "draftloop:index_tokens": ("index", "tokens", "Tokens in the index of past replies"),
    "draftloop:traffic_drift": ("trainer", "drift", "About 1 on steady traffic; over 6 is a shift"),
    "draftloop:trainer_asleep": ("trainer", "asleep", "1 while learning rests on a plateau"),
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
        self._finished = Counter(
            "vllm:request_success",
            "Requests finished",
            [*LABELS, "finished_reason"],
            registry=self._registry,
        )
        self._latencies = {
            stages: Histogram(
                f"vllm:{name}_seconds",
                f"Seconds in the engine: {' + '.join(stages)}",
                LABELS,
                buckets=SECONDS,
                registry=self._registry,
            ).labels(*self._labels)
            for name, stages in STAGES.items()
        }
        self._registry.register(self)

    def observe(self, event: Event) -> None:
        if event.finish:
            self._finished.labels(*self._labels, event.finish).inc()
        if event.timing:
            for stages, histogram in self._latencies.items():
                histogram.observe(sum(getattr(event.timing, stage) for stage in stages))

    def render(self, status: dict[str, Any]) -> bytes:
        self._status = status
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for kind, table in ((CounterMetricFamily, COUNTERS), (GaugeMetricFamily, GAUGES)):
            for name, (section, key, description) in table.items():
                if section == "trainer" and "drift" not in self._status[section]:
                    continue  # it is starting or unreachable, and a zero would read as a reset
                family = kind(name, description, labels=LABELS)
                family.add_metric(self._labels, self._status[section][key] or 0)
                yield family
        by_source = CounterMetricFamily(
            "draftloop:accepted_tokens", "Accepted tokens by source", labels=[*LABELS, "source"]
        )
        for source, count in self._status["speculation"]["by_source"].items():
            by_source.add_metric([*self._labels, source], count)
        yield by_source
