"""One of Ray Serve's replicas, which passes requests to an engine in its placement group."""

import asyncio
import contextlib
import os

import ray
from ray import serve
from ray.exceptions import RayError

from actors.engine import channel
from actors.engine.actor import EngineActor, EngineSetup
from actors.engine.client import RETRY_SECONDS
from actors.engine.local_client import LocalEngineClient
from actors.private_tcp import Address
from actors.replicas.coordinator import ReplicaCoordinator
from actors.replicas.dispatcher import Outcome
from actors.replicas.output_relay import RelaySenders
from actors.rpc import ActorHandle
from serving.core.request import Request

STOP_SECONDS = 5
DRAIN_SECONDS = 0.5  # for the last outputs to leave before the process exits


class Replica:
    """Exits with its engine, so that Serve stops routing to it and starts another.

    The engine has a process of its own, so Serve's threads never take its GIL.
    """

    async def __init__(  # type: ignore[misc]  # Serve awaits a constructor
        self,
        setup: EngineSetup,
        coordinator: ActorHandle[ReplicaCoordinator],
        command_relay: Address,
    ) -> None:
        self._coordinator = coordinator
        self._name = serve.get_replica_context().replica_id.unique_id
        self._tasks: list[asyncio.Task[None]] = []
        self._exit_stack = contextlib.ExitStack()
        listener = self._exit_stack.enter_context(channel.listen())
        self._relays = RelaySenders()
        self._command_relay = await self._relays.to(command_relay)
        group = ray.util.get_current_placement_group()
        self._engine = LocalEngineClient(setup, group, listener, restart=False)
        await self._engine.start()
        self._tasks.append(asyncio.create_task(self._run_until_disconnected()))
        await self._register(new=True)
        self._tasks.append(asyncio.create_task(self._stay_registered()))

    async def generate(self, requests: list[Request], relay: Address) -> Outcome:
        """Serve the requests, and send their outputs to an HTTP process's relay.

        The call lasts as long as they do, so that Serve can count it and cancel it.
        """
        if self._engine.closed:
            return "rejected"
        try:
            sender = await self._relays.to(relay)
        except OSError:
            return "lost"
        async with contextlib.aclosing(self._engine.generate(requests)) as outputs:
            async for output in outputs:
                if output.finish == "lost" or sender.closed:
                    return "lost"
                sender.send(output)
        return "answered"

    async def __del__(self) -> None:
        """Unregister and flush the traces. Serve calls this once the requests are answered."""
        for task in self._tasks:
            task.cancel()
        with contextlib.suppress(RayError, TimeoutError), self._exit_stack:
            async with asyncio.timeout(STOP_SECONDS):
                await self._coordinator.call(ReplicaCoordinator.unregister, self._name)
                await self._engine.actor.call(EngineActor.save)

    async def _register(self, new: bool) -> None:
        node = ray.util.get_node_ip_address()
        await self._coordinator.with_retries().call(
            ReplicaCoordinator.register, self._name, self._engine.actor, node, new=new
        )

    async def _stay_registered(self) -> None:
        """Register again whenever the coordinator's process is replaced."""
        while True:
            with contextlib.suppress(RayError):
                await self._coordinator.call(ReplicaCoordinator.wait_until_closed)
                return
            await asyncio.sleep(RETRY_SECONDS)
            with contextlib.suppress(RayError):
                await self._register(new=False)

    async def _run_until_disconnected(self) -> None:
        """Exit the process once the engine or the command has gone."""
        engine_ended = asyncio.create_task(self._engine.run())
        relay_closed = asyncio.create_task(self._command_relay.wait_closed())
        await asyncio.wait([engine_ended, relay_closed], return_when=asyncio.FIRST_COMPLETED)
        self._engine.close()
        self._exit_stack.close()
        await asyncio.sleep(DRAIN_SECONDS)
        os._exit(1)
