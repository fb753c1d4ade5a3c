"""The process of a front end."""

import asyncio

import ray

from actors.front_ends.server import FrontEndSetup, serve_front_end
from conf import logs


class FrontEndActor:
    """All its methods run on one event loop, as it has coroutines."""

    def __init__(self) -> None:
        logs.configure_actor()
        self._serving = asyncio.Event()
        self._stopping = asyncio.Event()

    async def run(self, setup: FrontEndSetup) -> None:
        """Serve until `stop` or the loss of the controller, and then drain the open requests."""
        async with serve_front_end(setup, ray.util.get_node_ip_address()) as client:
            self._serving.set()
            endings = [asyncio.create_task(e.wait()) for e in (self._stopping, client.given_up)]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)

    async def wait_until_serving(self) -> None:
        await self._serving.wait()

    async def stop(self) -> None:
        self._stopping.set()
