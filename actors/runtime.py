"""An engine and its trainer, as the HTTP layer and the workflows see them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import ray

from actors.cluster.placement import reserve
from actors.engine import output_channel
from actors.engine.actor import EngineSetup
from actors.engine.client import RayEngineClient
from actors.engine.local_client import LocalEngineClient
from actors.erasure import TenantEraser
from actors.status_monitor import SharedPoll
from actors.trainer.actor import RemoteEngine, TrainerSetup
from actors.trainer.supervisor import TrainerSupervisor, briefly
from conf.schema import PlacementConfig

CHAMPION_SECONDS = 20  # how long serving waits for a new trainer to bring the last drafter
RESEAT_SECONDS = 5  # and for a running one to give it to a new engine


class ServingRuntime:
    def __init__(
        self, engine: RayEngineClient, trainer: TrainerSupervisor, eraser: TenantEraser
    ) -> None:
        self._engine, self._trainer, self._eraser = engine, trainer, eraser
        self.generate, self.fail_all, self.erase = engine.generate, engine.fail_all, eraser.erase
        self._known: dict[str, Any] = {}
        self._engine_poll = SharedPoll()
        self._storage_poll = SharedPoll()
        self.running = asyncio.create_task(self._run())  # ends if there is no engine to be had

    @property
    def unavailable_reason(self) -> str | None:
        return self._engine.unavailable_reason

    async def engine_status(self) -> dict[str, Any]:
        """A new hub knows nothing of the replicas at first, and then the last figures stand."""
        status = await self._engine.ask("status")
        self._known |= status
        return dict(self._known)

    async def engine_pid(self) -> int | None:
        return await self._engine.ask("pid")

    async def trainer_status(self, seconds: float = 5) -> dict[str, Any]:
        return await self._trainer.status(seconds)

    async def status(self, seconds: float | None = None) -> dict[str, Any]:
        engine_seconds = min(seconds, self._engine.report_seconds) if seconds else 5
        seconds = seconds or 5
        trainer, _ = await asyncio.gather(
            self.trainer_status(seconds), self._refresh(seconds, engine_seconds)
        )
        status = {"traces": {"stored": None, "error": None}, **self._known, "trainer": trainer}
        status["engine"] = {"restarts": self._engine.restarts} | status["engine"]
        status["parts"] = {
            "engine": self.unavailable_reason,
            **({"replicas": status.pop("shortage")} if "shortage" in status else {}),
            "traces": status["traces"]["error"],
            "home": status.pop("save_error", None),
            "trainer": trainer["error"],
            "registry": trainer.get("registry_error"),
            "erasure": self._eraser.progress,
        }
        return status

    async def _refresh(self, seconds: float, engine_seconds: float) -> None:
        async def read_storage() -> None:
            storage = await self._engine.ask("storage", seconds / 2)
            self._known |= storage

        if self._engine.can_report:
            self._engine_poll.start(self.engine_status)
            self._storage_poll.start(read_storage)
            if await self._engine_poll.wait(engine_seconds):
                await self._storage_poll.wait(seconds)

    async def catch_up(self) -> None:
        """Returns once the trainer has learned what it can from the requests so far."""
        await self._engine.ask("save")
        await self._eraser.finish()
        await self._trainer.catch_up()

    async def stop_trainer(self) -> None:
        """Ends learning, and frees the trainer's memory. The engine serves on."""
        self._eraser.stop()
        await self._trainer.stop()

    async def stop(self) -> None:
        await self.stop_trainer()
        if not self.unavailable_reason:
            await briefly("engine", self._engine.actor.save)
        self.running.cancel()

    async def _run(self) -> None:
        try:
            while True:
                await self._engine.listen()
                await self._engine.restart()
                await self._trainer.wait_for("reseat", RESEAT_SECONDS)
        finally:
            self._engine.end()


@contextlib.asynccontextmanager
async def start_runtime(
    serving: EngineSetup, learning: TrainerSetup, placement: PlacementConfig
) -> AsyncIterator[ServingRuntime]:
    assert serving.home is not None
    async with contextlib.AsyncExitStack() as ending:
        engine: RayEngineClient
        if placement.replicas:
            from actors.replicas.serve_client import start_replicas  # needs Ray Serve

            fleet = start_replicas(serving, learning, placement)
            engine, learning = await ending.enter_async_context(fleet)
        else:
            group = ending.enter_context(reserve(serving.resources))
            engine = LocalEngineClient(
                serving, group, ending.enter_context(output_channel.listen())
            )
            ending.callback(ray.kill, engine.actor)
        trainer = TrainerSupervisor(RemoteEngine(engine.actor), learning)
        ending.callback(trainer.kill)
        if placement.replicas:  # first, or the trainer's device could split one across nodes
            await engine.start()
        eraser = TenantEraser(serving.home, engine, trainer)
        ending.callback(eraser.stop)
        if not placement.replicas:
            await engine.start()
        await trainer.wait_for("ready", CHAMPION_SECONDS)
        runtime = ServingRuntime(engine, trainer, eraser)
        try:
            yield runtime
        finally:
            await runtime.stop()
