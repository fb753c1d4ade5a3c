"""The requests under way, and what the HTTP layer hears of them."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from ray.exceptions import RayError, RayTaskError

from serving.api.engine_client import UnavailableError
from serving.core.outputs import FinishReason, RequestOutput
from serving.core.request import Request

PAUSE_SECONDS = 0.5


class RequestStream:
    """The requests of one call."""

    def __init__(self, requests: list[Request]) -> None:
        self.requests, self.open = requests, {request.id for request in requests}
        self.inbox: asyncio.Queue[RequestOutput] = asyncio.Queue()
        self.taken = False  # by an engine, after which no other may have them

    def fail(self, finish: FinishReason, error: str) -> None:
        for id_ in self.open:
            self.inbox.put_nowait(RequestOutput(id_, finish=finish, error=error))


class RayEngineClient(ABC):
    """One engine or several. `actor` has the methods of an EngineActor that concern them all."""

    actor: Any
    report_seconds: float  # how long a monitor waits for fresh figures

    def __init__(self) -> None:
        self._flights: dict[str, RequestStream] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._settled, self.ended = asyncio.Event(), False  # the actor is up, or will never be
        self._down: str | None = "the engine is starting"
        self.restarts = 0

    @property
    def unavailable_reason(self) -> str | None:
        return self._down

    @property
    def can_report(self) -> bool:
        """Whether the actor is worth asking for its status."""
        return self._settled.is_set() and not self.ended

    @abstractmethod
    async def start(self) -> None:
        """Loads the model. `listen` must follow."""

    @abstractmethod
    async def listen(self) -> None:
        """Serves until the actor's process has ended."""

    @abstractmethod
    async def restart(self) -> None:
        """Afterwards it needs the drafter again."""

    def fail_all(self, why: str) -> None:
        for flight in set(self._flights.values()):
            flight.fail("lost", why)

    def end(self) -> None:
        self._down, self.ended = "the engine has stopped", True
        self._settled.set()
        self.fail_all(self._down)

    async def ask(self, method: str, *arguments: Any) -> Any:
        """Of this process or the next."""
        while await self._settled.wait() and not self.ended:
            try:
                return await getattr(self.actor, method).remote(*arguments)
            except RayTaskError:
                raise
            except RayError:
                await asyncio.sleep(PAUSE_SECONDS)
        raise UnavailableError(self._down)

    async def generate(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        flight = RequestStream(requests)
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

    @abstractmethod
    async def _submit(self, flight: RequestStream) -> None: ...

    @abstractmethod
    async def _abort(self, submitted: "asyncio.Task[None]", ids: list[str]) -> None: ...
