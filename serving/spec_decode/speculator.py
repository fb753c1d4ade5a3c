"""Drafts for a batch under the tuner's budget, and learns from how the drafts fare."""

import logging
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from conf.errors import summary
from conf.schema import DraftConfig
from serving.core.schedule import ScheduledBatch
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.distributed.executor import RanksOutOfSyncError
from serving.sampling.base import SamplerOutput
from serving.spec_decode.cost_model import Clock, CostModel, Work
from serving.spec_decode.policy import Policy
from serving.spec_decode.proposer import Proposer, StagedProposer, TrainedProposer
from serving.spec_decode.tuner import PLAIN, TUNERS, Arm

log = logging.getLogger(__name__)

MIN_WEIGHT = 0.02  # no less likely node is drafted, however cheap rows are
# Drafts that a new drafter gets, whatever they cost. In one short trial of the tuner a good one
# may be unlucky, and a bad one would be dropped before the canary monitor had measured it.
WARM_UP_DRAFTS = 256
# A proposer that the tuner leaves out still observes one pass in this many, so it can come back.
OBSERVE_EVERY = 16
LEAST_WAIT = 0.05  # of a pass; a shorter wait for the device shows that it was already idle


@dataclass
class DraftStep:
    """One step's drafts, and the timings from which the tuner's reward is worked out."""

    trees: dict[SequenceState, Tree]  # for every sequence that gets a token from this pass
    started_at: float
    drafting: list[Tree] = field(default_factory=list)  # those that may have more than a root
    load: int = 0
    arm: Arm = PLAIN
    rewards_tuner: bool = False
    plain_seconds: float = 0.0  # modelled, for a pass with one row for each sequence of the load
    prefill_seconds: float = 0.0  # modelled, for what the batch's prompts add to that
    drafter_prefill_seconds: float = 0.0  # measured
    slowdown: float = 1.0  # the pass's real time over its modelled time
    anticipated_at: float | None = None  # when the host had queued the next drafts
    pass_ended_at: float = 0.0

    def in_plain_passes(self, seconds: float) -> float:
        """Convert the step's time, less that of the batch's prompts, to the tuner's unit."""
        return max((seconds - self.prefill_seconds) / self.plain_seconds, 1)


