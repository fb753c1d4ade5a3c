"""The process that learns. It talks to MLflow for the engine, which never does."""

import logging
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from actors.cluster.placement import for_trainer
from actors.cluster.resources import ResourcePlan
from actors.trainer.worker import spawn_workers
from conf.errors import summary
from conf.schema import GateConfig, TrainConfig
from datastore.traces.store import StoreAddress
from serving.core.status import DrafterStatus
from serving.models.draft.drafter import DrafterSpec, DrafterWeights
from training.context import TrainerContext
from training.release.erasure import erase_tenants
from training.state_store import TrainerStateStore
from training.trainer import RETRY_SECONDS, OnlineTrainer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainerSetup:
    drafter_spec: DrafterSpec
    store_address: StoreAddress
    mlflow_uri: str | None
    train: TrainConfig
    gate: GateConfig
    resources: ResourcePlan
    state_store: TrainerStateStore


class RemoteEngine:
    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def serve(self, drafter: DrafterWeights | None) -> None:
        self._ask(self._actor.swap, drafter)

    def drafter_status(self) -> DrafterStatus:
        """Waits out a restart, which would otherwise be reported as the registry's fault."""
        return self._ask(self._actor.status, retries=-1)["drafter"]

    def idle_seconds(self) -> float:
        return self._ask(self._actor.idle_seconds)

    def _ask(self, method: Any, *arguments: Any, retries: int = 2) -> Any:
        """Of this engine or the next."""
        return ray.get(method.options(max_task_retries=retries).remote(*arguments))


class TrainerActor:
    def __init__(self, user_home: Path, user_folder: Path) -> None:
        # Ray's are a private folder, but MLflow's credentials and relative URIs are the user's.
        if user_home.is_dir():
            os.environ["HOME"] = str(user_home)
        if user_folder.is_dir():
            os.chdir(user_folder)
        self._trainer: OnlineTrainer | None = None
        self._error: str | None = None
        self._tried_at = time.monotonic()
        self._tried, self._retired, self._stop, self._ended = (threading.Event() for _ in range(4))

    def run(self, engine: RemoteEngine, setup: TrainerSetup, retiring: list[str]) -> None:
        """Until `stop`. If it raises, only a new process can go on."""
        drafter_spec, address, uri = setup.drafter_spec, setup.store_address, setup.mlflow_uri
        layout, gpu = setup.resources, "GPU" in setup.resources.trainer
        peers = spawn_workers((setup.train.workers - 1) * setup.train.enabled, for_trainer(layout))
        cores = layout.cores if layout.own_trainer and not gpu else None
        post = TrainerContext(
            setup.state_store, peers, "cuda" if gpu else "cpu", layout.own_trainer, cores
        )
        while self._trainer is None and not self._stop.is_set():
            self._tried_at = time.monotonic()
            try:
                if retiring:
                    setup.state_store.clear()
                    erase_tenants(retiring, uri, address.home, address.fingerprint)
                self._trainer = OnlineTrainer(
                    drafter_spec,
                    address=address,
                    mlflow_uri=uri,
                    config=setup.train,
                    gate=setup.gate,
                    engine=engine,
                    context=post,
                )
                self._retired.set()
            except Exception as error:  # serving does not wait for MLflow or Redis
                if summary(error) != self._error:
                    log.warning("The trainer cannot start, and will try again: %s", summary(error))
                self._error = summary(error)
            self._tried.set()
            self._stop.wait(0 if self._trainer else RETRY_SECONDS)
        try:
            if self._trainer:
                self._trainer.run()
        finally:
            self._ended.set()

    def ready(self) -> None:
        """Returns once the champion is being served, or the first try at that has failed."""
        self._tried.wait()

    def retired(self) -> None:
        self._retired.wait()

    def reseat(self) -> None:
        self._tried.wait()
        if self._trainer:
            self._trainer.redeploy()

    def status(self) -> dict[str, Any]:
        if self._trainer:
            return self._trainer.status()
        return {
            "state": "failing" if self._error else "starting",
            "error": self._error,
            "steps": 0,
            "silent_seconds": time.monotonic() - self._tried_at if self._error else None,
        }

    def catch_up(self) -> None:
        self._tried.wait()
        if self._trainer:
            self._trainer.catch_up()

    def stop(self) -> None:
        self._stop.set()
        if self._trainer:
            self._trainer.stop()
            self._ended.wait()
