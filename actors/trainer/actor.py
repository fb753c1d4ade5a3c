"""The process that trains drafters, and follows the registry on the engine's behalf."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from actors.cluster.placement import for_trainer
from actors.cluster.resources import ResourcePlan
from actors.engine.actor import EngineActor
from actors.engine.control import EngineControl
from actors.rpc import ActorHandle
from actors.trainer.worker import spawn_workers
from conf import logs
from conf.errors import UserError, summary
from conf.schema import DraftConfig, GateConfig, TrainConfig
from datastore.traces.store import StoreAddress
from serving.core.outputs import BackgroundOutput
from serving.core.request import Request
from serving.core.status import DrafterAction, DrafterStatus, TrainingStatus, TunerStatus
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from serving.ops.memory import keep_freed_memory
from training.context import TrainerContext
from training.release.erasure import erase_tenants
from training.state_store import TrainerStateStore
from training.trainer import RETRY_SECONDS, OnlineTrainer

log = logging.getLogger(__name__)

ENGINE_RETRIES = 2


@dataclass(frozen=True)
class TrainerSetup:
    """All that a new process needs to build a trainer."""

    drafter_spec: DrafterSpec
    store_address: StoreAddress
    mlflow_uri: str | None
    draft: DraftConfig
    train: TrainConfig
    gate: GateConfig
    resources: ResourcePlan
    state_store: TrainerStateStore
    target_name: str = ""
    for_export: bool = False


class RemoteEngine:
    """The engine as the trainer calls it. If its process ends, a call goes to the next one."""

    def __init__(self, actor: ActorHandle[EngineControl]) -> None:
        self._actor = actor.with_retries(ENGINE_RETRIES)

    def serve(self, drafter: DrafterWeights | None) -> None:
        self._actor.call(EngineControl.swap, drafter).result()

    def drafter_status(self) -> DrafterStatus:
        """Return the live counts of the drafter in service.

        This waits out any number of restarts, which would otherwise show as the registry's fault.
        """
        status = self._actor.with_retries().call(EngineControl.report).result().status
        return status["drafter"] if status else {"version": None, "asked": 0, "right": 0}

    def tuner_status(self) -> TunerStatus | None:
        status = self._actor.call(EngineControl.report).result().status
        return status["tuner"] if status else None

    def run_background(self, requests: list[Request]) -> list[BackgroundOutput | None] | None:
        engine = cast(ActorHandle[EngineActor], self._actor)  # `RemoteReplicas` finds one itself
        return engine.call(EngineActor.run_background, requests).result()

    def keep_features(self, trace_ids: list[str]) -> None:
        """Do nothing, as a single engine writes all of them to the home."""

    def idle_seconds(self) -> float:
        return self._actor.call(EngineControl.idle_seconds).result()


class TrainerActor:
    """Runs an OnlineTrainer. While MLflow or Redis is out of reach, it retries making one."""

    def __init__(self, user_home: Path, working_folder: Path) -> None:
        logs.configure_actor()
        keep_freed_memory()
        # Ray's workers start in a private folder, but MLflow's credentials and relative URIs are
        # the user's.
        if user_home.is_dir():
            os.environ["HOME"] = str(user_home)
        if working_folder.is_dir():
            os.chdir(working_folder)
        self._trainer: OnlineTrainer | None = None
        self._start_error: str | None = None
        self._last_attempt_at = time.monotonic()
        self._attempted = threading.Event()
        self._started = threading.Event()
        self._stopping = threading.Event()
        self._stopped = threading.Event()

    def run(self, engine: RemoteEngine, setup: TrainerSetup, tenants_to_erase: list[str]) -> None:
        """Erase the tenants, then train until `stop`. If this raises, the process must go."""
        context = _make_context(setup)
        while not self._stopping.is_set():
            self._last_attempt_at = time.monotonic()
            try:
                self._trainer = _make_trainer(engine, setup, context, tenants_to_erase)
                self._started.set()
                log.info("The trainer is ready")
                break
            except Exception as error:  # serving does not wait for MLflow or Redis
                if summary(error) != self._start_error:
                    log.warning("The trainer cannot start, and will try again: %s", summary(error))
                self._start_error = summary(error)
            finally:
                self._attempted.set()
            self._stopping.wait(RETRY_SECONDS)
        try:
            if self._trainer:
                self._trainer.run()
        finally:
            self._stopped.set()

    def wait_for_first_attempt(self) -> None:
        """Wait until the engine has the active drafter, or the first try at that has failed."""
        self._attempted.wait()

    def wait_until_started(self) -> None:
        """Wait until there is a trainer, which means that the tenants have been erased."""
        self._started.wait()

    def redeploy(self) -> None:
        self._attempted.wait()
        if self._trainer:
            self._trainer.redeploy()

    def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        """Do what an operator asks, or return why it cannot be done."""
        if self._trainer is None:
            raise OSError(self._start_error or "it is starting")
        try:
            self._trainer.change_drafter(action, version)
        except UserError as error:
            return str(error)
        return None

    def catch_up(self) -> None:
        self._attempted.wait()
        if self._trainer:
            self._trainer.catch_up()

    def status(self) -> TrainingStatus:
        if self._trainer:
            return self._trainer.status()
        if self._start_error:
            silence = time.monotonic() - self._last_attempt_at
            error = self._start_error
            return {"state": "failing", "error": error, "steps": 0, "silent_seconds": silence}
        return {"state": "starting", "error": None, "steps": 0, "silent_seconds": None}

    def stop(self) -> None:
        """Stop training, and wait for the last checkpoint."""
        self._stopping.set()
        if self._trainer:
            self._trainer.stop()
            self._stopped.wait()


def _make_context(setup: TrainerSetup) -> TrainerContext:
    """Spawn the other training workers, and describe the device that each has."""
    plan = setup.resources
    on_gpu = "GPU" in plan.trainer
    num_remote = setup.train.workers - 1 if setup.train.enabled else 0
    return TrainerContext(
        state_store=setup.state_store,
        remote_workers=spawn_workers(num_remote, for_trainer(plan), setup.store_address),
        device="cuda" if on_gpu else "cpu",
        own_device=plan.own_trainer,
        cores=plan.cores if plan.own_trainer and not on_gpu else None,
        draft=setup.draft,
        target_name=setup.target_name,
        for_export=setup.for_export,
    )


def _make_trainer(
    engine: RemoteEngine, setup: TrainerSetup, context: TrainerContext, tenants_to_erase: list[str]
) -> OnlineTrainer:
    address = setup.store_address
    if tenants_to_erase:
        setup.state_store.clear()
        erase_tenants(tenants_to_erase, setup.mlflow_uri, address.home, address.fingerprint)
    return OnlineTrainer(
        setup.drafter_spec,
        address=address,
        mlflow_uri=setup.mlflow_uri,
        config=setup.train,
        gate=setup.gate,
        engine=engine,
        context=context,
    )
