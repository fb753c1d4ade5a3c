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
from serving.core.sequence import SequenceState
from serving.engine.engine import Engine
from serving.engine.replica_delta import ReplicaDelta
from serving.engine.scheduler import Scheduler
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.sizing import limits_for
from serving.kv_cache.target_cache import TargetCache
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.ops.base import PAGE_SIZE, Segment
from serving.sampling.base import Sampler
from serving.sampling.grammar import GrammarCompiler
from serving.sampling.host import sample_on_host
from serving.spec_decode.baselines.policies.tree_builder import Policy
from serving.spec_decode.baselines.rejection_sampling import RejectionSampler
from serving.spec_decode.context import Corpus, ProposerContext
from serving.spec_decode.cost_model import CostModel
from serving.spec_decode.proposer import Proposer, TrainedProposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer
from serving.spec_decode.registry import POLICIES, PROPOSERS
from serving.spec_decode.speculator import Speculator
from serving.spec_decode.tuner import Tuner
from serving.tokenizer.detokenizer import Decode

TRACE_ROWS = 1024  # features are kept for the end of a longer request

TraceSink = Callable[[Trace, Acceptance, Tensor], None]


@dataclass(frozen=True)
class EngineCore:
    """An engine, with the parts of it that outlive a process or change from outside."""

    engine: Engine
    history: HistorySuffixProposer
    table: TokenTableProposer
    learned: TrainedProposer[Any]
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

    def hear(self, news: ReplicaDelta) -> None:
        """What another replica has learned."""
        self.engine.speculator.tuner.hear(news.tallies)
        if self.history in self.engine.speculator.proposers:
            for trace in news.replies:
                self.history.add(trace.tenant, trace.prompt, trace.tokens[trace.prompt_length :])

    def erase(self, tenant: str) -> None:
        """Its requests under way are answered, and leave nothing."""
        for seq in self.engine.seqs.values():
            if seq.request.tenant == tenant:
                seq.request = replace(seq.request, learn=False)
        self.engine.cache.block_manager.forget_prefixes()
        self.engine.speculator.policy.erase()
        self._aside.clear()  # nothing here can tell which of it is the tenant's
        for source in self._sources():
            source.erase(tenant)

    def expire(self, before: float) -> None:
        for source in self._sources():
            source.expire(before)

    def _sources(self) -> set[Proposer]:
        return {self.history, self.table, self.learned, *self.engine.speculator.proposers}

    def _stateful(self) -> dict[str, Proposer | Policy | Tuner]:
        speculator = self.engine.speculator
        policy = "mixer" if speculator.config.policy == "merged" else speculator.config.policy
        sources = {source.name: source for source in self._sources()}
        return sources | {policy: speculator.policy, "tuner": speculator.tuner}

    def status(self) -> dict[str, Any]:
        engine, scheduler, pool = (
            self.engine,
            self.engine.scheduler,
            self.engine.cache.block_manager,
        )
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


def build_engine(
    target: CausalLM,
    drafter_spec: DrafterSpec,
    decode: Decode,
    config: EngineConfig,
    draft: DraftConfig,
    sink: TraceSink,
    grammars: GrammarCompiler | None = None,
    retention: float = math.inf,
    corpora: Sequence[Corpus] = (),
    costs: CostModel | None = None,
) -> EngineCore:
    """`retention` is the seconds for which a reply may be kept."""
    limits = limits_for(target, config)
    pool = BlockManager(limits.cache_tokens // PAGE_SIZE, config.prefix_cache)
    cache = TargetCache(
        target, pool, min(config.context or target.spec.context, pool.size * PAGE_SIZE)
    )

    def blank_pass(rows: int, cached: int) -> None:
        segment = Segment(range(-(-(cached + rows) // PAGE_SIZE)), cached, rows, cached + rows)
        target.forward([0] * rows, [segment], cache.kv, range(rows))
        target.backend.synchronise()

    def trace(seq: SequenceState) -> None:
        request, sampling = seq.request, seq.sampling
        record = Trace(
            id=uuid.uuid4().hex,
            tenant=request.tenant,
            conversation=request.conversation,
            tokens=seq.tokens,
            prompt_length=seq.prompt_length,
            temperature=sampling.temperature,
            seed=sampling.seed,
            finished=round(time.time(), 3),
            shared=request.shared,
        )
        features = cache.features((seq, max(seq.computed - TRACE_ROWS, 0), seq.computed))
        sink(record, replace(seq.acceptance, drafter_version=learned.version), features)

    costs = costs or CostModel.measure(blank_pass, cache.context)
    ctx = ProposerContext(draft, target, cache, costs, drafter_spec, decode, corpora, retention)
    # These three keep what they have learned, or are given, whether or not they draft.
    trained = next((name for name in draft.sources if name.startswith("model")), "head")
    built = {name: PROPOSERS[name](ctx) for name in {"history", "table", trained, *draft.sources}}
    history, table = built["history"], built["table"]
    learned: Any = built[trained]
    assert isinstance(history, HistorySuffixProposer) and isinstance(table, TokenTableProposer)
    sources = [built[name] for name in dict.fromkeys(draft.sources)]
    speculator = Speculator(sources, POLICIES[draft.policy](ctx), pool, costs, draft)
    sampler = _sampler(target) if draft.verifier == "match" else RejectionSampler(draft.verifier)
    scheduler, interval = Scheduler(pool, limits), config.stream_ms / 1000
    engine = Engine(
        target, cache, scheduler, speculator, sampler, decode, grammars, trace, interval
    )
    return EngineCore(engine, history, table, learned)


def _sampler(target: CausalLM) -> Sampler:
    if target.backend.name != "cuda":
        return sample_on_host
    from serving.ops.cuda.backend import CudaBackend
    from serving.sampling.device import DeviceSampler  # these need triton

    assert isinstance(target.backend, CudaBackend)
    return DeviceSampler(target.backend)
