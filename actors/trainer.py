"""The process that learns. It talks to MLflow for the engine, which never does."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

import ray

from conf.schema import GateConfig, TrainConfig
from datastore.traces import StoreAddress
from serving.models.checkpoint import Checkpoint
from training.learner import RETRY_SECONDS, Learner

log = logging.getLogger(__name__)


class TrainerActor:
    def __init__(self, user_home: Path, user_folder: Path) -> None:
        # Ray's are a private folder, but MLflow's credentials and relative URIs are the user's.
        os.environ["HOME"] = str(user_home)
        os.chdir(user_folder)
        self._learner: Learner | None = None
        self._error: str | None = None
        self._tried, self._stop = threading.Event(), threading.Event()
        self._thread: threading.Thread | None = None

    def start(
        self,
        engine: Any,
        engine_started: list[Any],
        checkpoint: Checkpoint,
        address: StoreAddress,
        mlflow_uri: str | None,
        config: TrainConfig,
        gate: GateConfig,
    ) -> None:
        """Returns once the champion is being served, or the first try at that has failed."""

        def ask(method: Any, *arguments: Any) -> Any:
            ray.get(engine_started)
            return ray.get(method.remote(*arguments))

        def learn() -> None:
            while self._learner is None and not self._stop.is_set():
                try:
                    self._learner = Learner(
                        checkpoint,
                        address,
                        mlflow_uri,
                        config,
                        gate,
                        serve=lambda drafter: ask(engine.swap, drafter),
                        live=lambda: ask(engine.status)["drafter"],
                        idle_seconds=lambda: ask(engine.idle_seconds),
                    )
                except Exception as error:  # serving does not wait for MLflow or Redis
                    self._error = f"{type(error).__name__}: {error}"
                    log.warning("The trainer cannot start, and will try again: %s", self._error)
                self._tried.set()
                self._stop.wait(0 if self._learner else RETRY_SECONDS)
            if self._learner:
                self._learner.run()

        self._thread = threading.Thread(target=learn, name="learner", daemon=True)
        self._thread.start()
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
        if self._learner and self._thread:
            self._learner.stop()
            self._thread.join()
