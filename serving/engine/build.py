"""Puts an engine together from its settings."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from conf.schema import DraftConfig, EngineConfig
from datastore.records import Acceptance, Trace
from serving.drafters.head import HeadSource
from serving.drafters.source import Source
from serving.drafters.suffix import HistorySource, RequestSource
from serving.engine.cache import TargetCache
from serving.engine.costs import CostModel
from serving.engine.engine import Engine
from serving.engine.job import Job
from serving.engine.pages import PagePool
from serving.engine.scheduler import Scheduler
from serving.engine.speculator import Speculator
from serving.engine.text import Decode
from serving.models.spec import ModelSpec
from serving.models.target import Target
from serving.ops.base import PAGE, Segment

TRACE_ROWS = 1024  # features are kept for the end of a longer request

TraceSink = Callable[[Trace, Acceptance, Tensor], None]


def context_length(spec: ModelSpec, config: EngineConfig) -> int:
    return min(spec.context, config.cache_tokens // PAGE * PAGE)


@dataclass(frozen=True)
class Assembly:
    """An engine, with the parts of it that outlive a process or change from outside."""

    engine: Engine
    history: HistorySource
    head: HeadSource

    def state(self) -> dict[str, Any]:
        speculator = self.engine.speculator
        return {
            "history": self.history.state(),
            "mixer": speculator.mixer.state(),
            "tuner": speculator.tuner.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.history.restore(state["history"])
        self.engine.speculator.mixer.restore(state["mixer"])
        self.engine.speculator.tuner.restore(state["tuner"])

    def status(self) -> dict[str, Any]:
        engine, scheduler, pool = self.engine, self.engine.scheduler, self.engine.cache.pool
        counts = ("prompt_tokens", "generated_tokens")
        passes = ("passes", "tokens", "drafts", "drafted", "accepted")
        return {
            "engine": {
                "backend": engine.target.backend.name,
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
                "cache_used": 1 - pool.available / pool.size,
                "preemptions": scheduler.preemptions,
                "reused_tokens": scheduler.reused_tokens,
                **{name: engine.counts[name] for name in counts},
            },
            "speculation": {
                **{name: engine.counts[name] for name in passes},
                "by_source": dict(engine.accepted_by_source),
            },
            "drafter": {"version": self.head.version},
            "index": {"tokens": self.history.tokens},
            "tuner": {
                "pass_seconds": engine.speculator.costs.curve(),
                "arms": engine.speculator.tuner.state(),
            },
        }


def assemble(
    target: Target,
    fingerprint: str,
    decode: Decode,
    config: EngineConfig,
    draft: DraftConfig,
    sink: TraceSink,
) -> Assembly:
    pool = PagePool(config.cache_tokens // PAGE, config.prefix_cache)
    cache = TargetCache(target, pool, context_length(target.spec, config))
    history = HistorySource(draft.history_tokens)
    head = HeadSource(target, cache, fingerprint, draft.head_depth)
    available: list[Source] = [RequestSource(), history, head]
    sources = [source for source in available if source.name in draft.sources]

    def blank_pass(rows: int) -> None:
        target.forward(
            [0] * rows, [Segment(range(pool.size), 0, rows, rows)], cache.kv, range(rows)
        )

    def trace(job: Job) -> None:
        request, sampling = job.request, job.sampling
        record = Trace(
            id=uuid.uuid4().hex,
            tenant=request.tenant,
            conversation=request.conversation,
            tokens=job.tokens,
            prompt_length=job.prompt_length,
            temperature=sampling.temperature,
            seed=sampling.seed,
        )
        features = cache.features(job, max(job.computed - TRACE_ROWS, 0), job.computed)
        sink(record, replace(job.acceptance, drafter_version=head.version), features)

    speculator = Speculator(sources, pool, CostModel.measure(blank_pass, cache.context), draft)
    engine = Engine(target, cache, Scheduler(pool, config), speculator, decode, trace)
    return Assembly(engine, history, head)
