"""One method on a bare engine, for `bench methods=…`."""

import copy
import gc
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType, ModuleType

from torch import Tensor

from conf.schema import DraftConfig, EngineConfig
from datastore.records import Trace
from pipeline.bench.methods.replay import Recording, can_replay, remembers, replaying
from pipeline.launch.model import OpenedModel
from serving.core.request import Request
from serving.engine.builder import build_engine
from serving.models.causal_lm import CausalLM
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.baselines.policies.tree_builder import TreeBuilder, TreePolicy
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposer

LIVE_REHEARSALS = 2  # for sources that need real passes


@dataclass
class Outcome:
    """Of one request, after its first token."""

    tokens: list[int] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    seconds: float = 0.0
    plain_seconds: float = 0.0  # of decoding it plainly, by the cost curve


class Idle(TreePolicy):
    def explore(self, builder: TreeBuilder, sources: Sequence[Proposer], budget: int) -> None:
        """Drafts nothing, so that the sources only watch."""


class Trial:
    def __init__(
        self,
        model: OpenedModel,
        target: CausalLM,
        engine: EngineConfig,
        draft: DraftConfig,
        costs: CostModel | None = None,
    ) -> None:
        self.traces: dict[int, tuple[Trace, Tensor]] = {}  # by the request's seed
        self.core = build_engine(
            target,
            engine,
            draft,
            drafter_spec=model.drafter_spec,
            decode=model.served.tokenizer.decode,
            on_trace=lambda trace, _, features: self.traces.update(
                {trace.seed: (trace, features.cpu())}
            ),
            corpora=model.corpora,
            costs=copy.deepcopy(costs),
        )
        self.engine = self.core.engine
        self.costs = costs or self.engine.speculator.costs
        sources = self.engine.speculator.proposers
        # A device's head is queued by its sampler.
        self._live = any(not (can_replay(source) or remembers(source)) for source in sources)
        self._live |= draft.policy == "merged" and target.backend.name == "cuda"
        self.replays = all(can_replay(source) for source in sources) and not self._live

    def drafting_bytes(self) -> int:
        """All that the sources and the policy hold, their caches in full, and the target aside."""
        ctx = (speculator := self.engine.speculator).policy.ctx
        shared = (
            ctx,
            *vars(ctx).values(),
            ctx.target.backend,
            ctx.target.executor,
            ctx.cache.block_manager,
        )
        seen, total = set(map(id, shared)), 0
        found: list[object] = [*speculator.proposers, speculator.policy]
        while found:
            each = found.pop()
            if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
                continue
            seen.add(id(each))
            total += each.nbytes if isinstance(each, Tensor) else sys.getsizeof(each)
            found += () if isinstance(each, Tensor) else gc.get_referents(each)
        return total

    def serve(self, requests: Sequence[Request]) -> Iterator[int]:
        """All at once. Yields how many have ended at each step."""
        for request in requests:
            self.engine.add(self.engine.prepare(request))
        while self.engine.seqs:
            yield sum(bool(event.finish) for event in self.engine.step())

    def learn(
        self,
        drafter: DrafterWeights | None,
        lessons: Sequence[Request],
        rehearsals: Sequence[Request],
        known: Mapping[str, Recording],
    ) -> None:
        """Lessons are only read. Rehearsals are drafted for, so that a policy and the tuner find
        how far to trust the drafter, which must not have trained on them."""
        speculator = self.engine.speculator
        sources, policy, config = speculator.proposers, speculator.policy, speculator.config
        if not (type(policy).observe is not Policy.observe or config.tune):
            read = len(rehearsals) - LIVE_REHEARSALS * self._live
            lessons, rehearsals = [*lessons, *rehearsals[:read]], rehearsals[read:]
        with replaying(self.engine, known):
            speculator.proposers = [source for source in sources if remembers(source)]
            speculator.policy, speculator.config = Idle(policy.ctx), replace(config, tune=False)
            sum(self.serve(lessons if speculator.proposers else []))
        speculator.proposers, speculator.policy, speculator.config = sources, policy, config
        if drafter:
            self.core.swap(self.core.trained.prepare(drafter), 1)
        for request in rehearsals:
            self.run(request, None if self._live else known)
        self.traces.clear()

    def run(self, request: Request, known: Mapping[str, Recording] | None = None) -> Outcome:
        if known:
            with replaying(self.engine, known):
                return self.run(request)
        outcome = Outcome()
        for _ in self.steps(request, outcome):
            pass
        return outcome

    def steps(self, request: Request, outcome: Outcome) -> Iterator[None]:
        engine = self.engine
        engine.add(seq := engine.prepare(request))
        while engine.seqs:
            decoding, cached, before = seq.decoding, seq.computed, engine.counts.copy()
            started = engine.speculator.clock()
            engine.step()
            if decoding:
                outcome.seconds += engine.speculator.clock() - started
                outcome.counts += (new := engine.counts - before)
                outcome.plain_seconds += new["tokens"] * self.costs.seconds(Work(1, cached, cached))
            outcome.tokens = seq.tokens
            yield


def race(trials: Sequence[Trial], request: Request) -> list[Outcome]:
    """Whichever is behind takes the next step, so that the machine's drift falls on all."""
    outcomes = [Outcome() for _ in trials]
    going = {i: trial.steps(request, outcomes[i]) for i, trial in enumerate(trials)}
    while going:
        behind = min(going, key=lambda i: len(outcomes[i].tokens))
        if next(going[behind], True):
            del going[behind]
    return outcomes
