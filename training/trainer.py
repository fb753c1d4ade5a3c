"""The online training loop: read traces, train for a round, evaluate, and promote what passes."""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable
from functools import partial

from conf.errors import summary
from conf.schema import GateConfig, TrainConfig
from datastore.registry.model_registry import Registry
from datastore.traces.store import StoreAddress, TraceStore
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.core.status import WAIT_REASONS, DrafterAction, TrainingStatus
from serving.models.draft.drafter import DrafterSpec
from serving.ops.memory import release_freed_memory
from training.context import Engine, TrainerContext
from training.data.feature_cache import FeatureCache
from training.data.index_hits import IndexReplay
from training.data.practice import Practice
from training.data.replay_buffer import ReplayBuffer
from training.learner import Learner
from training.metrics import MetricsLogger
from training.promotion import Promoter
from training.recipes.base import build_recipe
from training.release.canary import CanaryMonitor
from training.release.deployment import DeploymentManager
from training.throttle import StoppedError, Throttle
from training.worker_group import WorkerGroupError

log = logging.getLogger(__name__)

LOG_EVERY = 8  # steps
POLL_SECONDS = 1
RETRY_SECONDS = 10
CANARY_STOP_SECONDS = 2
CHALLENGER_SHARE = 0.25  # of the served kind's training time, which the other kind is sure to get
PRACTICE_IDLE_SECONDS = 60
WAIT_LOG_SECONDS = 600  # the least time between two log lines with the same reason


