"""Keeps a trainer running: one that ends is replaced, and goes on from its checkpoint."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from actors.placement import spawn
from actors.trainer import TrainerActor
from conf.errors import UserError

log = logging.getLogger(__name__)

STOP_SECONDS = 8
LONGEST_PAUSE = 300  # before a restart; it doubles up to this while trainers keep dying young
TRIES = 3


class Supervisor:
    def __init__(self, *arguments: Any) -> None:
        """Takes those of `TrainerActor.run`."""
        self._arguments, self._restarts = arguments, 0
        self._replaced = asyncio.Event()
        self._stopped_at: dict[str, Any] | None = None
        self._watching = asyncio.create_task(self._watch(self._start()))

    async def ready(self, seconds: float) -> None:
        with contextlib.suppress(RayError, TimeoutError):
            await asyncio.wait_for(self._actor.ready.remote(), seconds)

    async def status(self, seconds: float = 5) -> dict[str, Any]:
        if self._stopped_at:
            return self._stopped_at
        try:
            status = await asyncio.wait_for(self._actor.status.remote(), seconds)
        except (RayError, TimeoutError) as error:
            status = {"state": "unreachable", "error": type(error).__name__, "steps": None}
        return {**status, "restarts": self._restarts}

    async def catch_up(self) -> None:
        for _ in range(TRIES):
            replaced = self._replaced
            with contextlib.suppress(RayError):
                return await self._actor.catch_up.remote()
            await replaced.wait()
        raise UserError("the trainer's process keeps ending; is there enough memory?")

    async def stop(self) -> None:
        if self._stopped_at is None:
            self._watching.cancel()
            self._stopped_at = await self.status()
            await briefly("trainer", self._actor.stop)
        self.kill()

    def kill(self) -> None:
        self._watching.cancel()
        ray.kill(self._actor)

    def _start(self) -> Any:
        self._actor = spawn(TrainerActor, Path.home(), Path.cwd())
        return self._actor.run.remote(*self._arguments)

    async def _watch(self, running: Any) -> None:
        pause = 0.5
        while True:
            started = time.monotonic()
            try:
                return await running
            except RayError as error:
                cause = getattr(error, "cause", None) or "its process ended"
                log.warning("The trainer is being restarted: %s", cause)
            ray.kill(self._actor)
            pause = (
                1 if time.monotonic() - started > LONGEST_PAUSE else min(2 * pause, LONGEST_PAUSE)
            )
            await asyncio.sleep(pause)
            running, self._restarts = self._start(), self._restarts + 1
            self._replaced.set()
            self._replaced = asyncio.Event()


async def briefly(actor: str, method: Any) -> None:
    try:
        await asyncio.wait_for(method.remote(), STOP_SECONDS)
    except (RayError, TimeoutError) as error:
        log.warning("The %s did not stop cleanly (%s)", actor, type(error).__name__)
