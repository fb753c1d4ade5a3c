"""Keeps an engine running, and carries requests to it. One that ends or sticks is replaced."""

import asyncio
import contextlib
import logging
import select
import socket
import time
from collections.abc import AsyncGenerator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors import channel
from actors.engine import EngineActor, EngineSetup
from actors.placement import spawn
from actors.supervisor import reason
from conf.errors import UserError
from serving.api.ports import UnavailableError
from serving.engine.messages import Event, FinishReason, Request

log = logging.getLogger(__name__)

TRIES = 3  # to start a new engine
PAUSE_SECONDS = 0.5


class Flight:
    """The requests of one call."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests, self.open = requests, {request.id for request in requests}
        self.inbox: asyncio.Queue[Event] = asyncio.Queue()
        self.taken = False  # by an engine, after which no other may have them

    def fail(self, finish: FinishReason, error: str) -> None:
        for id_ in self.open:
            self.inbox.put_nowait(Event(id_, finish=finish, error=error))


class Keeper:
    """Requests that an engine had not taken wait for the next. Those that it had are lost with it,
    as one of them may have been the cause."""

    def __init__(self, setup: EngineSetup, listener: socket.socket) -> None:
        self.actor, self.restarts = spawn(EngineActor, restarted=True), 0
        self._setup, self._listener = setup, listener
        self._flights: dict[str, Flight] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._settled, self._ended = asyncio.Event(), False  # there is an engine, or will be none
        self._down: str | None = "the engine is starting"
        self._heard = time.monotonic()

    @property
    def trouble(self) -> str | None:
        silence = time.monotonic() - self._heard
        slow = silence > self._setup.config.stuck_seconds / 2
        return self._down or (f"the engine has been stuck for {silence:.0f} s" if slow else None)

    async def start(self) -> None:
        """Loads the model. `listen` must follow."""
        path = self._listener.getsockname()
        try:
            await self.actor.start.remote(self._setup, path, self.restarts)
        except RayError as error:
            raise UserError(f"the engine could not start: {reason(error)}") from None

    async def listen(self) -> None:
        """Serves until the engine's process has ended."""
        connection, _ = self._listener.accept()
        while select.select([self._listener], [], [], 0)[0]:  # that was a failed start's
            connection.close()
            connection, _ = self._listener.accept()
        self._down, self._heard = None, time.monotonic()
        self._settled.set()
        watch = asyncio.create_task(self._watch())
        try:
            async for events in channel.receive(connection):
                self._heard = time.monotonic()
                for event in events:
                    if flight := self._flights.get(event.id):
                        flight.taken = True
                        flight.inbox.put_nowait(event)
        finally:
            watch.cancel()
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

    def abandon(self, why: str) -> None:
        for flight in set(self._flights.values()):
            flight.fail("lost", why)

    def end(self) -> None:
        self._down, self._ended = "the engine has stopped", True
        self._settled.set()
        self.abandon(self._down)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Of this engine or the next."""
        while await self._settled.wait() and not self._ended:
            try:
                return await getattr(self.actor, method).remote(*arguments)
            except RayTaskError:
                raise
            except RayError:
                await asyncio.sleep(PAUSE_SECONDS)
        raise UnavailableError(self._down)

    async def generate(self, requests: list[Request]) -> AsyncGenerator[Event]:
        flight = Flight(requests)
        self._flights |= dict.fromkeys(flight.open, flight)
        submitted = asyncio.create_task(self._submit(flight))
        try:
            while flight.open:
                event = await flight.inbox.get()
                if event.finish:
                    flight.open.discard(event.id)
                yield event
        finally:
            for request in requests:
                del self._flights[request.id]
            if unfinished := list(flight.open):
                flight.open.clear()
                self._chores.add(task := asyncio.create_task(self._abort(submitted, unfinished)))
                task.add_done_callback(self._chores.discard)

    async def _submit(self, flight: Flight) -> None:
        first = None
        while await self._settled.wait() and flight.open and not flight.taken:
            life = self.restarts
            first = life if first is None else first
            if self._ended or life > first + 1:  # two engines have ended as they were given it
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
