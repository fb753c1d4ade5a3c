"""Logs the trainer's curves to MLflow, and beside them the acceptance length of what is served."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict

from conf.errors import summary
from conf.schema import TrainConfig
from datastore.registry.model_registry import Registry
from datastore.traces.store import TraceStore

log = logging.getLogger(__name__)

SERVED_SECONDS = 30  # between two points of the served acceptance length


class MetricsLogger:
    """Owns the trainer's MLflow run. A trainer that never has work to do starts none."""

    def __init__(self, registry: Registry, store: TraceStore, config: TrainConfig) -> None:
        self._registry = registry
        self._store = store
        self._config = config
        self._run: str | None = None
        self._created = time.time()  # requests that finished before this are another run's
        self._stats_cursor: str | None = None

    def start_run(self) -> str:
        """Start the run unless it has been started, and return its id."""
        if self._run is None:
            self._run = self._registry.start_run("drafter", asdict(self._config))
        return self._run

    def end_run(self) -> None:
        if self._run is not None:
            self._registry.end_run(self._run)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._registry.log(self.start_run(), step, metrics)

    def follow_served(self, stop: threading.Event, current_step: Callable[[], int]) -> None:
        """Call `log_served` periodically until stopped, from the time that there is a run.

        This gets a thread of its own, so that training goes on if it fails or hangs.
        """
        failing = False
        while not stop.wait(SERVED_SECONDS):
            if self._run is None:
                continue
            try:
                self.log_served(current_step())
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("Served acceptance is not being logged for now: %s", summary(error))
                failing = True

    def log_served(self, step: int) -> None:
        """Log each version's acceptance length over the requests traced since the last success.

        A request counts for the version that was being served when it finished. Version 0 stands
        for no trained drafter.
        """
        tokens: Counter[int] = Counter()
        passes: Counter[int] = Counter()
        cursor = self._stats_cursor
        while entries := self._store.read_stats(cursor):
            cursor = entries[-1].cursor
            for entry in entries:
                acceptance = entry.acceptance
                if entry.finished >= self._created and acceptance.passes:
                    version = acceptance.drafter_version or 0
                    tokens[version] += acceptance.tokens
                    passes[version] += acceptance.passes
        metrics: dict[str, float] = {}
        for version, count in passes.items():
            metrics[f"served/v{version}/acceptance_length"] = tokens[version] / count
            metrics[f"served/v{version}/passes"] = count
        if metrics:
            self.log(step, metrics)
        self._stats_cursor = cursor
