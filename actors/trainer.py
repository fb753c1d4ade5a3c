"""The process that learns. It talks to MLflow for the engine, which never does."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import ray

from actors.worker import hire
from conf.schema import GateConfig, TrainConfig
from datastore.traces import StoreAddress
from serving.models.drafter import Blueprint, Drafter
from training.learner import RETRY_SECONDS, Learner

log = logging.getLogger(__name__)


class RemoteEngine:
    def __init__(self, actor: Any, started: list[Any]) -> None:
        self._actor, self._started = actor, started  # in a list, or Ray would wait for it

    def serve(self, drafter: Drafter | None) -> None:
        self._ask(self._actor.swap, drafter)

    def live(self) -> dict[str, Any]:
        return self._ask(self._actor.status)["drafter"]

    def idle_seconds(self) -> float:
        return self._ask(self._actor.idle_seconds)

    def _ask(self, method: Any, *arguments: Any) -> Any:
        ray.get(self._started)
        return ray.get(method.remote(*arguments))


class TrainerActor:
    def __init__(self, user_home: Path, user_folder: Path) -> None:
        # Ray's are a private folder, but MLflow's credentials and relative URIs are the user's.
        os.environ["HOME"] = str(user_home)
        os.chdir(user_folder)
        self._learner: Learner | None = None
        self._error: str | None = None
        self._tried, self._stop, self._ended = (threading.Event() for _ in range(3))

    def run(
        self,
        engine: RemoteEngine,
        blueprint: Blueprint,
        address: StoreAddress,
        mlflow_uri: str | None,
        config: TrainConfig,
        gate: GateConfig,
    ) -> None:
        """Until `stop`. If it raises, only a new process can go on."""
        peers = [hire() for _ in range(config.workers - 1) if config.enabled]
        while self._learner is None and not self._stop.is_set():
            try:
                self._learner = Learner(blueprint, address, mlflow_uri, config, gate, engine, peers)
            except Exception as error:  # serving does not wait for MLflow or Redis
                self._error = f"{type(error).__name__}: {error}"
                log.warning("The trainer cannot start, and will try again: %s", self._error)
            self._tried.set()
            self._stop.wait(0 if self._learner else RETRY_SECONDS)
        try:
            if self._learner:
                self._learner.run()
        finally:
            self._ended.set()

    def ready(self) -> None:
        """Returns once the champion is being served, or the first try at that has failed."""
        self._tried.wait()

    def status(self) -> dict[str, Any]:
        if self._learner:
            return self._learner.status()
        return {"state": "failing" if self._error else "starting", "error": self._error, "steps": 0}

    def catch_up(self) -> None:
        self._tried.wait()
        if self._learner:
            self._learner.catch_up()

    def stop(self) -> None:
        self._stop.set()
        if self._learner:
            self._learner.stop()
            self._ended.wait()