class OnlineTrainer:
    """Trains drafters on the traffic, and keeps the engine serving the registry's champion.

    Training goes in rounds, each for one kind of drafter. A round ends with a candidate, which
    becomes the champion if it passes the gate. One thread calls `run`, and any other may call the
    remaining public methods.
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
        self._engine = engine

        self._stop = threading.Event()
        self._catching_up = threading.Event()
        self._caught_up = threading.Event()
        self._state = "waiting"
        # Set with the state, so that the status never shows new traces beside an old "waiting".
        self._training_traces = self._held_out_traces = 0
        self._error: str | None = None
        self._waiting_for: str | None = None
        self._wait_logged_at: dict[str, float] = {}

        recipes = [build_recipe(kind, config, context.device) for kind in drafter_spec.kinds]
        self._store = TraceStore(address)
        self._cursor: str | None = None
        self._features = FeatureCache(self._store.features, self._run_requests)
        self._replay = ReplayBuffer(
            recipes[0].target_head_on_device,
            self._features,
            gate.hold_out,
            IndexReplay(context.draft, address.config.seconds),
        )
        self._practice = Practice(self._run_requests, drafter_spec.target.eos)
        self._learners = [Learner(recipe, self._replay, context) for recipe in recipes]
        self._last_learner = self._learners[0]

        name = address.scope + drafter_spec.fingerprint
        registry = Registry(mlflow_uri, address.home, name, target_name=context.target_name)
        self._registry = registry
        registry.aliases()  # fails now if MLflow is out of reach
        self._metrics = MetricsLogger(registry, self._store, config)
        self._deployment = DeploymentManager(
            registry, drafter_spec, engine.serve, keep=address.config.versions
        )
        self._canary = CanaryMonitor(self._deployment, recipes, self._store, engine.drafter_status)
        self._last_active = self._deployment.active
        if not self._last_active.version and not self._canary.error:
            engine.serve(None)  # an earlier trainer may have left a drafter there

        idle_seconds = (lambda: math.inf) if context.own_device else engine.idle_seconds
        self._throttle = Throttle(idle_seconds, config.share, self._stop, context.cores)
        self._promoter = Promoter(
            self._learners,
            self._deployment,
            self._replay,
            self._metrics,
            gate=gate,
            tuner_status=engine.tuner_status,
            throttle=self._throttle.wait,
        )

    def run(self) -> None:
        """Train until `stop` is called. If this raises, only a new process can go on."""
        canary = threading.Thread(target=self._canary.run, args=[self._stop], daemon=True)
        canary.start()
        threading.Thread(
            target=self._metrics.follow_served, args=[self._stop, self._promoter.steps], daemon=True
        ).start()
        try:
            while not self._stop.is_set():
                if self._registry.is_deleted:
                    raise FileNotFoundError("MLflow's database has been deleted")
                catching_up = self._catching_up.is_set()
                pause = self._iterate(catching_up)
                if pause and catching_up:
                    self._catching_up.clear()
                    self._caught_up.set()
                self._stop.wait(pause)
            self._caught_up.set()
            canary.join(CANARY_STOP_SECONDS)  # it writes to the home, which the caller may remove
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

    def change_drafter(self, action: DrafterAction, version: int) -> None:
        self._deployment.change(action, version)

    def status(self) -> TrainingStatus:
        budget = self._promoter.served_learner().budget
        progresses = [learner.budget.progress for learner in self._learners]
        return {
            "state": self._state if self._config.enabled else "off",
            "error": self._error,
            "registry_error": self._canary.error,
            "waiting_for": self._waiting_for,
            "waiting_reason": WAIT_REASONS.get(self._waiting_for or ""),
            "silent_seconds": time.monotonic() - self._throttle.heartbeat,
            "steps": self._promoter.steps(),
            "steps_owed": int(budget.progress.owed),
            "asleep": budget.asleep,
            "drift": budget.drift.score,
            "shifts": budget.progress.shifts,
            "training_traces": self._training_traces,
            "held_out_traces": self._held_out_traces,
            "practice_traces": len(self._replay.practice),
            "decisions": {
                "promoted": sum(progress.promoted for progress in progresses),
                "declined": sum(progress.declined for progress in progresses),
            },
            "rollbacks": self._deployment.rollbacks,
            "candidates": self._promoter.candidates,
            "versions": self._deployment.versions,
        }

    def _iterate(self, catching_up: bool) -> float:
        """Read new traces, and do the work that is due, if any. Return the seconds to pause."""
        try:
            self._throttle.reset()
            self._read_traces()
            if self._last_active is not self._deployment.active:
                self._last_active = self._deployment.active
                # After a rollback, there is a weaker champion to beat.
                self._promoter.served_learner().budget.wake()
            task = self._next_task(catching_up)
            if isinstance(task, str):
                self._set_state("pinned" if self._deployment.pinned else "waiting")
                self._wait_for(task)
            else:
                self._set_state("training")
                self._waiting_for = None
                self._throttle.reset()
                self._throttle.wait()
                self._metrics.start_run()
                task()
                release_freed_memory()
            if self._error:
                log.info("Learning has resumed")
            self._error = None
            return POLL_SECONDS if isinstance(task, str) else 0
        except StoppedError:
            return 0
        except WorkerGroupError:
            raise
        except Exception as error:
            self._recover(error)
            return RETRY_SECONDS

    def _set_state(self, state: str) -> None:
        self._state = state
        self._training_traces = len(self._replay.training)
        self._held_out_traces = len(self._replay.held_out)

    def _wait_for(self, reason: str) -> None:
        """Show what the trainer waits for, and log it when that changes."""
        if not self._config.enabled or reason == self._waiting_for:
            return
        self._waiting_for = reason
        if time.monotonic() > self._wait_logged_at.get(reason, -math.inf) + WAIT_LOG_SECONDS:
            self._wait_logged_at[reason] = time.monotonic()
            log.info("The trainer waits for %s", WAIT_REASONS[reason])

    def _recover(self, error: Exception) -> None:
        """Report a failure, and have the next round start from the checkpoint, whatever failed."""
        if summary(error) != self._error:
            log.warning("Learning failed, and will be tried again: %s", summary(error))
        self._set_state("failing")
        self._error = summary(error)
        if isinstance(error, FloatingPointError):
            self._last_learner.checkpoints.discard()
        self._last_learner.parent = None

    def _read_traces(self) -> None:
        while self._config.enabled and (entries := self._store.read(self._cursor)):
            for cursor, trace in entries:
                self._cursor = cursor
                usable = trace.shared or self._config.adapters
                positions = self._replay.add(trace) if usable else 0
                for learner in self._learners:
                    learner.budget.add_trace(trace, positions)
            self._throttle.heartbeat = time.monotonic()
        self._replay.expire(time.time() - self._store.config.seconds)

    def _next_task(self, catching_up: bool) -> Callable[[], None] | str:
        """Return the work that is due, or else the reason why there is none."""
        if self._deployment.pinned:
            return "unpin"
        has_traces = len(self._replay.shared) >= self._config.min_traces
        held_out = {entry.trace.conversation for entry in self._replay.held_out}
        if len(held_out) < self._gate_config.min_conversations:
            return "held_out" if has_traces else "traces"
        served = self._promoter.served_learner()
        start = served.kind.start
        if start and served.budget.progress.start_tried != str(start):
            return partial(self._try_start_head, served)
        if not has_traces:
            return "traces"
        # Someone waits for a catch-up, so there the challenger gets only its share.
        may_use_spare_time = self._context.for_export or not catching_up
        has_spare_time = may_use_spare_time and not served.budget.has_work(catching_up)
        for other in self._learners:
            has_turn = has_spare_time or other.seconds <= CHALLENGER_SHARE * served.seconds
            if other is not served and has_turn and other.budget.has_work(catching_up):
                return partial(self._train_round, other)
        if served.budget.has_work(catching_up):
            return partial(self._train_round, served)
        if not catching_up and self._should_practise(served):
            return partial(self._practise, served)
        return "plateau" if served.budget.asleep else "traffic"

    def _try_start_head(self, learner: Learner) -> None:
        """Put the head that train.start names to the gate, once."""
        weights = self._context.state_store.read_start(learner.kind)
        parent = self._deployment.best_of(learner.kind)
        eval_set = self._replay.held_out_examples()
        self._promoter.judge(learner, weights, parent, eval_set, origin="train.start")
        learner.budget.progress.start_tried = str(learner.kind.start)
        learner.budget.save()

    def _should_practise(self, learner: Learner) -> bool:
        """Tell whether practice is within its budget, still pays, and would delay nobody."""
        real, practised = self._replay.positions()
        is_paying = learner.budget.progress.fruitless < learner.recipe.config.patience / 2
        if practised >= self._config.practice * real or learner.budget.asleep or not is_paying:
            return False
        return self._engine.idle_seconds() >= PRACTICE_IDLE_SECONDS

    def _practise(self, learner: Learner) -> None:
        self._state = "practising"
        made = self._practice.generate([entry.trace for entry in self._replay.training])
        if not made:
            raise RuntimeError("the engine could run none of the practice requests")
        for trace, features in made:
            self._features.put(trace, features)
            learner.budget.earn(self._replay.add_practice(trace))

    def _train_round(self, learner: Learner) -> None:
        """Train, put the candidate to the gate, and save a checkpoint."""
        if learner is not self._last_learner:
            self._last_learner.give_up_workers()
            gc.collect()  # DeepSpeed's engine is a cycle
            self._last_learner = learner
        started_at = time.monotonic()
        parent = self._deployment.best_of(learner.kind)
        learner.start_round(parent)
        try:
            if not self._train_steps(learner):
                return
            candidate = learner.candidate()
            eval_set = learner.recipe.tune(candidate, self._replay, self._throttle.wait)
            learner.parent = self._promoter.judge(learner, candidate, parent, eval_set) or parent
            if learner.recipe.reads_features:  # an export judges drafters on these, with no engine
                self._engine.keep_features([entry.trace.id for entry in self._replay.held_out])
        except StoppedError:
            pass
        finally:
            learner.seconds += time.monotonic() - started_at
        learner.save()

    def _train_steps(self, learner: Learner) -> bool:
        """Take a round's steps. Return False if the champion is replaced or pinned meanwhile."""
        champion = self._deployment.active
        losses = []
        for _ in range(learner.budget.round_steps()):
            self._throttle.wait()
            self._read_traces()
            if self._deployment.pinned or champion is not self._deployment.active:
                return False
            if (loss := learner.train_step()) is None:
                break
            losses.append(loss)
            if len(losses) == LOG_EVERY:
                name = "sibling/loss" if learner.kind.small_is_sibling else "loss"
                self._metrics.log(self._promoter.steps(), {name: sum(losses) / LOG_EVERY})
                losses.clear()
                release_freed_memory()
            if learner.checkpoints.due:
                learner.save()
        return True

    def _run_requests(self, requests: list[Request]) -> list[BackgroundOutput | None]:
        """Have the engine run requests behind its clients', however long that takes."""
        while (outputs := self._engine.run_background(requests)) is None:
            self._throttle.reset()
            if self._stop.is_set():
                raise StoppedError
            if not self._engine.idle_seconds():
                self._wait_for("engine")
        self._waiting_for = None
        self._throttle.reset()
        return outputs
