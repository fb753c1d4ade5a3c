"""Puts an engine together from its config."""

import logging
import math
import random
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

from torch import Tensor

from conf.registry import PROPOSERS, SELF_DRAFTING
from conf.schema import DraftConfig, EngineConfig
from datastore.records import Acceptance, Trace
from serving.core.batch import PAGE_SIZE, ForwardBatch, Segment, pages_for
from serving.core.sequence import SequenceState
from serving.engine.core import EngineCore
from serving.engine.engine import Engine
from serving.engine.scheduler import Scheduler
from serving.kv_cache.block_manager import BlockManager
from serving.kv_cache.recurrent_manager import RecurrentBlockManager
from serving.kv_cache.sizing import EngineLimits, Reserved, extras_for, limits_for
from serving.kv_cache.target_cache import TargetCache
from serving.kv_cache.window_manager import WindowBlockManager
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterSpec
from serving.models.footprint import has_room_for_draft_copy
from serving.models.spec import ModelSpec
from serving.ops.base import CacheExtras
from serving.sampling.base import Sampler
from serving.sampling.grammar import GrammarCompiler
from serving.sampling.host import HostSampler
from serving.spec_decode.context import Corpus, ProposerContext
from serving.spec_decode.cost_model import Clock, CostModel
from serving.spec_decode.factory import build_policy, build_proposer
from serving.spec_decode.proposer import TrainedProposer
from serving.spec_decode.proposers.staged.base import StagedModelProposer
from serving.spec_decode.proposers.staged.self_draft import RoundedCopyProposer
from serving.spec_decode.proposers.staged.sibling import sibling_bytes
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer
from serving.spec_decode.speculator import Speculator
from serving.tokenizer.detokenizer import Decode

log = logging.getLogger(__name__)

REJECTION_SAMPLER = "serving.spec_decode.baselines.rejection_sampling:RejectionSampler"

TraceSink = Callable[[Trace, Acceptance, Tensor], None]


def build_engine(
    target: CausalLM,
    config: EngineConfig,
    draft: DraftConfig,
    *,
    drafter_spec: DrafterSpec,
    decode: Decode,
    on_trace: TraceSink | None = None,
    grammars: GrammarCompiler | None = None,
    retention: float = math.inf,
    corpora: Sequence[Corpus] = (),
    costs: CostModel | None = None,
    clock: Clock = time.perf_counter,
    load_staged: bool = True,
    trainer_bytes: int = 0,
) -> EngineCore:
    """Allocate the KV cache, and build the scheduler, the speculator and the sampler around it.

    `on_trace` gets each finished request that allows learning, with its features. `retention` is
    the seconds for which a reply may be kept. Without `costs`, some passes are timed to find them.
    Without `load_staged`, which takes seconds, the caller loads any sibling or copy of the target.
    `trainer_bytes` of a GPU are left for a trainer that shares it.
    """
    reserved = Reserved(_sibling_bytes(drafter_spec, draft), trainer_bytes)
    limits = limits_for(target, config, draft.max_rows, reserved)
    extras = extras_for(target.spec, limits, draft.max_rows)
    if any(name in SELF_DRAFTING or name not in PROPOSERS for name in draft.sources):
        extras = replace(extras, window_pages=0)  # they may write anywhere in a sequence's pages
    if target.backend.device.type == "cuda":
        extras = replace(extras, graph_rows=limits.max_batch_tokens)
    block_manager = _build_block_manager(target.spec, limits, extras, config.prefix_cache)
    context = min(config.context or target.spec.context, block_manager.size * PAGE_SIZE)
    cache = TargetCache(target, block_manager, context, extras)
    costs = costs or CostModel.measure(partial(_run_dummy_pass, target, cache), context)

    ctx = ProposerContext(
        draft, target, cache, costs, drafter_spec, decode, corpora, retention, clock
    )
    trained_name = next((name for name in draft.sources if name.startswith("model")), "head")
    names = {"history", "table", trained_name, *draft.sources}
    built = {name: build_proposer(name, ctx) for name in names}
    history, table, trained = built["history"], built["table"], built[trained_name]
    assert isinstance(history, HistorySuffixProposer)
    assert isinstance(table, TokenTableProposer)
    assert isinstance(trained, TrainedProposer)
    proposers = [built[name] for name in dict.fromkeys(draft.sources)]
    staged = _build_staged_proposers(ctx) if trained in proposers else []
    proposers += staged
    siblings = [each for each in staged if isinstance(each, TrainedProposer)]
    drafters: list[TrainedProposer[Any]] = [*siblings, trained]
    for proposer in staged if load_staged else []:
        proposer.load()()

    def trace(seq: SequenceState) -> None:
        if on_trace:
            acceptance = replace(seq.acceptance, drafter_version=core.trained.version)
            on_trace(_trace_of(seq), acceptance, cache.traced_features(seq))

    engine = Engine(
        target=target,
        cache=cache,
        scheduler=Scheduler(block_manager, limits),
        speculator=Speculator(proposers, build_policy(draft.policy, ctx), costs, draft, clock),
        sampler=_build_sampler(target, draft),
        decode=decode,
        grammars=grammars,
        on_finished=trace,
        stream_seconds=config.stream_ms / 1000,
    )
    core = EngineCore(engine, history, table, drafters, drafter_spec, staged)
    return core


