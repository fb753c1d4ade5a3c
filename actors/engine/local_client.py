"""The client of one engine, which also replaces it when it ends or hangs."""

import asyncio
import contextlib
import logging
import select
import socket
from dataclasses import replace

from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup

from actors.cluster.placement import for_rank
from actors.engine import channel
from actors.engine.actor import EngineActor, EngineSetup
from actors.engine.client import RayEngineClient, RequestStream
from actors.rpc import describe_error, spawn
from conf.errors import UserError
from datastore.silence import SilenceTimer
from serving.api.engine_client import UnavailableError

log = logging.getLogger(__name__)

WATCH_SECONDS = 1
MIN_STUCK_SECONDS = 6  # of silence, before /health says so
START_ATTEMPTS = 3
START_RETRY_SECONDS = 5
SUBMIT_ATTEMPTS = 2  # if two engines have ended as they were given a request, spare the third


class LocalEngineClient(RayEngineClient[EngineActor]):
    """Spawns an EngineActor on this node, and exchanges requests and outputs with it.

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
        self._silence = SilenceTimer(max_gap=2 * WATCH_SECONDS)
        self._longest_pass = 0.0  # in seconds, by the engine's cost model
        self._writer: asyncio.StreamWriter  # of the running engine's connection
        # For each submission, by its first request's id: set once the engine answers or ends.
        self._answered: dict[str, asyncio.Event] = {}

    @property
    def unavailable_reason(self) -> str | None:
        if reason := super().unavailable_reason:
            return reason
        silence = self._silence.read()
        longest_step = max(2 * self._longest_pass, MIN_STUCK_SECONDS)
        if silence > min(longest_step, self._setup.config.stuck_seconds / 2):
            return f"the engine has been stuck for {silence:.0f} s"
        return None

    @property
    def can_report(self) -> bool:
        return self.unavailable_reason is None

    async def start(self) -> None:
        path = self._listener.getsockname()
        try:
            start = self.actor.call(EngineActor.start, self._setup, self._group, path)
            self._longest_pass = await start
        except RayError as error:
            raise UserError(f"the engine could not start: {describe_error(error)}") from None

    async def run(self) -> None:
        reader, self._writer = await asyncio.open_unix_connection(sock=self._accept_newest())
        self._down_reason = None
        self._silence.reset()
        if self.restarts:
            log.info("The engine is serving again")
        self._up_or_closed.set()
        watchdog = asyncio.create_task(self._kill_when_stuck())
        try:
            await self._receive_outputs(reader)
        finally:
            watchdog.cancel()
            self._writer.close()
            for answered in self._answered.values():
                answered.set()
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

    async def _receive_outputs(self, reader: asyncio.StreamReader) -> None:
        """Pass outputs to their streams until the engine's process ends."""
        async for outputs in channel.read_frames(reader):
            self._silence.reset()
            for output in outputs:
                if answered := self._answered.get(output.id):
                    answered.set()
                if stream := self._streams.get(output.id):
                    stream.accepted = True
                    if not channel.is_receipt(output):
                        stream.outputs.put_nowait(output)

    async def _kill_when_stuck(self) -> None:
        limit = self._setup.config.stuck_seconds
        while self._silence.read() < limit:
            await asyncio.sleep(WATCH_SECONDS)
        self._down_reason = f"the engine was stuck for {limit:g} s"
        self.actor.kill(restart=True)

    async def _submit(self, stream: RequestStream) -> None:
        first_id = stream.requests[0].id
        for _ in range(SUBMIT_ATTEMPTS):
            await self._up_or_closed.wait()
            if self.closed or not stream.unfinished:
                break
            self._answered[first_id] = asyncio.Event()
            if not self._writer.is_closing():
                self._writer.write(channel.encode_frame(stream.requests))
            await self._answered[first_id].wait()
            del self._answered[first_id]
            if stream.accepted:
                return
        stream.fail("lost", "the engine has stopped")

    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        await asyncio.wait([submission])  # or the abort could overtake the requests
        with contextlib.suppress(UnavailableError):
            await self.call(EngineActor.abort, request_ids)
