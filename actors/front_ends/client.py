"""A front end's client of the controller. To the HTTP layer, it is both engine and shared state."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator

from prometheus_client.core import Metric

from actors.engine.client import RequestStream, StreamingClient
from actors.front_ends.controller import HEARTBEAT_SECONDS, SILENT_SECONDS, Session
from actors.front_ends.link import HUNG_UP, Link
from actors.private_tcp import Address
from actors.replicas.dispatcher import Dispatcher, Outcome
from conf.keys import Keyring, Tenant
from serving.api.admin.metrics import Metrics
from serving.api.admin.timeline import Point
from serving.api.engine_client import UnavailableError
from serving.core.request import Request
from serving.core.status import DrafterAction, EngineStatus, ServerStatus


class ControllerClient(StreamingClient):
    relay: Address  # where replicas send its outputs; set before the first request

    def __init__(self, link: Link[Session], keys: Keyring | None) -> None:
        """`keys` is kept the same as the controller's."""
        super().__init__()
        self.dispatcher = Dispatcher(self._route)
        self.given_up = asyncio.Event()  # set once the controller has hung up or fallen silent
        self._link = link
        self._keys = keys
        self._tickets = itertools.count()
        self._down_reason = None

    async def run(self, metrics: Metrics) -> None:
        """Exchange heartbeats for as long as the controller answers."""
        with contextlib.suppress(UnavailableError, TimeoutError):
            while True:
                async with asyncio.timeout(SILENT_SECONDS):
                    heartbeat = await self._link.call(Session.heartbeat, metrics.of_requests())
                self._down_reason = heartbeat.unavailable_reason
                if self._keys and heartbeat.keys:
                    self._keys.update(heartbeat.keys)
                await asyncio.sleep(HEARTBEAT_SECONDS)
        self.close(HUNG_UP)
        self.given_up.set()

    @contextlib.asynccontextmanager
    async def admit(
        self, tenant: Tenant, choices: int, already_held: int = 0
    ) -> AsyncIterator[None]:
        ticket = next(self._tickets)
        try:
            await self._link.call(Session.admit, ticket, tenant, choices, already_held)
            yield
        finally:  # also if the call was cancelled, as it may have taken effect
            self._link.notify(Session.release, ticket)

    async def timeline(self) -> list[Point]:
        return await self._link.call(Session.timeline)

    async def request_metrics(self, metrics: Metrics) -> list[Metric]:
        return await self._link.call(Session.request_metrics, metrics.of_requests())

    async def status(self, seconds: float) -> ServerStatus:
        return await self._link.call(Session.status, seconds)

    async def engine_status(self) -> EngineStatus:
        return await self._link.call(Session.engine_status)

    async def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        return await self._link.call(Session.change_drafter, action, version)

    async def erase(self, tenant: str, seconds: float) -> bool:
        return await self._link.call(Session.erase, tenant, seconds)

    async def _route(self, requests: list[Request]) -> Outcome:
        try:
            return await self._link.call(Session.route, requests, self.relay)
        except UnavailableError:
            return "lost"

    async def _submit(self, stream: RequestStream) -> None:
        await self.dispatcher.submit(stream)

    async def _abort(self, submission: asyncio.Task[None], request_ids: list[str]) -> None:
        submission.cancel()
