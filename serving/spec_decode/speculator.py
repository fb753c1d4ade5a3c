"""Drafts for a batch under the tuner's budget, and learns from how the drafts fare."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from conf.schema import DraftConfig
from serving.core.sequence import SequenceState
from serving.core.tree import Tree
from serving.kv_cache.block_manager import BlockManager
from serving.sampling.base import SamplerOutput
from serving.spec_decode.baselines.policies.tree_builder import Policy, cut
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.proposer import Proposer, TrainedProposer
from serving.spec_decode.tuner import PLAIN, TUNERS, Arm

MIN_WEIGHT = 0.02
# Drafts that a new drafter is sure of. In one short turn, reading the text so far makes a good one
# look bad, and a bad one would be dropped before the steward had measured it.
WARM_UP_DRAFTS = 256
OBSERVE_EVERY = (
    16  # a source that sits out still observes one pass in this many, so it can come back
)


@dataclass
class DraftStep:
    trees: dict[SequenceState, Tree]  # for every job that reaches its newest token in this pass
    started: float
    drafting: list[Tree] = field(default_factory=list)
    load: int = 0
    arm: Arm = PLAIN
    teaches_tuner: bool = False
    plain_seconds: float = 0.0  # modelled, of a pass with one row for each job of the load
    prompt_seconds: float = 0.0  # what it adds that some are still in their prompts
    slowness: float = 1.0  # of this pass, against the model
    passed: float = 0.0  # when it ended


class Speculator:
    def __init__(
        self,
        sources: Sequence[Proposer],
        policy: Policy,
        pool: BlockManager,
        costs: CostModel,
        config: DraftConfig,
    ) -> None:
        self.proposers, self.costs = sources, costs
        self._pool, self.config = pool, config
        self._scratch = max([config.max_rows - 1, *(source.scratch_slots for source in sources)])
        self.policy, self.tuner = policy, TUNERS[config.bandit]()
        self.drafting_seconds = 0.0
        self._audition = WARM_UP_DRAFTS * any(
            isinstance(s, TrainedProposer) and s.ready for s in sources
        )
        self._arms_for: dict[tuple[Proposer, ...], list[Arm]] = {}
        # Of the steps that could draft: their time, and the cost model's for decoding them plainly.
        self.seconds = self.plain_seconds = 0.0
        # How each source does on its own, whether or not its tokens were given rows.
        self.guesses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.replayed_seconds = 0.0  # that passes would have taken, had they not been recorded

    def now(self) -> float:
        return time.perf_counter() + self.replayed_seconds

    def draft(self, batch: dict[SequenceState, int], load: int) -> DraftStep:
        """`load` also counts jobs that are yet to decode: drafts delay them just the same."""
        started = self.now()
        for seq in batch:
            if not seq.decoding:  # new or preempted: what the sources hold for it is gone
                self.release(seq)
        trees = {seq: Tree(seq) for seq, n in batch.items() if seq.computed + n == len(seq.tokens)}
        step = DraftStep(
            trees, started, [tree for tree in trees.values() if self._may_draft(tree.seq)]
        )
        if not step.drafting:
            return step
        decoding, base = work_of({seq: 1 for seq in batch if seq.decoding}), work_of(batch)
        step.load, step.plain_seconds = load, self.costs.seconds(replace(decoding, rows=load))
        step.prompt_seconds = self.costs.seconds(base) - step.plain_seconds
        # A step in which a request has opted out is no fair trial of an arm.
        fair = all(seq.request.speculate and seq.request.learn for seq in batch)
        arms = self._arms()
        step.arm = arms[0]
        if self.config.tune:
            if fair and self._audition > 0:
                arms, self._audition = arms[:1], self._audition - len(step.drafting)
            step.arm, step.teaches_tuner = self.tuner.choose(arms, step.load, fair), fair
        if step.arm is not PLAIN:
            self._fill(step, base)
        self.drafting_seconds += self.now() - started
        return step

    def anticipate(self, step: DraftStep, drawn: Tensor, features: Tensor) -> None:
        """Takes the token drawn after each row of the round's trees, and the row's features."""
        first_rows, row = {}, 0
        for tree in step.trees.values():
            first_rows[tree], row = row, row + len(tree.rows)
        for source in self._sources_of(step.arm):
            source.anticipate({tree: first_rows[tree] for tree in step.drafting}, drawn, features)

    def time_pass(self, step: DraftStep, rows: Mapping[SequenceState, int], seconds: float) -> None:
        work = work_of(rows)
        step.slowness, step.passed = seconds / self.costs.seconds(work), self.now()
        if all(seq.decoding for seq in rows):  # prompts need no logits
            self.costs.observe(work, seconds)

    def observe(
        self,
        step: DraftStep,
        sampled_by_seq: Mapping[SequenceState, SamplerOutput],
        gained: Mapping[SequenceState, int],
    ) -> None:
        sampling = (self.now() - step.passed) / step.slowness  # drafted or not
        for source in self._sources_of(step.arm):
            for tree in step.drafting:
                source.follow(tree, sampled_by_seq[tree.seq])
        for seq, tree in step.trees.items():
            if seq.request.learn and gained[seq]:
                self._calibrate(tree, seq.tokens[-gained[seq] :])
                glimpse = seq.generated % OBSERVE_EVERY == 1
                for source in self.proposers if glimpse else self._sources_of(step.arm):
                    source.observe(tree, sampled_by_seq[seq])
        tokens = [gained[tree.seq] for tree in step.drafting]
        if not (tokens and all(tokens)):
            return
        seconds = (self.now() - step.started) / step.slowness
        passes = max((seconds - step.prompt_seconds) / step.plain_seconds, 1)
        # A job that did not draft counts for one token, under any arm.
        total = sum(tokens) + step.load - len(tokens)
        self.seconds += passes * step.plain_seconds
        self.plain_seconds += total / step.load * step.plain_seconds + sampling
        if step.teaches_tuner:
            self.tuner.observe(step.arm, step.load, total, passes)

    def renew(self, source: str) -> None:
        """A source has been swapped for another version of itself."""
        self.tuner.forget(source)
        self.guesses.pop(source, None)
        self._audition = WARM_UP_DRAFTS

    def release(self, seq: SequenceState) -> None:
        for source in self.proposers:
            source.release(seq)

    def _may_draft(self, seq: SequenceState) -> bool:
        return (
            bool(self.proposers)
            and seq.decoding
            and seq.request.speculate
            and seq.remaining > 1
            and self._pool.reserve(seq, len(seq.tokens) + self._scratch)
        )

    def _arms(self) -> list[Arm]:
        ready = tuple(source for source in self.proposers if source.ready)
        if ready not in self._arms_for:
            self._arms_for[ready] = _arms_of(ready, self.config.max_rows)
        return self._arms_for[ready]

    def _sources_of(self, arm: Arm) -> list[Proposer]:
        return [source for source in self.proposers if source.name in arm.sources]

    def _fill(self, step: DraftStep, base: Work) -> None:
        trees, arm, sources = step.drafting, step.arm, self._sources_of(step.arm)
        for source in sources:
            source.mode = arm.mode
        if not self.config.tune:
            for tree, nodes in self.policy.grow(trees, sources, arm.rows, MIN_WEIGHT).items():
                tree.keep(nodes)
            return

        def seconds(rows: int, pairs: int) -> float:
            """Prompts take their time whatever is drafted. They only move the price of a row."""
            work = Work(base.rows + rows, base.cached, base.pairs + pairs)
            return self.costs.seconds(work) - step.prompt_seconds

        # A node lighter than this cannot pay for its row, even at the cheapest price on offer.
        plain, shortest = step.plain_seconds, min(tree.seq.computed for tree in trees)
        price = min((seconds(n, n * shortest) - plain) / n for n in (1, 3, 7))
        floor = max(price * step.load / plain, MIN_WEIGHT)
        if floor < 1:
            best = self.policy.grow(trees, sources, arm.rows, floor)
            spent = self.now() - step.started
            cut(best, step.load, lambda rows, pairs: spent + seconds(rows, pairs))

    def _calibrate(self, tree: Tree, emitted: list[int]) -> None:
        for source, tokens in tree.guesses.items():
            self.guesses[source].update(asked=1, right=int(emitted[0] in tokens))
        self.policy.observe(tree, emitted)


def _arms_of(sources: tuple[Proposer, ...], most: int) -> list[Arm]:
    """From the dearest to PLAIN. Cheap sources seldom fill a budget, so they get only one."""
    arms: list[Arm] = []
    for cost in sorted({source.cost for source in sources}, reverse=True):
        tier = [source for source in sources if source.cost <= cost]
        names, modes = tuple(s.name for s in tier), max(tier, key=lambda s: s.cost).modes
        smaller = [] if arms else [Arm(names, most // 2, modes[0])]
        arms += [*(Arm(names, most, mode) for mode in modes), *smaller]
    return [*(arm for arm in arms if arm.rows > 1), PLAIN]


def work_of(rows: Mapping[SequenceState, int]) -> Work:
    return Work(
        sum(rows.values()),
        sum(seq.computed for seq in rows),
        sum(seq.computed * count for seq, count in rows.items()),
    )
