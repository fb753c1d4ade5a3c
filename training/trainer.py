"""The online training loop: read traces, train for a round, evaluate, and promote what passes."""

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
from serving.core.status import TrainingStatus
from serving.models.draft.drafter import DrafterSpec
from serving.ops.memory import release_freed_memory
from training.budget import TrainingBudget
from training.checkpoint import CheckpointManager, TrainState
from training.context import Engine, TrainerContext
from training.data.replay_buffer import Example, ReplayBuffer
from training.metrics import MetricsLogger
from training.recipes.base import Tensors, build_recipe
from training.release.canary import CanaryMonitor
from training.release.deployment import ActiveVersion, DeploymentManager
from training.release.gate import run_gate
from training.throttle import StoppedError, Throttle
from training.worker import FROZEN, TRAINABLE
from training.worker_group import WorkerGroup, WorkerGroupError

log = logging.getLogger(__name__)

LOG_EVERY = 8  # steps
POLL_SECONDS = 1
RETRY_SECONDS = 10
CANDIDATES_IN_STATUS = 32


class OnlineTrainer:
    """Trains a drafter on the traffic, and keeps the engine serving the registry's champion.

    Training goes in rounds. Each ends with a candidate, which becomes the champion if it passes
    the gate. One thread calls `run`, and any other may call the remaining public methods.
    """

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
        self._config = config
        self._gate_config = gate
        self._context = context
        self._versions_to_keep = address.config.versions

        self._stop = threading.Event()
        self._catching_up = threading.Event()
        self._caught_up = threading.Event()
        self._state = "waiting"
        self._error: str | None = None
        self._candidates: deque[dict[str, Any]] = deque(maxlen=CANDIDATES_IN_STATUS)

        self._recipe = build_recipe(drafter_spec, config, context.device)
        self._store = TraceStore(address)
        self._cursor: str | None = None
        self._replay = ReplayBuffer(
            self._recipe.target_head_on_device, self._store.features.get, gate.hold_out
        )
        self._budget = TrainingBudget(context.state_store, config)
        self._checkpoints = CheckpointManager(context.state_store, config)
        self._workers: WorkerGroup | None = None
        self._parent: ActiveVersion | None = None  # what the workers' weights descend from

        fingerprint = address.scope + drafter_spec.fingerprint
        self._registry = Registry(mlflow_uri, address.home, fingerprint)
        self._registry.aliases()  # fails now if MLflow is out of reach
        self._metrics = MetricsLogger(self._registry, self._store, config)
        self._deployment = DeploymentManager(self._registry, drafter_spec, engine.serve)
        self._canary = CanaryMonitor(
            self._deployment, self._recipe, self._store, engine.drafter_status
        )
        self._last_active = self._deployment.active
        if not self._last_active.version and not self._canary.error:
            engine.serve(None)  # an earlier trainer may have left a drafter there

        idle_seconds = (lambda: math.inf) if context.own_device else engine.idle_seconds
        self._throttle = Throttle(idle_seconds, config.share, self._stop, context.cores)

    def run(self) -> None:
        """Train until `stop` is called. Raise WorkerGroupError if a worker fails."""
        threading.Thread(target=self._canary.run, args=[self._stop], daemon=True).start()
        threading.Thread(
            target=self._metrics.follow_served,
            args=[self._stop, lambda: self._budget.progress.steps],
            daemon=True,
        ).start()
        try:
            while not self._stop.is_set():
                catching_up = self._catching_up.is_set()
                pause = self._iterate(catching_up)
                if pause and catching_up:
                    self._catching_up.clear()
                    self._caught_up.set()
                self._stop.wait(pause)
            self._caught_up.set()
        finally:
            self._metrics.end_run()

    def stop(self) -> None:
        self._stop.set()

    def catch_up(self) -> None:
        """Block until every stored trace has had its training, or a round has failed."""
        self._caught_up.clear()
        self._catching_up.set()
        self._caught_up.wait()

    def redeploy(self) -> None:
        """Send the active version to an engine that has restarted."""
        self._deployment.redeploy()

    def status(self) -> TrainingStatus:
        progress = self._budget.progress
        return {
            "state": self._state if self._config.enabled else "off",
            "error": self._error,
            "registry_error": self._canary.error,
            "silent_seconds": time.monotonic() - self._throttle.heartbeat,
            "steps": progress.steps,
            "steps_owed": int(progress.owed),
            "asleep": self._budget.asleep,
            "drift": self._budget.drift.score,
            "shifts": progress.shifts,
            "training_traces": len(self._replay.training),
            "held_out_traces": len(self._replay.held_out),
            "decisions": {"promoted": progress.promoted, "declined": progress.declined},
            "rollbacks": self._deployment.rollbacks,
            "candidates": list(self._candidates),
        }

    def _iterate(self, catching_up: bool) -> float:
        """Read new traces, and do the work that is due, if any. Return the seconds to pause."""
        try:
            self._throttle.reset()
            self._read_traces()
            if self._last_active is not self._deployment.active:
                self._last_active = self._deployment.active
                self._budget.wake()  # after a rollback, there is a weaker champion to beat
            task = self._next_task(catching_up)
            if task:
                self._state = "training"
                self._throttle.reset()
                self._throttle.wait()
                self._metrics.start_run()
                task()
                release_freed_memory()
            else:
                self._state = "pinned" if self._deployment.pinned else "waiting"
            self._error = None
            return 0 if task else POLL_SECONDS
        except StoppedError:
            return 0
        except WorkerGroupError:
            raise
        except Exception as error:
            self._recover(error)
            return RETRY_SECONDS

    def _recover(self, error: Exception) -> None:
        """Report a failure, and have the next round start from the checkpoint, whatever failed."""
        if summary(error) != self._error:
            log.warning("Learning failed, and will be tried again: %s", summary(error))
        self._state = "failing"
        self._error = summary(error)
        if isinstance(error, FloatingPointError):
            self._context.state_store.discard_checkpoint()
        self._parent = None

    def _read_traces(self) -> None:
        while self._config.enabled and (entries := self._store.read(self._cursor)):
            for cursor, trace in entries:
                self._cursor = cursor
                usable = trace.shared or self._config.adapters
                positions = self._replay.add(trace) if usable else 0
                self._budget.add_trace(trace, positions)
            self._replay.forget_evicted(self._store.features.has)

    def _next_task(self, catching_up: bool) -> Callable[[], None] | None:
        held_out = {entry.trace.conversation for entry in self._replay.held_out}
        if self._deployment.pinned or len(held_out) < self._gate_config.min_conversations:
            return None
        start = self._recipe.drafter_spec.start
        if start and self._budget.progress.start_tried != str(start):
            return self._try_start_head
        enough_traces = len(self._replay.shared) >= self._config.min_traces
        if enough_traces and self._budget.has_work(catching_up):
            return self._train_round
        return None

    def _try_start_head(self) -> None:
        """Put the head that train.start names to the gate, once."""
        drafter_spec = self._recipe.drafter_spec
        weights = self._context.state_store.read_start(drafter_spec)
        eval_set = self._replay.held_out_examples()
        self._evaluate_and_promote(weights, self._deployment.active, eval_set, origin="train.start")
        self._budget.progress.start_tried = str(drafter_spec.start)
        self._budget.save()

    def _train_round(self) -> None:
        """Train, put the candidate to the gate, and save a checkpoint."""
        if self._workers is None:
            self._workers = WorkerGroup(self._recipe, self._context.remote_workers)
        workers = self._workers
        champion = self._deployment.active
        if self._parent is not champion:  # drop the weights trained from a rolled-back version
            self._resume_from(champion, workers)
        workers.set_frozen(self._recipe.refresh_frozen(workers.rank0.frozen, self._replay))
        try:
            if not self._train_steps(workers):
                return
            candidate = workers.rank0.candidate()
            eval_set = self._recipe.tune(candidate, self._replay, self._throttle.wait)
            promoted = self._evaluate_and_promote(candidate, champion, eval_set)
            self._parent = promoted or champion
        except StoppedError:
            pass
        self._save_checkpoint(workers)

    def _resume_from(self, champion: ActiveVersion, workers: WorkerGroup) -> None:
        """Load the checkpoint that descends from the champion, or else the champion itself."""
        state = self._checkpoints.load(champion.version)
        if state is None:
            trainable, frozen = self._recipe.init_tensors(champion.weights, self._replay)
            state = TrainState({TRAINABLE: trainable, FROZEN: frozen}, steps=0, tenants=[])
        self._replay.tenants.update(state.tenants)
        workers.load_state_dict(state.tensors, state.steps, self._config.zero)
        self._parent = champion

    def _train_steps(self, workers: WorkerGroup) -> bool:
        """Take a round's steps. Return False if the champion is replaced or pinned meanwhile."""
        positions_per_rank = math.ceil(self._config.batch_tokens / workers.world_size)
        losses = []
        for _ in range(self._budget.round_steps()):
            self._throttle.wait()
            self._read_traces()
            if self._deployment.pinned or self._parent is not self._deployment.active:
                return False
            batches = [
                self._recipe.batch(workers.rank0.frozen, self._replay, positions_per_rank)
                for _ in range(workers.world_size)
            ]
            if self._budget.progress.owed < 1 or not all(batches):
                break
            losses.append(workers.train_step(batches))
            self._budget.record_step()
            if len(losses) == LOG_EVERY:
                self._metrics.log(self._budget.progress.steps, {"loss": sum(losses) / LOG_EVERY})
                losses.clear()
                release_freed_memory()
            if self._checkpoints.due:
                self._save_checkpoint(workers)
        return True

    def _save_checkpoint(self, workers: WorkerGroup) -> None:
        if self._parent and workers.rank0.steps:
            self._checkpoints.save(
                workers, champion=self._parent.version, tenants=self._replay.tenants
            )
        self._budget.save()

    def _evaluate_and_promote(
        self,
        candidate: Tensors,
        champion: ActiveVersion,
        eval_set: Iterable[Example],
        origin: str | None = None,
    ) -> ActiveVersion | None:
        """Put a candidate to the gate. Return its new version, or None if it was not promoted.

        `origin` says where a candidate came from that was not trained here.
        """
        result = run_gate(
            self._recipe.evaluator(candidate),
            self._recipe.evaluator(champion.weights),
            self._throttled(eval_set),
            self._gate_config,
        )
        step = self._budget.progress.steps
        scores = result.metrics()
        self._metrics.log(step, {**scores, "drift": self._budget.drift.score})
        promoted = None
        if result.passed:
            provenance = {"origin": origin} if origin else self._replay.describe()
            settings = json.dumps(
                {"train": asdict(self._config), "gate": asdict(self._gate_config)}
            )
            promoted = self._deployment.promote(
                candidate,
                parent=champion,
                run=self._metrics.start_run(),
                step=step,
                tags={**scores, **provenance, "config": settings},
                tenants=self._replay.tenants,
            )
        version = promoted.version if promoted else None
        self._candidates.append({"time": time.time(), "step": step, "version": version, **scores})
        self._budget.record_candidate(promoted=promoted is not None)
        if promoted:
            self._registry.prune(self._versions_to_keep)
        return promoted

    def _throttled(self, examples: Iterable[Example]) -> Iterator[Example]:
        for example in examples:
            self._throttle.wait()
            yield example
