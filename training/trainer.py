"""The learning loop: read traces, train for a round, ask the gate, promote."""

import json
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from conf.errors import summary
from conf.schema import GateConfig, TrainConfig
from datastore.registry.model_registry import Registry
from datastore.traces.store import StoreAddress, TraceStore
from serving.models.draft.drafter import DrafterSpec
from serving.ops.memory import release_freed_memory
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager
from training.context import Engine, TrainerContext
from training.data.replay_buffer import Example, ReplayBuffer
from training.recipes.base import Tensors, build_recipe
from training.release.canary import CanaryMonitor
from training.release.deployment import ActiveVersion, DeploymentManager
from training.release.gate import judge
from training.throttle import StoppedError, Throttle
from training.worker_group import WorkerGroup, WorkerGroupError

log = logging.getLogger(__name__)

LOG_EVERY = 8
RETRY_SECONDS = 10


class OnlineTrainer:
    def __init__(
        self,
        drafter_spec: DrafterSpec,
        *,
        address: StoreAddress,
        mlflow_uri: str | None,
        config: TrainConfig,
        gate: GateConfig,
        engine: Engine,
        context: TrainerContext,
    ) -> None:
        self._config, self._gate, self._post = config, gate, context
        self._recipe, self._store = (
            build_recipe(drafter_spec, config, context.device),
            TraceStore(address),
        )
        self._registry = Registry(
            mlflow_uri, address.home, address.scope + drafter_spec.fingerprint
        )
        self._champion = DeploymentManager(self._registry, drafter_spec, engine.serve)
        self._replay = ReplayBuffer(
            self._recipe.target_head_on_device, self._store.features.get, gate.hold_out
        )
        self._stop, self._hurry, self._caught_up = (threading.Event() for _ in range(3))
        idle = (lambda: math.inf) if context.own_device else engine.idle_seconds
        self._throttle = Throttle(idle, config.share, self._stop, context.cores)
        self._budget, self._checkpoints = (
            TrainingBudget(context.state_store, config),
            CheckpointManager(context.state_store, config),
        )
        self._cursor: str | None = None
        self._workers: WorkerGroup | None = None
        self._student_of: ActiveVersion | None = None  # None until the crew has a drafter to train
        self._run: str | None = None
        self._candidates: deque[dict[str, Any]] = deque(maxlen=32)
        self._state, self._error = "waiting", ""
        self._kept_versions = address.config.versions
        self._registry.aliases()  # fails now if MLflow is out of reach
        self._canary = CanaryMonitor(
            self._champion, self._recipe, self._store, engine.drafter_status
        )
        self._known = self._champion.active
        if not self._known.version and not self._canary.error:
            engine.serve(None)  # an earlier trainer may have left one there

    def status(self) -> dict[str, Any]:
        progress = self._budget.progress
        return {
            "state": self._state if self._config.enabled else "off",
            "error": self._error or None,
            "registry_error": self._canary.error,
            "silent_seconds": time.monotonic() - self._throttle.last_seen,
            "steps": progress.steps,
            "steps_owed": int(progress.owed),
            "asleep": self._budget.asleep,
            "drift": self._budget.drift.score,
            "shifts": progress.shifts,
            "training_traces": len(self._replay.training),
            "held_out_traces": len(self._replay.held_out),
            "decisions": {"promoted": progress.promoted, "declined": progress.declined},
            "rollbacks": self._champion.rollbacks,
            "candidates": list(self._candidates),
        }

    def catch_up(self) -> None:
        """Returns once every stored trace has had its training, or a round has failed."""
        self._caught_up.clear()
        self._hurry.set()
        self._caught_up.wait()

    def redeploy(self) -> None:
        self._champion.redeploy()

    def stop(self) -> None:
        self._stop.set()

    def run(self) -> None:
        """Until it is stopped, or raises CrewLostError."""
        threading.Thread(target=self._canary.run, args=[self._stop], daemon=True).start()
        try:
            while not self._stop.is_set():
                hurry = self._hurry.is_set()
                if (rest := self._turn(hurry)) and hurry:
                    self._hurry.clear()
                    self._caught_up.set()
                self._stop.wait(rest)
            self._caught_up.set()
        finally:
            if self._run:
                self._registry.end_run(self._run)

    def _turn(self, hurry: bool) -> float:
        """Returns the seconds to rest."""
        try:
            self._throttle.restart()
            self._read_traces()
            if self._known is not self._champion.active:  # a rollback leaves something to win back
                self._known = self._champion.active
                self._budget.wake()
            work = self._due(hurry)
            self._state = "training" if work else "pinned" if self._champion.pinned else "waiting"
            if work:
                self._throttle.restart()
                self._throttle.wait()
                self._run = self._run or self._registry.start_run("drafter", asdict(self._config))
                work(self._run)
                release_freed_memory()
            self._error = ""
            return 0 if work else 1
        except StoppedError:
            return 0
        except WorkerGroupError:
            raise
        except Exception as error:  # whatever failed, start again from the checkpoint
            if summary(error) != self._error:
                log.warning("Learning failed, and will be tried again: %s", summary(error))
            self._state, self._error = "failing", summary(error)
            if isinstance(error, FloatingPointError):
                self._post.state_store.discard_checkpoint()
            self._student_of = None
            return RETRY_SECONDS

    def _read_traces(self) -> None:
        while self._config.enabled and (entries := self._store.read(self._cursor)):
            for self._cursor, trace in entries:
                usable = trace.shared or self._config.adapters
                self._budget.add(trace, self._replay.add(trace) if usable else 0)
            self._replay.forget_evicted(self._store.features.has)

    def _due(self, hurry: bool) -> Callable[[str], None] | None:
        progress, start = self._budget.progress, self._recipe.drafter_spec.start
        held_out = {entry.trace.conversation for entry in self._replay.held_out}
        if self._champion.pinned or len(held_out) < self._gate.min_conversations:
            return None
        if start and progress.start_tried != str(start):
            return self._try_start
        enough = len(self._replay.shared) >= self._config.min_traces
        return self._round if enough and self._budget.has_work(hurry) else None

    def _try_start(self, run: str) -> None:
        drafter_spec = self._recipe.drafter_spec
        weights, exam = (
            self._post.state_store.read_start(drafter_spec),
            self._replay.held_out_examples(),
        )
        self._put_to_gate(weights, exam, self._champion.active, run, origin="train.start")
        self._budget.progress.start_tried = str(drafter_spec.start)
        self._budget.save()

    def _round(self, run: str) -> None:
        workers = self._workers = self._workers or WorkerGroup(
            self._recipe, self._post.remote_workers
        )
        active = self._champion.active
        if self._student_of is not active:  # after a rollback, what came of that version goes too
            if (saved := self._checkpoints.load(active.version)) is None:
                trained, fixed = self._recipe.init_tensors(active.weights, self._replay)
                saved = {"trained": trained, "fixed": fixed}, 0, []
            state, steps, tenants = saved
            self._replay.tenants.update(tenants)
            workers.load_state_dict(state, steps, self._config.zero)
            self._student_of = active
        workers.set_frozen(self._recipe.refresh_frozen(workers.rank0.frozen, self._replay))
        try:
            if not self._train(workers, run):
                return
            candidate = workers.rank0.candidate()
            exam = self._recipe.tune(candidate, self._replay, self._throttle.wait)
            self._student_of = self._put_to_gate(candidate, exam, active, run) or active
        except StoppedError:
            pass
        self._save(workers)

    def _train(self, workers: WorkerGroup, run: str) -> bool:
        """False if the champion has changed meanwhile."""
        config, progress, losses = self._config, self._budget.progress, []
        share = -(-config.batch_tokens // workers.world_size)
        for _ in range(self._budget.round_steps()):
            self._throttle.wait()
            self._read_traces()
            if self._champion.pinned or self._student_of is not self._champion.active:
                return False
            fixed = workers.rank0.frozen
            batches = [
                self._recipe.batch(fixed, self._replay, share) for _ in range(workers.world_size)
            ]
            if progress.owed < 1 or not all(batches):
                break
            losses.append(workers.train_step(batches))
            self._budget.stepped()
            if len(losses) == LOG_EVERY:
                self._registry.log(run, progress.steps, {"loss": sum(losses) / LOG_EVERY})
                losses.clear()
                release_freed_memory()
            if self._checkpoints.due:
                self._save(workers)
        return True

    def _save(self, workers: WorkerGroup) -> None:
        if self._student_of and workers.rank0.steps:
            steps, version = workers.rank0.steps, self._student_of.version
            self._checkpoints.save(workers.state_dict, steps, version, self._replay.tenants)
        self._budget.save()

    def _put_to_gate(
        self,
        candidate: Tensors,
        exam: Iterable[Example],
        rival: ActiveVersion,
        run: str,
        **tags: str,
    ) -> ActiveVersion | None:
        new, old = map(self._recipe.evaluator, (candidate, rival.weights))
        verdict = judge(new, old, self._paced(exam), self._gate)
        step, scores, active = self._budget.progress.steps, verdict.scores(), None
        self._registry.log(run, step, {**scores, "drift": self._budget.drift.score})
        if verdict.promote:
            settings = json.dumps({"train": asdict(self._config), "gate": asdict(self._gate)})
            about = {**scores, **(tags or self._replay.window()), "config": settings}
            active = self._champion.promote(
                candidate, rival, run, step, about, self._replay.tenants
            )
        outcome = {"time": time.time(), "step": step, "version": active and active.version}
        self._candidates.append(outcome | scores)
        self._budget.judged(promoted=active is not None)
        if active:
            self._registry.prune(self._kept_versions)
        return active

    def _paced(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._throttle.wait()
            yield example
