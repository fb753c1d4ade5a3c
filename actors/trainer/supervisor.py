"""Keeps a trainer running: one that ends or sticks is replaced, and goes on from its checkpoint."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from actors.cluster.placement import for_trainer, spawn
from actors.trainer.actor import RemoteEngine, TrainerActor, TrainerSetup
from conf.errors import UserError, summary

log = logging.getLogger(__name__)

STOP_SECONDS = 8
LONGEST_PAUSE = 300  # before a restart; it doubles up to this while trainers keep dying young
BIRTH_SECONDS = 120  # a new process answers nothing while it imports
TRIES = 3


class TrainerSupervisor:
    def __init__(self, engine: RemoteEngine, setup: TrainerSetup) -> None:
        self._engine, self._setup, self._restarts = engine, setup, 0
        self._actor: Any = None
        self._why_none = "it waits for an erasure"
        self._retiring: list[str] = []
        self._replaced = asyncio.Event()
        self._stopped_at: dict[str, Any] | None = None
        self._watching: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._watching = asyncio.create_task(self._watch(self._spawn()))

    async def start_by_retiring(self, tenants: list[str]) -> None:
        """Returns once nothing that the trainer or the registry holds comes from these."""
        self._retiring = tenants
        self.start()
        while not await self._call("retired"):
            pass
        self._retiring = []

    async def wait_for(self, method: str, seconds: float) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            if self._actor:
                await asyncio.wait_for(getattr(self._actor, method).remote(), seconds)

    async def status(self, seconds: float = 5) -> dict[str, Any]:
        if self._stopped_at:
            return self._stopped_at
        status = {"state": "unreachable", "error": self._why_none, "steps": None}
        try:
            if self._actor:
                status = await asyncio.wait_for(self._actor.status.remote(), seconds)
        except TimeoutError:
            status["error"] = "it does not answer"
        except RayError as error:
            status["error"] = reason(error)
        return {**status, "restarts": self._restarts}

    async def catch_up(self) -> None:
        for _ in range(TRIES):
            if await self._call("catch_up"):
                return
        raise UserError("the trainer's process keeps ending; is there enough memory?")

    async def stop(self) -> None:
        if self._stopped_at is None:
            if self._watching:
                self._watching.cancel()
            self._stopped_at = await self.status(2)
            if self._actor:
                await briefly("trainer", self._actor.stop)
        self.kill()

    def kill(self) -> None:
        if self._watching:
            self._watching.cancel()
        self._drop("it has been stopped")

    def _drop(self, why: str) -> None:
        if self._actor:
            ray.kill(self._actor)
        self._actor, self._why_none = None, why

    def _spawn(self) -> "asyncio.Future[None]":
        self._actor = spawn(
            TrainerActor, for_trainer(self._setup.resources), Path.home(), Path.cwd()
        )
        self._replaced.set()
        self._replaced = asyncio.Event()
        running = asyncio.ensure_future(
            self._actor.run.remote(self._engine, self._setup, self._retiring)
        )
        running.add_done_callback(lambda _: running.cancelled() or running.exception())
        return running

    async def _call(self, method: str) -> bool:
        """False once the process that was called has been replaced."""
        replaced = self._replaced
        with contextlib.suppress(RayError):
            if self._actor:
                await getattr(self._actor, method).remote()
                return True
        await replaced.wait()
        return False

    async def _watch(self, running: "asyncio.Future[None]") -> None:
        pause = 0.5
        while True:
            started = time.monotonic()
            self._drop(cause := await self._failure(running))
            log.warning("The trainer is being restarted: %s", cause)
            pause = (
                1 if time.monotonic() - started > LONGEST_PAUSE else min(2 * pause, LONGEST_PAUSE)
            )
            await asyncio.sleep(pause)
            running, self._restarts = self._spawn(), self._restarts + 1

    async def _failure(self, running: "asyncio.Future[None]") -> str:
        patience = self._setup.train.stuck_seconds
        deadline = time.monotonic() + patience + BIRTH_SECONDS
        while time.monotonic() < deadline:
            await asyncio.wait([running], timeout=patience / 8)
            if running.done():
                return reason(running.exception() or RayError())
            if (silence := (await self.status()).get("silent_seconds")) is not None:
                deadline = time.monotonic() + patience - silence
        return f"it was stuck for {patience:g} s"


def reason(error: BaseException) -> str:
    if not isinstance(error, RayError):
        return summary(error)
    cause = getattr(error, "cause", None)
    if isinstance(cause, UserError):
        return str(cause)
    return summary(cause) if cause else "its process ended; is there enough memory?"


async def briefly(actor: str, method: Any) -> None:
    try:
        await asyncio.wait_for(method.remote(), STOP_SECONDS)
    except (RayError, TimeoutError) as error:
        log.warning("The %s did not stop cleanly (%s)", actor, type(error).__name__)
