"""Puts candidates to the gate, and acts on its result."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from conf.schema import GateConfig
from serving.core.status import TunerStatus
from serving.spec_decode.cost_model import CostModel
from training.data.example import Example
from training.data.replay_buffer import ReplayBuffer
from training.learner import Learner, RanksByTrace
from training.metrics import MetricsLogger
from training.recipes.base import Tensors
from training.release.deployment import ActiveVersion, DeploymentManager
from training.release.gate import Contender, run_gate
from training.release.speed_model import FREE_ROWS, StepCosts

log = logging.getLogger(__name__)

CANDIDATES_IN_STATUS = 32
# Of a pass, in the target's passes, until the engine has timed a drafter of that kind.
ASSUMED_COSTS = {"head": 0.05, "sibling": 0.2, "model": 0.2}


class Promoter:
    def __init__(
        self,
        learners: Sequence[Learner],
        deployment: DeploymentManager,
        replay: ReplayBuffer,
        metrics: MetricsLogger,
        *,
        gate: GateConfig,
        tuner_status: Callable[[], TunerStatus | None],
        throttle: Callable[[], None],
    ) -> None:
        self._learners = learners
        self._deployment = deployment
        self._replay = replay
        self._metrics = metrics
        self._gate_config = gate
        self._tuner_status = tuner_status
        self._throttle = throttle

    @property
    def candidates(self) -> list[dict[str, Any]]:
        """The latest candidates of all kinds, oldest first."""
        found = [each for learner in self._learners for each in learner.budget.progress.candidates]
        return sorted(found, key=lambda candidate: candidate["time"])[-CANDIDATES_IN_STATUS:]

    def steps(self) -> int:
        """Count the training steps of all kinds."""
        return sum(learner.budget.progress.steps for learner in self._learners)

    def served_learner(self) -> Learner:
        kind = self._deployment.active.kind
        return next(learner for learner in self._learners if learner.kind.name == kind)

    def judge(
        self,
        learner: Learner,
        candidate: Tensors,
        parent: ActiveVersion,
        eval_set: Iterable[Example],
        origin: str | None = None,
    ) -> ActiveVersion | None:
        """Put a candidate to the gate, and return its version if it gets one.

        One that is the best of its kind, but slower than a champion of the other kind, is
        registered as a reserve. `origin` says where one came from that was not trained here.
        """
        champion, served = self._deployment.active, self.served_learner()
        rival = None
        if served is not learner:
            rival = Contender(served.evaluator_of(champion), self._costs(served))
            if served.recipe.reads_features:
                eval_set = self._replay.held_out_examples()
        costs = self._costs(learner)
        results: RanksByTrace = {}
        result = run_gate(
            Contender(learner.evaluator(candidate, results), costs),
            Contender(learner.evaluator_of(parent), costs),
            self._throttled(eval_set),
            self._gate_config,
            champion=rival,
        )
        step, scores = self.steps(), result.metrics()
        self._metrics.log(step, {**scores, "drift": learner.budget.drift.score})
        version = None
        if result.promotes or (rival and result.acceptance.passed):
            provenance = {"origin": origin} if origin else self._replay.describe()
            settings = {"train": asdict(learner.recipe.config), "gate": asdict(self._gate_config)}
            version = self._deployment.promote(
                candidate,
                kind=learner.kind,
                parent=parent,
                champion=champion,
                as_reserve=not result.promotes,
                run=self._metrics.start_run(),
                step=step,
                tags={**scores, **provenance, "config": json.dumps(settings)},
                tenants=self._replay.tenants,
            )
        if version:
            learner.remember(version, results)
        promoted = version is not None and result.promotes
        number = version.version if version and promoted else None
        log.info(
            "The %s of step %d is %s: about %.2fx plain decoding, against %.2fx",
            learner.kind.name,
            step,
            f"promoted as version {number}" if number else "not promoted",
            result.speed.candidate,
            result.speed.other,
        )
        record = {"time": time.time(), "step": step, "kind": learner.kind.name, "version": number}
        progress = learner.budget.progress
        progress.candidates = [*progress.candidates, record | scores][-CANDIDATES_IN_STATUS:]
        learner.budget.record_candidate(promoted, improved=version is not None)
        return version

    def _costs(self, learner: Learner) -> StepCosts:
        status = self._tuner_status()
        if status is None:
            return FREE_ROWS
        curve, name = status["pass_seconds"], learner.kind.name
        draft_pass = status["draft_costs"].get(name, ASSUMED_COSTS[name])
        target = CostModel(list(curve), list(curve.values()))
        return StepCosts(target, draft_pass, staged=learner.kind.small_is_sibling)

    def _throttled(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._throttle()
            yield example
