"""An engine and its trainer, as the HTTP layer and the workflows see them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors import channel
from actors.engine import EngineActor
from actors.trainer import TrainerActor
from conf.errors import UserError
from conf.schema import Config
from datastore.home import Home
from datastore.traces import StoreAddress
from serving.api.ports import UnavailableError
from serving.engine.messages import Event, Request
from serving.models.checkpoint import Checkpoint

log = logging.getLogger(__name__)

CHAMPION_SECONDS = 20  # how long serving waits for the trainer to bring the last drafter
STOP_SECONDS = 8
ENGINE_GONE = "the engine's process has ended"


class Team:
    def __init__(self, engine: Any, trainer: Any, events: AsyncIterator[Event]) -> None:
        self._engine, self._trainer = engine, trainer
        self._inboxes: dict[str, asyncio.Queue[Event]] = {}
        self._aborts: set[asyncio.Task[None]] = set()
        self._last_trainer_status: dict[str, Any] | None = None
        self.running = asyncio.create_task(self._deliver(events))  # ends if the engine does

    @property
    def healthy(self) -> bool:
        return not self.running.done()

    async def generate(self, requests: list[Request]) -> AsyncGenerator[Event]:
        if not self.healthy:
            raise UnavailableError(ENGINE_GONE)
        inbox: asyncio.Queue[Event] = asyncio.Queue()
        open_ids = {request.id for request in requests}
        self._inboxes |= dict.fromkeys(open_ids, inbox)
        submitted = asyncio.ensure_future(self._ask_engine("submit", requests))
        try:
            await asyncio.shield(submitted)
            while open_ids:
                event = await inbox.get()
                if event.finish:
                    open_ids.discard(event.id)
                yield event
        finally:
            for request in requests:
                del self._inboxes[request.id]
            if open_ids:
                self._aborts.add(task := asyncio.create_task(self._abort(submitted, open_ids)))
                task.add_done_callback(self._aborts.discard)

    async def engine_status(self) -> dict[str, Any]:
        return await self._ask_engine("status")

    async def engine_pid(self) -> int:
        return await self._ask_engine("pid")

    async def status(self) -> dict[str, Any]:
        trainer = self._last_trainer_status or await self._trainer_status()
        traces = await self._ask_engine("trace_status")
        return {**await self.engine_status(), "traces": traces, "trainer": trainer}

    async def catch_up(self) -> None:
        """Returns once the trainer has learned what it can from the requests so far."""
        await self._ask_engine("save")
        try:
            await self._trainer.catch_up.remote()
        except RayError:
            raise UserError("the trainer's process has ended") from None

    async def stop_trainer(self) -> None:
        """Ends learning, and frees the trainer's memory. The engine serves on."""
        if self._last_trainer_status is None:
            self._last_trainer_status = await self._trainer_status()
            await _briefly("trainer", self._trainer.stop)
            ray.kill(self._trainer)

    async def stop(self) -> None:
        await self.stop_trainer()
        await _briefly("engine", self._engine.save)
        self.running.cancel()

    async def _trainer_status(self) -> dict[str, Any]:
        try:
            return await asyncio.wait_for(self._trainer.status.remote(), 5)
        except (RayError, TimeoutError) as error:
            return {"state": "unreachable", "error": type(error).__name__, "steps": None}

    async def _ask_engine(self, method: str, *arguments: Any) -> Any:
        try:
            return await getattr(self._engine, method).remote(*arguments)
        except RayTaskError:
            raise
        except RayError:
            raise UnavailableError(ENGINE_GONE) from None

    async def _abort(self, submitted: "asyncio.Future[None]", ids: set[str]) -> None:
        await asyncio.wait([submitted])  # the actor's threads keep no order of their own
        with contextlib.suppress(UnavailableError):
            await self._ask_engine("abort", list(ids))

    async def _deliver(self, events: AsyncIterator[Event]) -> None:
        async for event in events:
            if inbox := self._inboxes.get(event.id):
                inbox.put_nowait(event)
        for id_, inbox in self._inboxes.items():
            inbox.put_nowait(Event(id_, finish="error", error=ENGINE_GONE))


async def _briefly(actor: str, method: Any) -> None:
    try:
        await asyncio.wait_for(method.remote(), STOP_SECONDS)
    except (RayError, TimeoutError) as error:
        log.warning("The %s did not stop cleanly (%s)", actor, type(error).__name__)


def _spawn(actor: type, *arguments: Any) -> Any:
    # On this node, where the model's folder and home are.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    options = {"num_cpus": 0, "max_concurrency": 16, "scheduling_strategy": here}
    return ray.remote(**options)(actor).remote(*arguments)


@contextlib.asynccontextmanager
async def start_team(
    checkpoint: Checkpoint, tokenizer: str, config: Config, home: Home, address: StoreAddress
) -> AsyncIterator[Team]:
    engine, trainer = _spawn(EngineActor), _spawn(TrainerActor, Path.home(), Path.cwd())
    try:
        with channel.listen() as listener:
            settings = config.weights == "int8", config.engine, config.draft
            loaded = engine.start.remote(
                checkpoint, tokenizer, *settings, home, address, listener.getsockname()
            )
            restored = trainer.start.remote(
                engine, [loaded], checkpoint, address, config.mlflow.uri, config.train, config.gate
            )
            try:
                await loaded
            except RayError as error:
                cause = (
                    getattr(error, "cause", None) or "its process ended; is there enough memory?"
                )
                raise UserError(f"the engine could not start: {cause}") from None
            connection, _ = listener.accept()
        with contextlib.suppress(RayError, TimeoutError):
            await asyncio.wait_for(asyncio.shield(restored), CHAMPION_SECONDS)
        team = Team(engine, trainer, channel.receive(connection))
        try:
            yield team
        finally:
            await team.stop()
    finally:
        ray.kill(trainer)
        ray.kill(engine)
