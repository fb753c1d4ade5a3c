"""An engine and its trainer, as the HTTP layer and the workflows see them."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from actors import channel
from actors.engine import EngineActor
from actors.placement import spawn
from actors.supervisor import Supervisor, briefly
from actors.trainer import RemoteEngine
from conf.errors import UserError
from conf.schema import Config
from datastore.home import Home
from datastore.traces import StoreAddress
from serving.api.ports import UnavailableError
from serving.engine.messages import Event, Request
from serving.models.drafter import Blueprint

CHAMPION_SECONDS = 20  # how long serving waits for the trainer to bring the last drafter
ENGINE_GONE = "the engine's process has ended"


class Team:
    def __init__(self, engine: Any, trainer: Supervisor, events: AsyncIterator[Event]) -> None:
        self._engine, self._trainer = engine, trainer
        self._inboxes: dict[str, asyncio.Queue[Event]] = {}
        self._aborts: set[asyncio.Task[None]] = set()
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

    async def trainer_status(self, seconds: float = 5) -> dict[str, Any]:
        return await self._trainer.status(seconds)

    async def status(self) -> dict[str, Any]:
        trainer, traces = await self.trainer_status(), await self._ask_engine("trace_status")
        return {**await self.engine_status(), "traces": traces, "trainer": trainer}

    async def catch_up(self) -> None:
        """Returns once the trainer has learned what it can from the requests so far."""
        await self._ask_engine("save")
        await self._trainer.catch_up()

    async def stop_trainer(self) -> None:
        """Ends learning, and frees the trainer's memory. The engine serves on."""
        await self._trainer.stop()

    async def stop(self) -> None:
        await self.stop_trainer()
        await briefly("engine", self._engine.save)
        self.running.cancel()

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


@contextlib.asynccontextmanager
async def start_team(
    blueprint: Blueprint, tokenizer: str, config: Config, home: Home, address: StoreAddress
) -> AsyncIterator[Team]:
    with contextlib.ExitStack() as ending:
        ending.callback(ray.kill, engine := spawn(EngineActor))
        with channel.listen() as listener:
            settings = config.weights == "int8", config.engine, config.draft
            loaded = engine.start.remote(
                blueprint, tokenizer, *settings, home, address, listener.getsockname()
            )
            learning = config.mlflow.uri, config.train, config.gate
            trainer = Supervisor(RemoteEngine(engine, [loaded]), blueprint, address, *learning)
            ending.callback(trainer.kill)
            try:
                await loaded
            except RayError as error:
                cause = (
                    getattr(error, "cause", None) or "its process ended; is there enough memory?"
                )
                raise UserError(f"the engine could not start: {cause}") from None
            connection, _ = listener.accept()
        await trainer.ready(CHAMPION_SECONDS)
        team = Team(engine, trainer, channel.receive(connection))
        try:
            yield team
        finally:
            await team.stop()
