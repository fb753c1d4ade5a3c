"""The client of one engine, which also replaces it when it ends or hangs."""

import asyncio
import contextlib
import logging
import select
import socket
import time
from dataclasses import replace

from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup

from actors.cluster.placement import for_rank
from actors.engine import output_channel
from actors.engine.actor import EngineActor, EngineSetup
from actors.engine.client import RETRY_SECONDS, RayEngineClient, RequestStream
from actors.rpc import describe_error, spawn
from conf.errors import UserError
from serving.api.engine_client import UnavailableError

log = logging.getLogger(__name__)

START_ATTEMPTS = 3
START_RETRY_SECONDS = 5


class LocalEngineClient(RayEngineClient[EngineActor]):
    """Spawns an EngineActor on this node, and reads its outputs from a Unix socket.

    When the engine is replaced, the requests that it had not accepted wait for the next one. Those
    that it had accepted are lost with it, as one of them may have been the cause.
    """

    report_seconds = 0.5

    def __init__(
        self, setup: EngineSetup, group: PlacementGroup, listener: socket.socket, *, restart: bool
    ) -> None:
        options = replace(for_rank(setup.resources, group, 0), restart=restart)
        super().__init__(spawn(EngineActor, options))
        self._setup = setup
        self._group = group
        self._listener = listener
        self._last_heartbeat = time.monotonic()

    @property
    def unavailable_reason(self) -> str | None:
        if self._down_reason:
            return self._down_reason
        silence = time.monotonic() - self._last_heartbeat
        if silence > self._setup.config.stuck_seconds / 2:
            return f"the engine has been stuck for {silence:.0f} s"
        return None

    @property
    def can_report(self) -> bool:
        return self.unavailable_reason is None

    async def start(self) -> None:
        path = self._listener.getsockname()
        try:
            await self.actor.call(EngineActor.start, self._setup, self._group, path, self.restarts)
        except RayError as error:
            raise UserError(f"the engine could not start: {describe_error(error)}") from None

    async def run(self) -> None:
        connection = self._accept_newest()
        self._down_reason = None
        self._last_heartbeat = time.monotonic()
        self._up_or_closed.set()
        watchdog = asyncio.create_task(self._kill_when_stuck())
        try:
            await self._receive_outputs(connection)
        finally:
            watchdog.cancel()
        self._down_reason = self._down_reason or "the engine's process ended"
        self._up_or_closed.clear()
        self.restarts += 1
        log.warning("The engine is being restarted: %s", self._down_reason)
        error = f"{self._down_reason} during this request; it is being restarted"
        for stream in set(self._streams.values()):
            if stream.accepted:
                stream.fail("lost", error)

    async def restart(self) -> None:
        for attempt in range(1, START_ATTEMPTS + 1):
            try:
                await self.actor.with_retries().call(EngineActor.pid)  # waits for the new process
                await self.start()
                return
            except (UserError, RayError) as error:
                if attempt == START_ATTEMPTS:
                    raise UserError(f"after {START_ATTEMPTS} tries, {error}") from None
            self.actor.kill(restart=True)
            await asyncio.sleep(START_RETRY_SECONDS)

    def _accept_newest(self) -> socket.socket:
        """Return the running engine's connection. Any earlier ones are from failed starts."""
        while True:
            connection, _ = self._listener.accept()
            more_waiting, _, _ = select.select([self._listener], [], [], 0)
            if not more_waiting:
                return connection
            connection.close()

    async def _receive_outputs(self, connection: socket.socket) -> None:
        """Pass outputs to their streams until the engine's process ends."""
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with contextlib.closing(writer):
            async for outputs in output_channel.read_frames(reader):
                self._last_heartbeat = time.monotonic()
                for output in outputs:
                    if stream := self._streams.get(output.id):
                        stream.accepted = True
                        stream.outputs.put_nowait(output)

    async def _kill_when_stuck(self) -> None:
        limit = self._setup.config.stuck_seconds
        while time.monotonic() - self._last_heartbeat < limit:
            await asyncio.sleep(limit / 8)
        self._down_reason = f"the engine was stuck for {limit:g} s"
        self.actor.kill(restart=True)

    async def _submit(self, stream: RequestStream) -> None:
        await self._up_or_closed.wait()
        first_generation = self.restarts
        while stream.unfinished and not stream.accepted:
            generation = self.restarts
            # If two engines have ended as they were given these requests, spare the third.
            if self.closed or generation > first_generation + 1:
                stream.fail("lost", "the engine has stopped")
                return
            try:
                accepted = await self.actor.call(EngineActor.submit, stream.requests, generation)
            except RayTaskError as error:
                stream.fail("error", describe_error(error))
                return
            except RayError:
                accepted = False
            if not accepted:
                await asyncio.sleep(RETRY_SECONDS)
                await self._up_or_closed.wait()
            elif generation == self.restarts:
                stream.accepted = True
            else:
                stream.fail("lost", "the engine's process ended during this request")
                return

    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        await asyncio.wait([submission])  # or the actor's threads could run the abort first
        with contextlib.suppress(UnavailableError):
            await self.call(EngineActor.abort, request_ids)
