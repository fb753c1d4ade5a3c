"""Puts an engine together from its settings."""

import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from conf.schema import DraftConfig, EngineConfig
from datastore.records import Acceptance, Trace
from serving.core.sequence import Job
from serving.engine.engine import Engine
from serving.engine.replica_delta import News
from serving.engine.scheduler import Scheduler
from serving.kv_cache.block_manager import PagePool
from serving.kv_cache.sizing import limits_for
from serving.kv_cache.target_cache import TargetCache
from serving.models.draft.drafter import Blueprint
from serving.models.llama import Target
from serving.ops.base import PAGE, Segment
from serving.sampling.base import Sampler
from serving.sampling.grammar import Grammars
from serving.sampling.host import sample_on_host
from serving.spec_decode.baselines.rejection_sampling import RejectingSampler
from serving.spec_decode.context import Corpus, Kit
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import LearnedSource, Source
from serving.spec_decode.proposers.suffix import HistorySource
from serving.spec_decode.proposers.token_table import TableSource
from serving.spec_decode.registry import POLICIES, SOURCES
from serving.spec_decode.speculator import Speculator
from serving.spec_decode.tuner import Tuner
from serving.tokenizer.detokenizer import Decode

TRACE_ROWS = 1024  # features are kept for the end of a longer request

TraceSink = Callable[[Trace, Acceptance, Tensor], None]


@dataclass(frozen=True)
class Assembly:
    """An engine, with the parts of it that outlive a process or change from outside."""

    engine: Engine
    history: HistorySource
    table: TableSource
    learned: LearnedSource[Any]
    _aside: dict[str, Any] = field(default_factory=dict)  # the saved state of other methods' parts

    def swap(self, prepared: object, version: int | None) -> None:
        # Otherwise it is the one that a restored record is about.
        if self.learned.version or self.engine.counts["passes"]:
            self.engine.speculator.renew(self.learned.name)
        self.learned.swap(prepared, version)

    def state(self) -> dict[str, Any]:
        return self._aside | {name: part.state() for name, part in self._stateful().items()}

    def restore(self, state: dict[str, Any]) -> None:
        parts = self._stateful()
        for name, saved in state.items():
            if saved and name in parts:
                parts[name].restore(saved)
            elif saved:
                self._aside[name] = saved

    def hear(self, news: News) -> None:
        """What another replica has learned."""
        self.engine.speculator.tuner.hear(news.tallies)
        if self.history in self.engine.speculator.sources:
            for trace in news.replies:
                self.history.add(trace.tenant, trace.prompt, trace.tokens[trace.prompt_length :])

    def erase(self, tenant: str) -> None:
        """Its requests under way are answered, and leave nothing."""
        for job in self.engine.jobs.values():
            if job.request.tenant == tenant:
                job.request = replace(job.request, learn=False)
        self.engine.cache.pool.forget_prefixes()
        self.engine.speculator.policy.erase()
        self._aside.clear()  # nothing here can tell which of it is the tenant's
        for source in self._sources():
            source.erase(tenant)

    def expire(self, before: float) -> None:
        for source in self._sources():
            source.expire(before)

    def _sources(self) -> set[Source]:
        return {self.history, self.table, self.learned, *self.engine.speculator.sources}

    def _stateful(self) -> dict[str, Source | Policy | Tuner]:
        speculator = self.engine.speculator
        policy = "mixer" if speculator.config.policy == "merged" else speculator.config.policy
        sources = {source.name: source for source in self._sources()}
        return sources | {policy: speculator.policy, "tuner": speculator.tuner}

    def status(self) -> dict[str, Any]:
        engine, scheduler, pool = self.engine, self.engine.scheduler, self.engine.cache.pool
        guesses = engine.speculator.guesses[self.learned.name]
        counts = ("prompt_tokens", "generated_tokens")
        passes = ("passes", "tokens", "drafts", "drafted", "accepted")
        return {
            "engine": {
                "backend": engine.target.backend.name,
                "context": engine.cache.context,
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
                "cache_used": 1 - pool.available / pool.size,
                "preemptions": scheduler.preemptions,
                "admitted_tokens": scheduler.admitted_tokens,
                "reused_tokens": scheduler.reused_tokens,
                **{name: engine.counts[name] for name in counts},
            },
            "speculation": {
                **{name: engine.counts[name] for name in passes},
                "drafting_seconds": engine.speculator.drafting_seconds,
                "seconds": engine.speculator.seconds,
                "plain_seconds": engine.speculator.plain_seconds,
                "by_source": dict(engine.accepted_by_source),
                "drafted_by_source": dict(engine.drafted_by_source),
                "by_position": dict(engine.accepted_by_position),
            },
            "drafter": {
                "version": self.learned.version,
                "asked": guesses["asked"],
                "right": guesses["right"],
            },
            "index": {"tokens": self.history.tokens, "table_entries": self.table.entries},
            "tuner": {
                "pass_seconds": engine.speculator.costs.curve(),
                "arms": engine.speculator.tuner.state(),
            },
        }


def assemble(
    target: Target,
    blueprint: Blueprint,
    decode: Decode,
    config: EngineConfig,
    draft: DraftConfig,
    sink: TraceSink,
    grammars: Grammars | None = None,
    retention: float = math.inf,
    corpora: Sequence[Corpus] = (),
    costs: CostModel | None = None,
) -> Assembly:
    """`retention` is the seconds for which a reply may be kept."""
    limits = limits_for(target, config)
    pool = PagePool(limits.cache_tokens // PAGE, config.prefix_cache)
    cache = TargetCache(target, pool, min(config.context or target.spec.context, pool.size * PAGE))

    def blank_pass(rows: int, cached: int) -> None:
        segment = Segment(range(-(-(cached + rows) // PAGE)), cached, rows, cached + rows)
        target.forward([0] * rows, [segment], cache.kv, range(rows))
        target.backend.synchronise()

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
            finished=round(time.time(), 3),
            shared=request.shared,
        )
        features = cache.features((job, max(job.computed - TRACE_ROWS, 0), job.computed))
        sink(record, replace(job.acceptance, drafter_version=learned.version), features)

    costs = costs or CostModel.measure(blank_pass, cache.context)
    kit = Kit(draft, target, cache, costs, blueprint, decode, corpora, retention)
    # These three keep what they have learned, or are given, whether or not they draft.
    trained = next((name for name in draft.sources if name.startswith("model")), "head")
    built = {name: SOURCES[name](kit) for name in {"history", "table", trained, *draft.sources}}
    history, table = built["history"], built["table"]
    learned: Any = built[trained]
    assert isinstance(history, HistorySource) and isinstance(table, TableSource)
    sources = [built[name] for name in dict.fromkeys(draft.sources)]
    speculator = Speculator(sources, POLICIES[draft.policy](kit), pool, costs, draft)
    sampler = _sampler(target) if draft.verifier == "match" else RejectingSampler(draft.verifier)
    scheduler, interval = Scheduler(pool, limits), config.stream_ms / 1000
    engine = Engine(
        target, cache, scheduler, speculator, sampler, decode, grammars, trace, interval
    )
    return Assembly(engine, history, table, learned)


def _sampler(target: Target) -> Sampler:
    if target.backend.name != "cuda":
        return sample_on_host
    from serving.ops.cuda.backend import CudaBackend
    from serving.sampling.device import DeviceSampler  # these need triton

    assert isinstance(target.backend, CudaBackend)
    return DeviceSampler(target.backend)
