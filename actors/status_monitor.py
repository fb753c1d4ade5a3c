"""Collects the status without letting a dead or hung engine hold it up."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

from serving.api.engine_client import UnavailableError


class SharedPoll:
    """A call that all who ask share, so that no number of scrapes can take an actor's threads.

    The call goes on after they have stopped waiting, so a late answer still counts.
    """

    def __init__(self) -> None:
        self._task: asyncio.Task[None] | None = None
        self._started_at = 0.0

    def start(self, call: Callable[[], Awaitable[object]]) -> None:
        """Start the call, unless the last one is still pending."""

        async def run() -> None:
            with contextlib.suppress(UnavailableError):
                await call()

        if self._task is None or self._task.done():
            self._task = asyncio.create_task(run())
            self._started_at = time.monotonic()

    async def wait(self, seconds: float) -> bool:
        """Wait until the call is `seconds` old, and return whether it has ended.

        The time counts from its start, so only the first to ask waits for an actor that is hung.
        """
        assert self._task is not None
        remaining = self._started_at + seconds - time.monotonic()
        await asyncio.wait([self._task], timeout=max(remaining, 0))
        if self._task.done():
            self._task.result()
        return self._task.done()
