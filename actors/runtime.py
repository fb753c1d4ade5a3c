"""Starts an engine and its trainer, keeps them running, and stops them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from typing import TYPE_CHECKING, cast

from ray.exceptions import RayError

from actors.cluster.placement import reserve
from actors.cluster.watchdog import ray_watchdog
from actors.engine import channel
from actors.engine.actor import EngineSetup
from actors.engine.client import RayEngineClient
from actors.engine.control import EngineControl
from actors.engine.local_client import LocalEngineClient
from actors.erasure import TenantEraser
from actors.private_tcp import Address
from actors.replicas.dispatcher import Outcome
from actors.status_monitor import STATUS_SECONDS, StatusMonitor
from actors.trainer.actor import RemoteEngine, TrainerSetup
from actors.trainer.supervisor import TrainerSupervisor
from conf.schema import PlacementConfig
from serving.core.outputs import RequestOutput
from serving.core.request import Request
from serving.core.status import DrafterAction, EngineStatus, ServerStatus, TrainingStatus

if TYPE_CHECKING:
    from actors.replicas.serve_client import ServeEngineClient

log = logging.getLogger(__name__)

REDEPLOY_SECONDS = 5  # how long a new engine waits for the trainer to give it the drafter
SAVE_SECONDS = 8  # for the engine's last save


class ServingRuntime:
    """An engine and its trainer, as the commands see them. It is the HTTP layer's EngineClient."""

    def __init__(
        self,
        engine: RayEngineClient[EngineControl],
        trainer: TrainerSupervisor,
        eraser: TenantEraser,
    ) -> None:
        self._engine = engine
        self._trainer = trainer
        self._eraser = eraser
        self._monitor = StatusMonitor(engine, trainer, eraser)
        self.running = asyncio.create_task(self._run())  # fails if no new engine will start

    @property
    def unavailable_reason(self) -> str | None:
        return self._engine.unavailable_reason

    def generate(self, requests: list[Request]) -> AsyncGenerator[RequestOutput]:
        return self._engine.generate(requests)

    async def route(self, requests: list[Request], relay: Address) -> Outcome:
        """Have a replica serve a front end's requests. A single engine has no front ends."""
        return await cast("ServeEngineClient", self._engine).route(requests, relay)

    def fail_all(self, reason: str) -> None:
        self._engine.fail_all(reason)

    async def erase(self, tenant: str, seconds: float) -> bool:
        return await self._eraser.erase(tenant, seconds)

    async def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        return await self._trainer.change_drafter(action, version)

    async def status(self, seconds: float | None = None) -> ServerStatus:
        return await self._monitor.status(seconds)

    async def engine_status(self) -> EngineStatus:
        return await self._monitor.engine_status()

    async def trainer_status(self) -> TrainingStatus:
        return await self._trainer.status(STATUS_SECONDS)

    async def engine_pid(self) -> int | None:
        return await self._engine.call(EngineControl.pid)

    async def wait_for_drafter(self) -> None:
        """Wait until the engine has the home's drafter, which start-up does not wait for."""
        await self._trainer.wait_for_drafter()

    async def save(self) -> None:
        """Write the traces and the engine's state to the home now."""
        await self._engine.call(EngineControl.save)

    async def catch_up(self) -> None:
        """Wait until the trainer has learned what it can from the requests so far."""
        await self.save()
        await self._eraser.wait()
        await self._trainer.catch_up()

    async def stop_trainer(self) -> None:
        """End learning and free the trainer's memory. The engine serves on."""
        self._eraser.stop()
        await self._trainer.stop()

    async def stop(self) -> None:
        await self.stop_trainer()
        if not self.unavailable_reason:
            try:
                await asyncio.wait_for(self._engine.actor.call(EngineControl.save), SAVE_SECONDS)
            except (RayError, TimeoutError) as error:
                log.warning("The engine did not stop cleanly (%s)", type(error).__name__)
        self.running.cancel()

    async def _run(self) -> None:
        try:
            while True:
                await self._engine.run()
                await self._engine.restart()
                await self._trainer.redeploy(REDEPLOY_SECONDS)
        finally:
            self._engine.close()


@contextlib.asynccontextmanager
async def start_runtime(
    engine_setup: EngineSetup, trainer_setup: TrainerSetup, placement: PlacementConfig
) -> AsyncIterator[ServingRuntime]:
    """Run one engine, or replicas if the placement has them, and a trainer. Needs Ray."""
    assert engine_setup.home is not None
    async with contextlib.AsyncExitStack() as stack:
        engines: list[RayEngineClient[EngineControl]] = []  # once there is one
        loop = asyncio.get_running_loop()

        def on_ray_failure(reason: str) -> None:
            for each in engines:
                loop.call_soon_threadsafe(each.close, reason)

        stack.enter_context(ray_watchdog(on_ray_failure))
        engine: RayEngineClient[EngineControl]
        for_trainer: RemoteEngine
        if placement.replicas:
            from actors.replicas.deployment import open_replicas  # Ray Serve is optional

            replicas = open_replicas(engine_setup, trainer_setup, placement)
            engine, trainer_setup, for_trainer = await stack.enter_async_context(replicas)
        else:
            group = stack.enter_context(reserve(engine_setup.resources))
            listener = stack.enter_context(channel.listen())
            engine = LocalEngineClient(engine_setup, group, listener, restart=True)
            stack.callback(engine.actor.kill)
            for_trainer = RemoteEngine(engine.actor)
        engines.append(engine)
        # Before the trainer, whose imports would slow it and spoil its cost model, and whose device
        # could split a replica across nodes.
        await engine.start()
        trainer = TrainerSupervisor(for_trainer, trainer_setup)
        stack.callback(trainer.kill)
        eraser = TenantEraser(engine_setup.home, engine, trainer)
        stack.callback(eraser.stop)
        runtime = ServingRuntime(engine, trainer, eraser)
        stack.push_async_callback(runtime.stop)
        yield runtime
