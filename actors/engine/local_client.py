"""Keeps an engine running, and carries requests to it. One that ends or sticks is replaced."""

import asyncio
import contextlib
import logging
import select
import socket
import time
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors.cluster.placement import for_rank, spawn
from actors.engine import output_channel
from actors.engine.actor import EngineActor, EngineSetup
from actors.engine.client import PAUSE_SECONDS, RayEngineClient, RequestStream
from actors.trainer.supervisor import reason
from conf.errors import UserError
from serving.api.engine_client import UnavailableError

log = logging.getLogger(__name__)

TRIES = 3  # to start a new engine


class LocalEngineClient(RayEngineClient):
    """Requests that an engine had not taken wait for the next. Those that it had are lost with it,
    as one of them may have been the cause."""

    report_seconds = 0.5

    def __init__(
        self, setup: EngineSetup, group: Any, listener: socket.socket, restarted: bool = True
    ) -> None:
        super().__init__()
        self.actor = spawn(EngineActor, for_rank(setup.resources, group, 0), restarted=restarted)
        self._setup, self._group, self._listener = setup, group, listener
        self._heard = time.monotonic()

    @property
    def unavailable_reason(self) -> str | None:
        silence = time.monotonic() - self._heard
        slow = silence > self._setup.config.stuck_seconds / 2
        return self._down or (f"the engine has been stuck for {silence:.0f} s" if slow else None)

    @property
    def can_report(self) -> bool:
        return not self.unavailable_reason

    async def start(self) -> None:
        path = self._listener.getsockname()
        try:
            await self.actor.start.remote(self._setup, self._group, path, self.restarts)
        except RayError as error:
            raise UserError(f"the engine could not start: {reason(error)}") from None

    async def listen(self) -> None:
        connection, _ = self._listener.accept()
        while select.select([self._listener], [], [], 0)[0]:  # that was a failed start's
            connection.close()
            connection, _ = self._listener.accept()
        self._down, self._heard = None, time.monotonic()
        self._settled.set()
        watch = asyncio.create_task(self._watch())
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        try:
            async for events in output_channel.read_frames(reader):
                self._heard = time.monotonic()
                for event in events:
                    if flight := self._flights.get(event.id):
                        flight.taken = True
                        flight.inbox.put_nowait(event)
        finally:
            watch.cancel()
            writer.close()
        self._down = self._down or "the engine's process ended"
        self._settled.clear()
        self.restarts += 1
        log.warning("The engine is being restarted: %s", self._down)
        for flight in {flight for flight in self._flights.values() if flight.taken}:
            flight.fail("lost", f"{self._down} during this request; it is being restarted")

    async def restart(self) -> None:
        for left in reversed(range(TRIES)):
            try:
                await self.actor.pid.options(max_task_retries=-1).remote()  # the new process is up
                return await self.start()
            except (UserError, RayError) as error:
                if not left:
                    raise UserError(f"after {TRIES} tries, {error}") from None
                ray.kill(self.actor, no_restart=False)
                await asyncio.sleep(10 * PAUSE_SECONDS)
        return None

    async def _submit(self, flight: RequestStream) -> None:
        first = None
        while await self._settled.wait() and flight.open and not flight.taken:
            life = self.restarts
            first = life if first is None else first
            if self.ended or life > first + 1:  # two engines have ended as they were given it
                return flight.fail("lost", "the engine has stopped")
            try:
                taken = await self.actor.submit.remote(flight.requests, life)
            except RayTaskError as error:
                return flight.fail("error", reason(error))
            except RayError:
                taken = False
            if taken and life != self.restarts:
                return flight.fail("lost", "the engine's process ended during this request")
            flight.taken |= taken
            await asyncio.sleep(0 if taken else PAUSE_SECONDS)
        return None

    async def _abort(self, submitted: "asyncio.Task[None]", ids: list[str]) -> None:
        await asyncio.wait([submitted])  # the actor's threads keep no order of their own
        with contextlib.suppress(UnavailableError):
            await self.ask("abort", ids)

    async def _watch(self) -> None:
        seconds = self._setup.config.stuck_seconds
        while time.monotonic() - self._heard < seconds:
            await asyncio.sleep(seconds / 8)
        self._down = f"the engine was stuck for {seconds:g} s"
        ray.kill(self.actor, no_restart=False)