class Speculator:
    """The engine calls `draft`, `anticipate` (on a GPU), `time_pass` and `observe` in each step."""

    def __init__(
        self,
        proposers: Sequence[Proposer],
        policy: Policy,
        costs: CostModel,
        config: DraftConfig,
        clock: Clock = time.perf_counter,
    ) -> None:
        self.proposers = proposers
        self.policy = policy
        self.costs = costs
        self.config = config
        self.clock = clock
        self.tuner = TUNERS[config.bandit]()
        self.drafting_seconds = 0.0
        self.seconds = 0.0  # of the steps that could draft
        self.plain_seconds = 0.0  # modelled, for decoding the same tokens plainly
        # How often each proposer was "asked" and "right", whether or not its tokens got rows.
        self.hit_counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.set_aside: dict[str, str] = {}  # the error of each proposer that has failed
        has_drafter = any(drafter.ready for drafter in _drafters(proposers))
        self._warm_up_drafts = WARM_UP_DRAFTS if has_drafter else 0
        self._arms_by_ready: dict[tuple[Proposer, ...], list[Arm]] = {}
        self._unobserved: list[tuple[Proposer, Tree, SamplerOutput]] = []
        self._uncounted: list[tuple[Tree, int]] = []  # with the token that followed the root

    @property
    def lookahead_slots(self) -> int | None:
        """The KV cache slots that drafting needs past a sequence's end. None: it never drafts."""
        if not self.proposers:
            return None
        return max(self.config.max_rows - 1, *(each.scratch_slots for each in self.proposers))

    def draft(self, batch: ScheduledBatch) -> DraftStep:
        """Choose an arm, and grow a draft tree for each sequence that may have one."""
        step = DraftStep({}, self.clock())
        for seq, count in batch.num_tokens.items():
            if not seq.decoding:  # new or preempted, so what proposers hold for it is out of date
                self.release(seq)
            if seq.computed + count == len(seq.tokens):
                step.trees[seq] = Tree(seq)
        step.drafting = [step.trees[seq] for seq in batch.may_draft]
        if not step.drafting:
            return step

        work = Work.of(batch.num_tokens)
        decode_work = Work.of({seq: 1 for seq in batch.num_tokens if seq.decoding})
        step.load = batch.load
        step.plain_seconds = self.costs.seconds(
            Work(batch.load, decode_work.cached, decode_work.pairs)
        )
        step.prefill_seconds = self.costs.seconds(work) - step.plain_seconds
        self._choose_arm(step, batch)
        if step.arm is not PLAIN:
            with self._setting_failures_aside(step):
                self._grow_trees(step, work)
            for drafter in _drafters(self.proposers):
                step.drafter_prefill_seconds += drafter.prefill_cost.take_seconds()
            if step.arm is PLAIN:  # a proposer failed, and may have left the trees half grown
                step.trees = {seq: Tree(seq) for seq in step.trees}
                step.drafting = [step.trees[seq] for seq in batch.may_draft]
        self.drafting_seconds += self.clock() - step.started_at
        return step

    def anticipate(self, step: DraftStep, drawn: Tensor, features: Tensor) -> None:
        """Let proposers queue their next drafts on the device, and learn while it works.

        `drawn` and `features` have an entry for each row of the step's trees.
        """
        first_rows = {}
        row = 0
        for tree in step.trees.values():
            first_rows[tree] = row
            row += len(tree.tokens)
        drafting_rows = {tree: first_rows[tree] for tree in step.drafting}
        with self._setting_failures_aside(step):
            for proposer in self._proposers_of(step.arm):
                proposer.anticipate(drafting_rows, drawn, features)
        self.observe_late()
        step.anticipated_at = self.clock()

    def observe_late(self) -> None:
        """Count the proposers' hits, and have them observe what was put off in the last step."""
        self._count_hits()
        unobserved, self._unobserved = self._unobserved, []
        with self._setting_failures_aside():
            for proposer, tree, sampled in unobserved:
                proposer.observe(tree, sampled)

    def time_pass(
        self, step: DraftStep, rows: Mapping[SequenceState, int], started_at: float
    ) -> None:
        """Record that the target's pass has just ended, and update the cost model from it."""
        step.pass_ended_at = self.clock()
        seconds = step.pass_ended_at - started_at
        work = Work.of(rows)
        modelled = self.costs.seconds(work)
        if step.anticipated_at is not None and step.anticipated_at - started_at > modelled:
            waited = step.pass_ended_at - step.anticipated_at
            if waited < LEAST_WAIT * modelled:
                return  # the device had finished, so the time is the drafter's and not the pass's
        step.slowdown = seconds / modelled
        if all(seq.decoding for seq in rows):  # a prompt's rows are cheaper: they need no logits
            self.costs.observe(work, seconds)

    def observe(
        self,
        step: DraftStep,
        sampled: Mapping[SequenceState, SamplerOutput],
        new_tokens: Mapping[SequenceState, int],
    ) -> None:
        """Let the proposers, the policy and the tuner learn from a verified step."""
        verify_seconds = (self.clock() - step.pass_ended_at) / step.slowdown
        with self._setting_failures_aside(step):
            self._teach_proposers(step, sampled, new_tokens)
        if step.drafting and all(new_tokens[tree.seq] for tree in step.drafting):
            self._reward(step, new_tokens, verify_seconds)

    def learn(self, seq: SequenceState) -> None:
        """Let the proposers learn from a finished reply."""
        for proposer in self._sound_proposers():
            with self._setting_failures_aside():
                proposer.learn(seq)

    def drafter_swapped(self, name: str) -> None:
        """Discount what is known of a proposer that has new weights, and warm it up."""
        self.tuner.forget(name)
        self._count_hits()
        self.hit_counts.pop(name, None)
        self.set_aside.pop(name, None)
        self.warm_up()

    def warm_up(self) -> None:
        """Have the next drafts use every proposer, whatever that costs."""
        self._warm_up_drafts = WARM_UP_DRAFTS

    def release(self, seq: SequenceState) -> None:
        for proposer in self.proposers:
            proposer.release(seq)
        for drafter in _drafters(self.proposers):
            drafter.prefill_cost.release(seq)

    @contextmanager
    def _setting_failures_aside(self, step: DraftStep | None = None) -> Iterator[None]:
        """Catch an error from within a proposer, which then drafts no more until it is swapped."""
        try:
            yield
        except RanksOutOfSyncError:
            raise
        except Exception as error:
            owners = [
                frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)
            ]
            failed = [owner for owner in owners if isinstance(owner, Proposer)]
            if not failed:
                raise
            name = failed[0].name
            log.exception("The proposer %r failed, and is set aside", name)
            self.set_aside[name] = f"{name} failed: {summary(error)}"
            if step:
                step.arm, step.rewards_tuner = PLAIN, False

    def _sound_proposers(self) -> list[Proposer]:
        return [proposer for proposer in self.proposers if proposer.name not in self.set_aside]

    def _teach_proposers(
        self,
        step: DraftStep,
        sampled: Mapping[SequenceState, SamplerOutput],
        new_tokens: Mapping[SequenceState, int],
    ) -> None:
        active = self._proposers_of(step.arm)
        for proposer in active:
            for tree in step.drafting:
                proposer.follow(tree, sampled[tree.seq])
        for seq, tree in step.trees.items():
            if seq.request.learn and new_tokens[seq]:
                emitted = seq.tokens[-new_tokens[seq] :]
                self.policy.observe(tree, emitted)
                self._uncounted.append((tree, emitted[0]))
                is_for_all = seq.generated % OBSERVE_EVERY == 1
                for proposer in self._sound_proposers() if is_for_all else active:
                    if proposer.observes_late and step.anticipated_at is not None:
                        self._unobserved.append((proposer, tree, sampled[seq]))
                    else:
                        proposer.observe(tree, sampled[seq])
        if step.anticipated_at is None:
            self._count_hits()

    def _choose_arm(self, step: DraftStep, batch: ScheduledBatch) -> None:
        arms = self._arms()
        if not self.config.tune:
            step.arm = arms[0]
            return
        fair = any(seq.request.learn for seq in batch.may_draft)  # so the step can try an arm
        if fair and self._warm_up_drafts > 0:
            arms = arms[:1]
            self._warm_up_drafts -= len(step.drafting)
        step.arm = self.tuner.choose(arms, step.load, explore=fair)
        step.rewards_tuner = fair

    def _arms(self) -> list[Arm]:
        ready = tuple(proposer for proposer in self._sound_proposers() if proposer.ready)
        if ready not in self._arms_by_ready:
            self._arms_by_ready[ready] = _list_arms(ready, self.config.max_rows)
        return self._arms_by_ready[ready]

    def _proposers_of(self, arm: Arm) -> list[Proposer]:
        return [proposer for proposer in self.proposers if proposer.name in arm.sources]

    def _grow_trees(self, step: DraftStep, undrafted: Work) -> None:
        """Have the policy grow the trees. When tuning, keep only the rows that pay."""
        trees, arm = step.drafting, step.arm
        proposers = self._proposers_of(arm)
        for proposer in proposers:
            proposer.begin_step(arm.mode)
            if isinstance(proposer, StagedProposer):
                proposer.plain_rate = step.load * self.costs.seconds(Work(1)) / step.plain_seconds
        if not self.config.tune:
            grown = self.policy.grow(trees, proposers, arm.rows, MIN_WEIGHT)
            self.policy.choose_rows(grown, step.load, None)
            return

        # The time of the prompts in the batch is spent whatever is drafted, so it is left out.
        # They matter only because they move the pass along the cost curve.
        price = self.costs.price(undrafted, -step.prefill_seconds)
        # A node below this weight cannot pay for its row, even at the cheapest price on offer.
        shortest = min([tree.seq.computed for tree in trees])
        row_prices = [(price.seconds(n, n * shortest) - step.plain_seconds) / n for n in (1, 3, 7)]
        floor = max(min(row_prices) * step.load / step.plain_seconds, MIN_WEIGHT)
        if floor < 1:
            grown = self.policy.grow(trees, proposers, arm.rows, floor)
            spent = self.clock() - step.started_at
            price = self.costs.price(undrafted, spent - step.prefill_seconds)
            self.policy.choose_rows(grown, step.load, price)

    def _count_hits(self) -> None:
        for tree, token in self._uncounted:
            for name, proposed in tree.root_proposals.items():
                hits = self.hit_counts[name]
                hits["asked"] += 1
                hits["right"] += int(token in proposed)
        self._uncounted.clear()

    def _reward(
        self, step: DraftStep, new_tokens: Mapping[SequenceState, int], verify_seconds: float
    ) -> None:
        """Account for a step's tokens and time, with time counted in plain passes."""
        seconds = (self.clock() - step.started_at) / step.slowdown
        gains = [new_tokens[tree.seq] for tree in step.drafting]
        # A sequence that did not draft counts for one token, under any arm.
        tokens = sum(gains) + step.load - len(gains)
        self.seconds += step.in_plain_passes(seconds) * step.plain_seconds
        self.plain_seconds += tokens / step.load * step.plain_seconds + verify_seconds
        drafters = _drafters(self._proposers_of(step.arm))
        amortised = sum(gains) * sum(each.prefill_cost.seconds_per_token for each in drafters)
        seconds += (amortised - step.drafter_prefill_seconds) / step.slowdown
        for proposer in self._proposers_of(step.arm):
            if isinstance(proposer, StagedProposer):
                proposer.speed_up.add(tokens / step.load, step.in_plain_passes(seconds))
        allowed = [new_tokens[tree.seq] for tree in step.drafting if tree.seq.request.learn]
        if step.rewards_tuner and allowed:
            # Requests that opted out of learning are taken to have fared as the others did.
            estimate = tokens - sum(gains) + sum(allowed) * len(gains) / len(allowed)
            self.tuner.observe(step.arm, step.load, estimate, step.in_plain_passes(seconds))


