"""What the HTTP layer needs from whoever runs the engine."""

from collections.abc import AsyncGenerator
from typing import Any, Protocol

from serving.core.outputs import RequestOutput
from serving.core.request import Request


class UnavailableError(Exception):
    pass


class EngineClient(Protocol):
    @property
    def unavailable_reason(self) -> str | None:
        """Why requests cannot be served just now."""

    def generate(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        """Events until every request has finished. Closing it early aborts the rest."""

    def fail_all(self, reason: str) -> None:
        """Ends every open request as lost."""

    async def engine_status(self) -> dict[str, Any]:
        """The part of `status` that comes from the engine's thread. It waits for an engine."""

    async def status(self, seconds: float) -> dict[str, Any]:
        """A part that takes longer is reported as such, with its last known figures."""

    async def erase(self, tenant: str, seconds: float) -> bool:
        """False if it takes longer. It then goes on by itself, across restarts too."""
