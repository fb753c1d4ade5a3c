"""What all of a server's HTTP processes must see alike: limits, the timeline and metrics."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Protocol

from prometheus_client.core import Metric

from conf.keys import Tenant
from serving.api.admin.metrics import Metrics
from serving.api.admin.timeline import Point, Timeline
from serving.api.admission import Admission
from serving.api.engine_client import EngineClient


class SharedState(Protocol):
    async def run(self, metrics: Metrics) -> None:
        """Do the periodic work, for as long as the process serves."""

    def admit(
        self, tenant: Tenant, choices: int, already_held: int = 0
    ) -> AbstractAsyncContextManager[None]:
        """Hold queue slots, as `Admission.admit` does."""

    async def timeline(self) -> list[Point]: ...

    async def request_metrics(self, metrics: Metrics) -> list[Metric]:
        """Return what this process has counted of requests, added to what any others have."""


class LocalState:
    """The state of a server that has one HTTP process."""

    def __init__(self, engine: EngineClient, admission: Admission) -> None:
        self._admission = admission
        self._timeline = Timeline(engine)

    async def run(self, metrics: Metrics) -> None:
        await self._timeline.run()

    @asynccontextmanager
    async def admit(
        self, tenant: Tenant, choices: int, already_held: int = 0
    ) -> AsyncIterator[None]:
        with self._admission.admit(tenant, choices, already_held):
            yield

    async def timeline(self) -> list[Point]:
        return self._timeline.points()

    async def request_metrics(self, metrics: Metrics) -> list[Metric]:
        return metrics.of_requests()