def _drafters(proposers: Sequence[Proposer]) -> list[TrainedProposer[Any]]:
    return [proposer for proposer in proposers if isinstance(proposer, TrainedProposer)]


def _list_arms(proposers: tuple[Proposer, ...], max_rows: int) -> list[Arm]:
    """List the tuner's arms, from the costliest to PLAIN.

    Each staged proposer gets an arm with all the unstaged ones. Of those, each cost gives an arm
    with the proposers that cost no more. If one of these is the first arm, it also comes with half
    the rows; cheaper proposers seldom fill a budget.
    """
    staged = [proposer for proposer in proposers if isinstance(proposer, StagedProposer)]
    unstaged = [proposer for proposer in proposers if proposer not in staged]
    arms = [Arm(tuple(each.name for each in [*unstaged, last]), max_rows) for last in staged]
    for cost in sorted({proposer.cost for proposer in unstaged}, reverse=True):
        tier = [proposer for proposer in unstaged if proposer.cost <= cost]
        names = tuple(proposer.name for proposer in tier)
        modes = max(tier, key=lambda proposer: proposer.cost).modes
        is_costliest = not arms
        arms += [Arm(names, max_rows, mode) for mode in modes]
        if is_costliest:
            arms.append(Arm(names, max_rows // 2, modes[0]))
    return [*(arm for arm in arms if arm.rows > 1), PLAIN]
