"""Ends the work on a response once its client has gone."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive


async def until_disconnect(work: Coroutine[Any, Any, None], receive: Receive) -> None:
    """Run `work`, and cancel it if the client disconnects. The body must have been read."""
    async with asyncio.TaskGroup() as group:
        working = group.create_task(work)
        disconnect = group.create_task(_wait_for_disconnect(receive))
        working.add_done_callback(lambda _: disconnect.cancel())
        disconnect.add_done_callback(lambda _: working.cancel())


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
