"""What the HTTP layer needs from whoever runs the engine."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from serving.engine.messages import Event, Request


class UnavailableError(Exception):
    pass


class Service(Protocol):
    @property
    def healthy(self) -> bool: ...

    def generate(self, requests: list[Request]) -> AsyncGenerator[Event]:
        """Events until every request has finished. Closing it early aborts the rest."""

    async def engine_status(self) -> dict[str, Any]:
        """The part of `status` that waits for no store and no trainer."""

    async def trainer_status(self, seconds: float) -> dict[str, Any]:
        """Says that the trainer is unreachable, if it takes longer."""

    async def status(self) -> dict[str, Any]: ...
