"""The engine as its owner sees it: swapping drafters, saving state, erasing and reporting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from datastore.records import Trace
from serving.core.status import EngineStatus
from serving.engine.background import BackgroundJobs
from serving.engine.engine import Engine
from serving.engine.replicas.delta import CALIBRATION_PASSES, ReplicaDelta
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.spec_decode.calibration import average_states
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposer, TrainedProposer
from serving.spec_decode.proposers.staged.base import StagedModelProposer
from serving.spec_decode.proposers.suffix import HistorySuffixProposer
from serving.spec_decode.proposers.token_table import TokenTableProposer
from serving.spec_decode.tuner import Tuner


class EngineCore:
    """An engine, with those of its parts that outlive a process or change from outside.

    `history`, `table` and `trained` keep what they hold whether or not the method drafts with
    them. Call every method between two steps.
    """

    def __init__(
        self,
        engine: Engine,
        history: HistorySuffixProposer,
        table: TokenTableProposer,
        drafters: Sequence[TrainedProposer[Any]],
        drafter_spec: DrafterSpec,
        staged: Sequence[StagedModelProposer] = (),
    ) -> None:
        """Of the `drafters`, one for each kind, only `trained` drafts.

        `staged` are any sibling and copy of the target, which need no version to draft.
        """
        self.engine = engine
        self.staged = staged
        self.history = history
        self.table = table
        self.trained = drafters[0]
        self.background = BackgroundJobs(engine)
        self._drafters = drafters
        self._drafter_spec = drafter_spec
        self._other_methods_state: dict[str, Any] = {}  # restored, and saved again unchanged
        self._calibration_due = CALIBRATION_PASSES  # the count of passes at which it is next shared

    def proposer_for(self, drafter: DrafterWeights | None) -> TrainedProposer[Any]:
        """Return the proposer whose `prepare` takes this version. Safe on any thread."""
        kind = self._drafter_spec.kind_of(drafter.target if drafter else None)
        return next((each for each in self._drafters if each.name == kind.name), self._drafters[0])

    def swap(
        self, prepared: object, version: int | None, proposer: TrainedProposer[Any] | None = None
    ) -> None:
        """Draft with the weights that a proposer has prepared: by default, the one in use."""
        proposer = proposer or self.trained
        # After a restart, the first drafter is the one that the saved statistics are about.
        if self.trained.version or self.engine.counts["passes"]:
            self.engine.speculator.drafter_swapped(proposer.name)
        if proposer is not self.trained:
            self.trained.swap(None, None)
        proposer.swap(prepared, version)
        self.trained = proposer

    def state(self) -> dict[str, Any]:
        """Return all that the proposers, the policy and the tuner have learned, as JSON's types."""
        state: dict[str, Any] = {}
        for _ in self.fill_state(state):
            pass
        return state

    def fill_state(self, state: dict[str, Any]) -> Iterator[str]:
        """Build `state` piece by piece, yielding each one's name. The engine may step between."""
        state.update(self._other_methods_state)
        for name, part in self._stateful_parts().items():
            if part is self.history or part is self.table:
                state[name] = {}
                for scope, entry in part.state_by_scope():
                    state[name][scope] = entry
                    yield name
            else:
                state[name] = part.state()
                yield name

    def restore(self, state: dict[str, Any]) -> None:
        """Load what `state` returned in an earlier process, under any method."""
        parts = self._stateful_parts()
        for name, saved in state.items():
            if saved and name in parts:
                parts[name].restore(saved)
            elif saved:
                self._other_methods_state[name] = saved

    def take_delta(self, replies: list[Trace]) -> ReplicaDelta:
        """Return what this replica has learned since the last call, with its traced replies."""
        speculator, passes = self.engine.speculator, self.engine.counts["passes"]
        calibration = None
        if speculator.config.policy == "merged" and passes >= self._calibration_due:
            calibration = speculator.policy.state()
            self._calibration_due = passes + CALIBRATION_PASSES
        return ReplicaDelta(
            replies, speculator.tuner.take_delta(), self.table.take_delta(), calibration
        )

    def apply_delta(self, delta: ReplicaDelta) -> None:
        """Take in what another replica has learned."""
        speculator = self.engine.speculator
        speculator.tuner.apply_delta(delta.arm_stats)
        self.table.apply_delta(delta.trees)
        if delta.calibration:
            speculator.policy.restore(average_states(speculator.policy.state(), delta.calibration))
        if self.history in speculator.proposers:
            for trace in delta.replies:
                self.history.add(trace.scope, trace.prompt, trace.tokens[trace.prompt_length :])

    def erase(self, tenant: str) -> None:
        """Forget a tenant. Its requests under way are still answered, but leave nothing behind."""
        self.background.replace([])
        self.engine.speculator.observe_late()  # or it would be observed after the erasure
        for seq in self.engine.seqs.values():
            if seq.request.tenant == tenant:
                seq.request = replace(seq.request, learn=False)
                self.engine.after_retiring[seq] = partial(self._forget_prefixes, tenant)
        self._forget_prefixes(tenant)
        self.engine.speculator.policy.erase()
        self._other_methods_state.clear()  # nothing here can tell which of it is the tenant's
        for proposer in self._all_proposers():
            proposer.erase(tenant)

    def expire(self, before: float) -> None:
        """Forget the replies that ended before this Unix time."""
        for proposer in self._all_proposers():
            proposer.expire(before)

    def status(self) -> EngineStatus:
        engine = self.engine
        scheduler, speculator, stats = engine.scheduler, engine.speculator, engine.stats
        block_manager = engine.cache.block_manager
        hits = speculator.hit_counts[self.trained.name]
        return {
            "engine": {
                "backend": engine.target.backend.name,
                "context": engine.cache.context,
                "running": len(scheduler.running),
                "waiting": len(scheduler.waiting),
                "cache_used": 1 - block_manager.available / block_manager.size,
                "preemptions": scheduler.preemptions,
                "admitted_tokens": scheduler.admitted_tokens,
                "reused_tokens": scheduler.reused_tokens,
                "prompt_tokens": stats.counts["prompt_tokens"],
                "generated_tokens": stats.counts["generated_tokens"],
            },
            "speculation": {
                "passes": stats.counts["passes"],
                "tokens": stats.counts["tokens"],
                "drafts": stats.counts["drafts"],
                "drafted": stats.counts["drafted"],
                "accepted": stats.counts["accepted"],
                "drafting_seconds": speculator.drafting_seconds,
                "seconds": speculator.seconds,
                "plain_seconds": speculator.plain_seconds,
                "by_source": dict(stats.accepted_by_source),
                "drafted_by_source": dict(stats.drafted_by_source),
                "by_position": dict(stats.accepted_by_position),
            },
            "drafter": {
                "version": self.trained.version,
                "asked": hits["asked"],
                "right": hits["right"],
            },
            "index": {"tokens": self.history.tokens, "table_entries": self.table.entries},
            "tuner": {
                "pass_seconds": speculator.costs.curve(),
                "arms": speculator.tuner.state(),
                "draft_costs": {
                    each.name: each.relative_cost for each in self._drafters if each.relative_cost
                },
                "set_aside": dict(speculator.set_aside),
            },
        }

    def _forget_prefixes(self, tenant: str) -> None:
        self.engine.cache.block_manager.forget_prefixes()
        for drafter in self._drafters:  # a draft model has a prefix cache of its own
            drafter.erase(tenant)

    def _all_proposers(self) -> set[Proposer]:
        return {self.history, self.table, *self._drafters, *self.engine.speculator.proposers}

    def _stateful_parts(self) -> dict[str, Proposer | Policy | Tuner]:
        """Return the parts that have state, by their keys in engine.json."""
        speculator = self.engine.speculator
        # Format 1 saves the default policy's calibrator under "mixer".
        policy_key = "mixer" if speculator.config.policy == "merged" else speculator.config.policy
        proposers = {proposer.name: proposer for proposer in self._all_proposers()}
        return proposers | {policy_key: speculator.policy, "tuner": speculator.tuner}
