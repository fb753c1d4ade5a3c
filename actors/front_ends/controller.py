"""The controller's side of the front ends: the state that they share, and what they may call.

A request costs the controller its admission and its routing. Its chunks never come here.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import NamedTuple

from prometheus_client.core import Metric

from actors.front_ends.link import answer_calls
from actors.private_tcp import Address
from actors.replicas.dispatcher import Outcome
from conf.keys import Keyring, Tenant
from datastore.silence import SilenceTimer
from serving.api.admin.metrics import add_up
from serving.api.admin.timeline import Point, Timeline
from serving.api.admission import Admission
from serving.api.engine_client import EngineClient
from serving.core.request import Request
from serving.core.status import DrafterAction, EngineStatus, ServerStatus

HEARTBEAT_SECONDS = 0.5
SILENT_SECONDS = 8  # after which either end gives the other up

Route = Callable[[list[Request], Address], Awaitable[Outcome]]


class Heartbeat(NamedTuple):
    """The controller's answer to a front end's heartbeat."""

    unavailable_reason: str | None
    keys: Keyring | None


class Controller:
    def __init__(
        self, engine: EngineClient, route: Route, keys: Keyring | None, max_queue: int, count: int
    ) -> None:
        """`route` has a replica answer to a front end's relay. `count` front ends are wanted."""
        self.engine = engine
        self.route = route
        self.keys = keys
        self.admission = Admission(max_queue)
        self.timeline = Timeline(engine)
        self._count = count
        self._sessions: set[Session] = set()
        self._past_metrics: list[Metric] = []  # of the front ends that have ended

    @property
    def shortage(self) -> str | None:
        # A front end counts from its first heartbeat, which brings its metrics.
        serving = sum(1 for session in self._sessions if session.metrics)
        return f"{serving} of {self._count} are serving" if serving < self._count else None

    def request_metrics(self) -> list[Metric]:
        return add_up([self._past_metrics, *(session.metrics for session in self._sessions)])

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer one front end until it ends or falls silent. Then free all that it held."""
        session = Session(self)
        self._sessions.add(session)
        answering = asyncio.create_task(answer_calls(reader, writer, session))
        try:
            while not answering.done() and session.silence.read() < SILENT_SECONDS:
                await asyncio.wait([answering], timeout=HEARTBEAT_SECONDS)
        finally:
            answering.cancel()
            self._sessions.remove(session)
            self._past_metrics = add_up([self._past_metrics, session.metrics])
            session.close()


class Session:
    """The calls of one front end."""

    def __init__(self, controller: Controller) -> None:
        self.silence = SilenceTimer(max_gap=4 * HEARTBEAT_SECONDS)
        self.metrics: list[Metric] = []  # its latest
        self._controller = controller
        self._engine = controller.engine
        self._slots: dict[int, ExitStack] = {}  # by ticket
        self._closed = False

    def close(self) -> None:
        self._closed = True
        for slots in self._slots.values():
            slots.close()
        self._slots.clear()

    async def heartbeat(self, metrics: list[Metric]) -> Heartbeat:
        self.silence.reset()
        self.metrics = metrics
        keys = self._controller.keys
        return Heartbeat(self._engine.unavailable_reason, keys.snapshot() if keys else None)

    async def admit(self, ticket: int, tenant: Tenant, choices: int, already_held: int) -> None:
        if not self._closed:
            slots = ExitStack()
            slots.enter_context(self._controller.admission.admit(tenant, choices, already_held))
            self._slots[ticket] = slots

    async def release(self, ticket: int) -> None:
        if slots := self._slots.pop(ticket, None):
            slots.close()

    async def route(self, requests: list[Request], relay: Address) -> Outcome:
        return await self._controller.route(requests, relay)

    async def request_metrics(self, own: list[Metric]) -> list[Metric]:
        self.metrics = own
        return self._controller.request_metrics()

    async def timeline(self) -> list[Point]:
        return self._controller.timeline.points()

    async def status(self, seconds: float) -> ServerStatus:
        status = await self._engine.status(seconds)
        status["parts"]["front_ends"] = self._controller.shortage
        return status

    async def engine_status(self) -> EngineStatus:
        return await self._engine.engine_status()

    async def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        return await self._engine.change_drafter(action, version)

    async def erase(self, tenant: str, seconds: float) -> bool:
        return await self._engine.erase(tenant, seconds)
