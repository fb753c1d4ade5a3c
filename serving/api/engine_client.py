"""What the HTTP layer needs from whoever runs the engine."""

from collections.abc import AsyncGenerator
from typing import Protocol

from serving.core.outputs import RequestOutput
from serving.core.request import Request
from serving.core.status import DrafterAction, EngineStatus, ServerStatus


class UnavailableError(Exception):
    """The server cannot do this just now. The HTTP layer answers 503."""


class EngineClient(Protocol):
    @property
    def unavailable_reason(self) -> str | None:
        """Why requests cannot be served just now, or None if they can."""

    def generate(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        """Yield outputs until every request has finished. Closing it early aborts the rest."""

    def fail_all(self, reason: str) -> None:
        """End every open request as lost."""

    async def engine_status(self) -> EngineStatus:
        """Return the engine's own part of the status, waiting out a long step or a restart."""

    async def status(self, seconds: float) -> ServerStatus:
        """Return the status of every part, within the time.

        An engine that is dead, hung or in a long step is not waited for: its last figures stand.
        """

    async def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        """Pin, unpin or roll back a version. Return why, if the registry's state rules that out."""

    async def erase(self, tenant: str, seconds: float) -> bool:
        """Erase a tenant, and return whether that has finished within the time.

        If not, it goes on by itself, across restarts too.
        """
