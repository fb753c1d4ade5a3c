"""Drafts for a batch under the tuner's budget, and learns from how the drafts fare."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from conf.schema import DraftConfig
from serving.core.sequence import Job
from serving.core.tree import Tree
from serving.kv_cache.block_manager import PagePool
from serving.sampling.base import Readout
from serving.spec_decode.cost_model import CostModel, Work
from serving.spec_decode.policy import Policy, cut
from serving.spec_decode.proposer import LearnedSource, Source
from serving.spec_decode.tuner import PLAIN, TUNERS, Arm

MIN_WEIGHT = 0.02
# Drafts that a new drafter is sure of. In one short turn, reading the text so far makes a good one
# look bad, and a bad one would be dropped before the steward had measured it.
AUDITION = 256
GLIMPSE = 16  # a source that sits out still observes one pass in this many, so it can come back


@dataclass
class Round:
    trees: dict[Job, Tree]  # for every job that reaches its newest token in this pass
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
        sources: Sequence[Source],
        policy: Policy,
        pool: PagePool,
        costs: CostModel,
        config: DraftConfig,
    ) -> None:
        self.sources, self.costs = sources, costs
        self._pool, self.config = pool, config
        self._scratch = max([config.max_rows - 1, *(source.scratch_slots for source in sources)])
        self.policy, self.tuner = policy, TUNERS[config.bandit]()
        self.drafting_seconds = 0.0
        self._audition = AUDITION * any(isinstance(s, LearnedSource) and s.ready for s in sources)
        self._arms_for: dict[tuple[Source, ...], list[Arm]] = {}
        # Of the steps that could draft: their time, and the cost model's for decoding them plainly.
        self.seconds = self.plain_seconds = 0.0
        # How each source does on its own, whether or not its tokens were given rows.
        self.guesses: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.replayed_seconds = 0.0  # that passes would have taken, had they not been recorded

    def now(self) -> float:
        return time.perf_counter() + self.replayed_seconds

    def draft(self, batch: dict[Job, int], load: int) -> Round:
        """`load` also counts jobs that are yet to decode: drafts delay them just the same."""
        started = self.now()
        for job in batch:
            if not job.decoding:  # new or preempted: what the sources hold for it is gone
                self.release(job)
        trees = {job: Tree(job) for job, n in batch.items() if job.computed + n == len(job.tokens)}
        round_ = Round(
            trees, started, [tree for tree in trees.values() if self._may_draft(tree.job)]
        )
        if not round_.drafting:
            return round_
        decoding, base = work_of({job: 1 for job in batch if job.decoding}), work_of(batch)
        round_.load, round_.plain_seconds = load, self.costs.seconds(replace(decoding, rows=load))
        round_.prompt_seconds = self.costs.seconds(base) - round_.plain_seconds
        # A step in which a request has opted out is no fair trial of an arm.
        fair = all(job.request.speculate and job.request.learn for job in batch)
        arms = self._arms()
        round_.arm = arms[0]
        if self.config.tune:
            if fair and self._audition > 0:
                arms, self._audition = arms[:1], self._audition - len(round_.drafting)
            round_.arm, round_.teaches_tuner = self.tuner.choose(arms, round_.load, fair), fair
        if round_.arm is not PLAIN:
            self._fill(round_, base)
        self.drafting_seconds += self.now() - started
        return round_

    def anticipate(self, round_: Round, drawn: Tensor, features: Tensor) -> None:
        """Takes the token drawn after each row of the round's trees, and the row's features."""
        first_rows, row = {}, 0
        for tree in round_.trees.values():
            first_rows[tree], row = row, row + len(tree.rows)
        for source in self._sources_of(round_.arm):
            source.anticipate({tree: first_rows[tree] for tree in round_.drafting}, drawn, features)

    def time_pass(self, round_: Round, rows: Mapping[Job, int], seconds: float) -> None:
        work = work_of(rows)
        round_.slowness, round_.passed = seconds / self.costs.seconds(work), self.now()
        if all(job.decoding for job in rows):  # prompts need no logits
            self.costs.observe(work, seconds)

    def observe(
        self, round_: Round, readouts: Mapping[Job, Readout], gained: Mapping[Job, int]
    ) -> None:
        sampling = (self.now() - round_.passed) / round_.slowness  # drafted or not
        for source in self._sources_of(round_.arm):
            for tree in round_.drafting:
                source.follow(tree, readouts[tree.job])
        for job, tree in round_.trees.items():
            if job.request.learn and gained[job]:
                self._calibrate(tree, job.tokens[-gained[job] :])
                glimpse = job.generated % GLIMPSE == 1
                for source in self.sources if glimpse else self._sources_of(round_.arm):
                    source.observe(tree, readouts[job])
        tokens = [gained[tree.job] for tree in round_.drafting]
        if not (tokens and all(tokens)):
            return
        seconds = (self.now() - round_.started) / round_.slowness
        passes = max((seconds - round_.prompt_seconds) / round_.plain_seconds, 1)
        # A job that did not draft counts for one token, under any arm.
        total = sum(tokens) + round_.load - len(tokens)
        self.seconds += passes * round_.plain_seconds
        self.plain_seconds += total / round_.load * round_.plain_seconds + sampling
        if round_.teaches_tuner:
            self.tuner.observe(round_.arm, round_.load, total, passes)

    def renew(self, source: str) -> None:
        """A source has been swapped for another version of itself."""
        self.tuner.forget(source)
        self.guesses.pop(source, None)
        self._audition = AUDITION

    def release(self, job: Job) -> None:
        for source in self.sources:
            source.release(job)

    def _may_draft(self, job: Job) -> bool:
        return (
            bool(self.sources)
            and job.decoding
            and job.request.speculate
            and job.remaining > 1
            and self._pool.reserve(job, len(job.tokens) + self._scratch)
        )

    def _arms(self) -> list[Arm]:
        ready = tuple(source for source in self.sources if source.ready)
        if ready not in self._arms_for:
            self._arms_for[ready] = _arms_of(ready, self.config.max_rows)
        return self._arms_for[ready]

    def _sources_of(self, arm: Arm) -> list[Source]:
        return [source for source in self.sources if source.name in arm.sources]

    def _fill(self, round_: Round, base: Work) -> None:
        trees, arm, sources = round_.drafting, round_.arm, self._sources_of(round_.arm)
        for source in sources:
            source.mode = arm.mode
        if not self.config.tune:
            for tree, nodes in self.policy.grow(trees, sources, arm.rows, MIN_WEIGHT).items():
                tree.keep(nodes)
            return

        def seconds(rows: int, pairs: int) -> float:
            """Prompts take their time whatever is drafted. They only move the price of a row."""
            work = Work(base.rows + rows, base.cached, base.pairs + pairs)
            return self.costs.seconds(work) - round_.prompt_seconds

        # A node lighter than this cannot pay for its row, even at the cheapest price on offer.
        plain, shortest = round_.plain_seconds, min(tree.job.computed for tree in trees)
        price = min((seconds(n, n * shortest) - plain) / n for n in (1, 3, 7))
        floor = max(price * round_.load / plain, MIN_WEIGHT)
        if floor < 1:
            best = self.policy.grow(trees, sources, arm.rows, floor)
            spent = self.now() - round_.started
            cut(best, round_.load, lambda rows, pairs: spent + seconds(rows, pairs))

    def _calibrate(self, tree: Tree, emitted: list[int]) -> None:
        for source, tokens in tree.guesses.items():
            self.guesses[source].update(asked=1, right=int(emitted[0] in tokens))
        self.policy.observe(tree, emitted)


def _arms_of(sources: tuple[Source, ...], most: int) -> list[Arm]:
    """From the dearest to PLAIN. Cheap sources seldom fill a budget, so they get only one."""
    arms: list[Arm] = []
    for cost in sorted({source.cost for source in sources}, reverse=True):
        tier = [source for source in sources if source.cost <= cost]
        names, modes = tuple(s.name for s in tier), max(tier, key=lambda s: s.cost).modes
        smaller = [] if arms else [Arm(names, most // 2, modes[0])]
        arms += [*(Arm(names, most, mode) for mode in modes), *smaller]
    return [*(arm for arm in arms if arm.rows > 1), PLAIN]


def work_of(rows: Mapping[Job, int]) -> Work:
    return Work(
        sum(rows.values()),
        sum(job.computed for job in rows),
        sum(job.computed * count for job, count in rows.items()),
    )
