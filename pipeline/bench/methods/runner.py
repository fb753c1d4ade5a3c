"""One method on an engine of its own: it learns from recordings, and is then replayed or run."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from pipeline.bench.harness import EngineRun, run_alone
from pipeline.bench.memory import reachable_bytes
from pipeline.bench.methods.replay import Recordings, can_replay, learns_online, replaying
from serving.core.request import Request
from serving.core.tree import Tree
from serving.llm import LLM
from serving.models.draft.drafter import DrafterWeights
from serving.spec_decode.policy import Grown, Policy
from serving.spec_decode.proposer import Proposer

# For a method that needs real passes, unless its policy or its tuner has something to learn.
MIN_REAL_WARM_UPS = 2


class NoDraftPolicy(Policy):
    """Drafts nothing, so that the proposers only observe."""

    def grow(
        self, trees: Sequence[Tree], proposers: Sequence[Proposer], rows: int, floor: float
    ) -> Grown:
        return {}


class MethodRunner:
    def __init__(self, llm: LLM, recordings: Recordings) -> None:
        self.llm = llm
        self._recordings = recordings
        self._speculator = llm.engine.speculator
        proposers = self._speculator.proposers
        # On a GPU, the default policy's head is queued behind the real sampler.
        drafts_on_device = (
            self._speculator.config.policy == "merged" and llm.engine.target.backend.name == "cuda"
        )
        self._needs_real_warm_up = drafts_on_device or not all(
            can_replay(proposer) or learns_online(proposer) for proposer in proposers
        )
        self.can_replay = not drafts_on_device and all(map(can_replay, proposers))

    def learn(
        self,
        drafter: DrafterWeights | None,
        train_set: Sequence[Request],
        warm_up_set: Sequence[Request],
    ) -> None:
        """Show the proposers the train set's replies, and then draft for the warm-up set.

        The warm-up is where the policy and the tuner find how far to trust the drafter, so the
        drafter must not have been trained on it.
        """
        policy_learns = type(self._speculator.policy).observe is not Policy.observe
        if not (policy_learns or self._speculator.config.tune):
            kept = MIN_REAL_WARM_UPS if self._needs_real_warm_up else 0
            split = max(len(warm_up_set) - kept, 0)
            train_set = [*train_set, *warm_up_set[:split]]
            warm_up_set = warm_up_set[split:]
        if any(map(learns_online, self._speculator.proposers)):
            with replaying(self.llm.engine, self._recordings), self._only_observing():
                self.llm.run(*train_set)
        if drafter:
            self.llm.swap(drafter)
        if self._needs_real_warm_up:
            self.run(warm_up_set)
        else:
            self.replay(warm_up_set)

    def run(self, requests: Sequence[Request]) -> EngineRun:
        """Serve the requests one at a time, on the real target."""
        return run_alone(self.llm, requests)

    def replay(self, requests: Sequence[Request]) -> EngineRun:
        """Serve the requests one at a time, from their recordings."""
        with replaying(self.llm.engine, self._recordings):
            return run_alone(self.llm, requests)

    def drafting_bytes(self) -> int:
        """Measure what the proposers and the policy hold beside the target, with caches in full."""
        ctx = self._speculator.policy.ctx
        shared = [ctx, *vars(ctx).values()]
        shared += [ctx.target.backend, ctx.target.executor, ctx.cache.block_manager]
        return reachable_bytes([*self._speculator.proposers, self._speculator.policy], shared)

    @contextmanager
    def _only_observing(self) -> Iterator[None]:
        """Turn off drafting and the tuner, and leave out the proposers that learn nothing."""
        speculator = self._speculator
        proposers, policy, config = speculator.proposers, speculator.policy, speculator.config
        speculator.proposers = list(filter(learns_online, proposers))
        speculator.policy = NoDraftPolicy(policy.ctx)
        speculator.config = replace(config, tune=False)
        try:
            yield
        finally:
            speculator.proposers, speculator.policy, speculator.config = proposers, policy, config
