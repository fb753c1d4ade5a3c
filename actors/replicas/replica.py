"""One of Ray Serve's replicas. It carries requests to an engine in its placement group, and ends
with that engine, so that Serve stops routing to it and starts another."""

import asyncio
import contextlib
import os
from typing import Any, Literal

import ray
from ray import serve
from ray.exceptions import RayError

from actors.engine import output_channel
from actors.engine.actor import EngineSetup
from actors.engine.client import PAUSE_SECONDS
from actors.engine.local_client import LocalEngineClient
from actors.replicas.output_relay import Relay, RelayAddress
from serving.core.request import Request

Outcome = Literal["answered", "lost", "not taken"]


class Replica:
    async def __init__(self, setup: EngineSetup, hub: Any, relay: RelayAddress) -> None:  # type: ignore[misc]
        self._hub, self._name = hub, serve.get_replica_context().replica_id.unique_id
        self._open, self._chores = contextlib.ExitStack(), list[asyncio.Task[None]]()
        listener = self._open.enter_context(output_channel.listen())
        self._relay = Relay()
        await self._relay.connect(relay)
        self._keeper = LocalEngineClient(
            setup, ray.util.get_current_placement_group(), listener, False
        )
        await self._keeper.start()
        self._chores.append(asyncio.create_task(self._serve()))
        await self._enlist(new=True)
        self._chores.append(asyncio.create_task(self._stay_enlisted()))

    async def generate(self, requests: list[Request]) -> Outcome:
        """The events go by the relay. The call lasts as long, for Serve to count and to cancel."""
        if self._keeper.ended:
            return "not taken"
        async with contextlib.aclosing(self._keeper.generate(requests)) as events:
            async for event in events:
                if event.finish == "lost":
                    return "lost"
                self._relay.send(event)
        return "answered"

    async def __del__(self) -> None:
        """Serve calls this once the replica has answered its requests."""
        for chore in self._chores:
            chore.cancel()
        with contextlib.suppress(RayError, TimeoutError), self._open:
            async with asyncio.timeout(5):
                await self._hub.dismiss.remote(self._name)
                await self._keeper.actor.save.remote()

    async def _enlist(self, new: bool) -> None:
        node, enlist = ray.util.get_node_ip_address(), self._hub.enlist.options(max_task_retries=-1)
        await enlist.remote(self._name, self._keeper.actor, node, new)

    async def _stay_enlisted(self) -> None:
        while True:
            with contextlib.suppress(RayError):
                return await self._hub.live.remote()
            await asyncio.sleep(PAUSE_SECONDS)
            with contextlib.suppress(RayError):
                await self._enlist(new=False)

    async def _serve(self) -> None:
        ends = [asyncio.create_task(each) for each in (self._keeper.listen(), self._relay.closed())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        self._keeper.end()
        self._open.close()
        await asyncio.sleep(PAUSE_SECONDS)  # for the last events to leave
        os._exit(1)
