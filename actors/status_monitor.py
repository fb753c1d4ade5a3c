"""Puts the server's status together, without letting a dead or hung engine hold it up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from actors.engine.control import EngineControl
from serving.api.engine_client import UnavailableError
from serving.core.status import (
    EngineStatus,
    ReplicaSetStatus,
    ServerStatus,
    StorageStatus,
    TrainingStatus,
)

if TYPE_CHECKING:
    from actors.engine.client import RayEngineClient
    from actors.erasure import TenantEraser
    from actors.trainer.supervisor import TrainerSupervisor

STATUS_SECONDS = 5.0


class SharedPoll:
    """A call that all who ask share, so that no number of scrapes can take an actor's threads.

    The call goes on after they have stopped waiting, so a late answer still counts.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._started_at = 0.0

    def start(self, call: Callable[[], Awaitable[object]]) -> None:
        """Start the call, unless the last one is still pending."""

        async def run() -> None:
            with contextlib.suppress(UnavailableError):
                await call()

        if self._task is None or self._task.done():
            self._task = asyncio.create_task(run())
            self._started_at = time.monotonic()

    async def wait(self, seconds: float) -> bool:
        """Wait until the call is `seconds` old, and return whether it has ended.

        The time counts from its start, so only the first to ask waits for an actor that is hung.
        """
        assert self._task is not None
        task = self._task
        remaining = self._started_at + seconds - time.monotonic()
        await asyncio.wait([task], timeout=max(remaining, 0))
        if task.done():
            task.result()
        return task.done()


class StatusMonitor:
    """Asks each part for its figures, and keeps the engine's last ones for when it is silent."""

    def __init__(
        self,
        engine: "RayEngineClient[EngineControl]",
        trainer: "TrainerSupervisor",
        eraser: "TenantEraser",
    ) -> None:
        self._engine = engine
        self._trainer = trainer
        self._eraser = eraser
        self._engine_poll = SharedPoll()
        self._storage_poll = SharedPoll()
        self._engine_status: EngineStatus | None = None
        self._replica_set: ReplicaSetStatus | None = None
        self._storage = StorageStatus(
            {"stored": None, "bytes": None, "dropped": 0, "unsampled": 0, "error": None}
        )

    async def engine_status(self) -> EngineStatus:
        """Return the engine's own figures, waiting out a long step or a restart."""
        report = await self._engine.call(EngineControl.report)
        self._replica_set = report.replica_set
        # A new coordinator has yet to hear from the replicas, so the last figures stand.
        self._engine_status = report.status or self._engine_status
        if self._engine_status is None:
            raise UnavailableError("no replica is serving")
        return self._engine_status

    async def status(self, seconds: float | None = None) -> ServerStatus:
        """Return the status of every part.

        A scrape gives the `seconds` that it can wait, and gets the engine's last figures unless it
        answers promptly. A command that reports results gives none, and waits out a long step.
        """
        if seconds is None:
            seconds = engine_seconds = STATUS_SECONDS
        else:
            engine_seconds = min(seconds, self._engine.report_seconds)
        trainer, _ = await asyncio.gather(
            self._trainer.status(seconds), self._refresh(engine_seconds, storage_seconds=seconds)
        )
        return self._assemble(self._engine_status or await self.engine_status(), trainer)

    async def _refresh(self, engine_seconds: float, storage_seconds: float) -> None:
        async def read_storage() -> None:
            timeout = storage_seconds / 2  # so that a hung store is reported in time
            self._storage = await self._engine.call(EngineControl.storage_status, timeout)

        if not self._engine.can_report:
            return
        self._engine_poll.start(self.engine_status)
        self._storage_poll.start(read_storage)
        if await self._engine_poll.wait(engine_seconds):  # otherwise its process may be frozen
            await self._storage_poll.wait(storage_seconds)

    def _assemble(self, engine: EngineStatus, trainer: TrainingStatus) -> ServerStatus:
        status: ServerStatus = {
            "engine": {**engine["engine"], "restarts": self._engine.restarts},
            "speculation": engine["speculation"],
            "drafter": engine["drafter"],
            "index": engine["index"],
            "tuner": engine["tuner"],
            "traces": self._storage.traces,
            "trainer": {**trainer, "restarts": self._trainer.restarts},
            "parts": {
                "engine": self._engine.unavailable_reason,
                "traces": self._storage.traces["error"],
                "home": self._storage.save_error,
                "trainer": trainer["error"],
                "registry": trainer.get("registry_error"),
                "drafting": "; ".join(engine["tuner"]["set_aside"].values()) or None,
                "erasure": self._eraser.progress,
            },
        }
        if self._replica_set:
            status["replicas"] = self._replica_set.replicas
            status["engine"]["replicas"] = len(self._replica_set.replicas)
            status["engine"]["restarts"] = self._replica_set.restarts
            status["parts"]["replicas"] = self._replica_set.shortage
        return status
