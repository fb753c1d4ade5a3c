"""Drafts for a batch under the tuner's budget, and learns from how the drafts fare."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from conf.schema import DraftConfig
from serving.drafters.mixer import Mixer
from serving.drafters.policy import cut, grow
from serving.drafters.source import Source
from serving.drafters.tree import Tree
from serving.engine.costs import CostModel
from serving.engine.job import Job
from serving.engine.pages import PagePool
from serving.engine.tuner import PLAIN, Arm, Tuner

MIN_WEIGHT = 0.02


@dataclass(frozen=True)
class Round:
    trees: dict[Job, Tree]  # for every job that reaches its newest token in this pass
    arm: Arm
    started: float
    teaches_tuner: bool


class Speculator:
    def __init__(
        self, sources: Sequence[Source], pool: PagePool, costs: CostModel, config: DraftConfig
    ) -> None:
        self.sources, self.costs = sources, costs
        self._pool, self._config = pool, config
        self._scratch = max([config.max_rows - 1, *(source.scratch_slots for source in sources)])
        self.mixer, self.tuner = Mixer(), Tuner()

    def draft(self, batch: dict[Job, int]) -> Round:
        started = time.perf_counter()
        trees = {job: Tree(job) for job, n in batch.items() if job.computed + n == len(job.tokens)}
        drafting = [tree for job, tree in trees.items() if self._may_draft(job)]
        if not drafting:
            return Round(trees, PLAIN, started, teaches_tuner=False)
        # A step that also holds a prompt, or a request that opted out, is no fair trial of an arm.
        fair = len(drafting) == len(batch) and all(job.request.learn for job in batch)
        arms = self._arms()
        arm = self.tuner.choose(arms, len(batch), fair) if self._config.tune else arms[0]
        if arm is not PLAIN:
            self._fill(drafting, arm, len(trees), sum(batch.values()), started)
        return Round(trees, arm, started, fair and self._config.tune)

    def observe(self, round_: Round, gained: dict[Job, int]) -> None:
        for job, tree in round_.trees.items():
            if job.request.learn and gained[job]:
                self._calibrate(tree, job.tokens[-gained[job] :])
        if round_.teaches_tuner:
            seconds = time.perf_counter() - round_.started
            self.tuner.observe(round_.arm, len(gained), sum(gained.values()), seconds)

    def release(self, job: Job) -> None:
        for source in self.sources:
            source.release(job)

    def _may_draft(self, job: Job) -> bool:
        return (
            job.decoding
            and job.request.speculate
            and job.remaining > 1
            and self._pool.reserve(job, len(job.tokens) + self._scratch)
        )

    def _arms(self) -> list[Arm]:
        ready = [source for source in self.sources if source.ready]
        everything = tuple(source.name for source in ready)
        cheap = tuple(source.name for source in ready if not source.costly)
        most = self._config.max_rows
        arms = [Arm(names, rows) for rows in (most, most // 2) for names in (everything, cheap)]
        return [*dict.fromkeys(arm for arm in arms if arm.sources and arm.rows > 1), PLAIN]

    def _fill(self, trees: list[Tree], arm: Arm, sure: int, rows: int, started: float) -> None:
        sources = [source for source in self.sources if source.name in arm.sources]
        if not self._config.tune:
            for tree, nodes in grow(trees, sources, self.mixer, arm.rows, MIN_WEIGHT).items():
                tree.keep(nodes)
            return
        # A node lighter than this cannot pay for its row, even at the cheapest price on offer.
        plain = self.costs.seconds(rows)
        price = min((self.costs.seconds(rows + n) - plain) / n for n in (1, 3, 7))
        floor = max(price * sure / plain, MIN_WEIGHT)
        if floor < 1:
            best = grow(trees, sources, self.mixer, arm.rows, floor)
            spent = time.perf_counter() - started
            cut(best, sure, lambda drafted: spent + self.costs.seconds(rows + drafted))

    def _calibrate(self, tree: Tree, emitted: list[int]) -> None:
        node = tree.root
        for token in emitted:
            self.mixer.observe(node.candidates, token)
            children = [n for n in tree.grown if n.parent is node and n.token == token]
            if not children:
                return
            node = children[0]