def _build_staged_proposers(ctx: ProposerContext) -> list[StagedModelProposer]:
    """Build the proposers of the sibling and of the target's copy, with no weights yet."""
    drafter_spec = ctx.drafter_spec
    staged: list[StagedModelProposer] = []
    if drafter_spec.sibling:
        staged.append(resolve_name(drafter_spec.kinds[0].kind.proposer)(ctx))
    # On a GPU, the copy would take its memory from the KV cache.
    if not drafter_spec.self_drafts or ctx.target.backend.device.type != "cpu":
        return staged
    if not has_room_for_draft_copy(drafter_spec.target):
        log.info("There is too little memory to draft with a 4-bit copy of the model")
        return staged
    log.info("A 4-bit copy of the model drafts where it pays; draft.self_draft=false saves memory")
    return [*staged, RoundedCopyProposer(ctx)]


def _sibling_bytes(drafter_spec: DrafterSpec, draft: DraftConfig) -> int:
    sibling = drafter_spec.sibling
    return sibling_bytes(sibling.spec) if sibling and "head" in draft.sources else 0


def _build_block_manager(
    spec: ModelSpec, limits: EngineLimits, extras: CacheExtras, share_prefixes: bool
) -> BlockManager:
    pages = limits.cache_tokens // PAGE_SIZE
    if spec.state_size:
        return RecurrentBlockManager(pages, share_prefixes, extras.states)
    if extras.window_pages:
        return WindowBlockManager(
            pages,
            share_prefixes,
            window=max(spec.windows),
            places=extras.window_pages,
            max_owners=limits.max_requests,
        )
    return BlockManager(pages, share_prefixes)


def _run_dummy_pass(target: CausalLM, cache: TargetCache, rows: int, cached: int) -> None:
    """Run a pass of `rows` tokens after `cached` others, and wait for it."""
    end = cached + rows
    segment = Segment(range(pages_for(end)), start=cached, count=rows, trunk=end)
    # Different tokens, so that the time of a mixture of experts grows as more of them are read.
    tokens = random.Random(0).choices(range(target.spec.vocab_size), k=rows)
    target.forward(ForwardBatch(tokens, [segment], range(rows)), cache.kv)
    target.backend.synchronise()


def _trace_of(seq: SequenceState) -> Trace:
    return Trace(
        id=uuid.uuid4().hex,
        tenant=seq.request.tenant,
        conversation=seq.request.conversation,
        tokens=seq.tokens,
        prompt_length=seq.prompt_length,
        # A logged reply was not sampled with our noise, so drafts for it can only be greedy.
        temperature=0.0 if seq.request.logged_reply else seq.sampling.temperature,
        seed=seq.sampling.seed,
        finished=round(time.time(), 3),
        shared=seq.request.shared,
        lora=seq.request.lora,
    )


def _build_sampler(target: CausalLM, draft: DraftConfig) -> Sampler:
    if draft.verifier != "match":
        return resolve_name(REJECTION_SAMPLER)(draft.verifier)
    if target.backend.name != "cuda":
        return HostSampler()
    from serving.ops.cuda.backend import CudaBackend  # these need triton
    from serving.sampling.device import DeviceSampler

    assert isinstance(target.backend, CudaBackend)
    return DeviceSampler(target.backend)
