"""Keeps a trainer running: one that ends or hangs is replaced, and goes on from its checkpoint."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path

from ray.exceptions import RayError

from actors.cluster.placement import for_trainer
from actors.rpc import ActorHandle, describe_error, spawn
from actors.trainer.actor import RemoteEngine, TrainerActor, TrainerSetup
from conf.errors import UserError
from datastore.silence import SilenceTimer
from serving.api.engine_client import UnavailableError
from serving.core.status import DrafterAction, TrainingStatus

log = logging.getLogger(__name__)

MIN_BACKOFF_SECONDS = 1  # before a restart
MAX_BACKOFF_SECONDS = 300  # it doubles up to this, while each trainer ends sooner than this
IMPORT_SECONDS = 120  # a new process answers nothing while it imports
HEALTH_CHECK_SECONDS = 5
LAST_STATUS_SECONDS = 2
STOP_SECONDS = 8
CHANGE_SECONDS = 30  # for an operator's pin or rollback
CALL_ATTEMPTS = 3


class TrainerSupervisor:
    def __init__(self, engine: RemoteEngine, setup: TrainerSetup) -> None:
        self.restarts = 0
        self._engine = engine
        self._setup = setup
        self._actor: ActorHandle[TrainerActor] | None = None
        self._down_reason = "it waits for an erasure"  # why there is no actor
        self._tenants_to_erase: list[str] = []
        self._next_spawn = asyncio.Event()
        self._final_status: TrainingStatus | None = None  # once stopped
        self._supervision: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._supervision = asyncio.create_task(self._supervise(self._spawn()))

    async def start_after_erasing(self, tenants: list[str]) -> None:
        """Start, and wait until nothing in the trainer or the registry comes from these tenants."""
        self._tenants_to_erase = tenants
        self.start()
        while not await self._call_or_await_restart(TrainerActor.wait_until_started):
            pass
        self._tenants_to_erase = []

    async def redeploy(self, timeout: float) -> None:
        """Have the trainer give the active drafter to a new engine."""
        await self._call_if_up(TrainerActor.redeploy, timeout)

    async def status(self, timeout: float) -> TrainingStatus:
        if self._final_status:
            return self._final_status
        if self._actor is None:
            return _unreachable(self._down_reason)
        try:
            return await asyncio.wait_for(self._actor.call(TrainerActor.status), timeout)
        except TimeoutError:
            return _unreachable("it does not answer")
        except RayError as error:
            return _unreachable(describe_error(error))

    async def change_drafter(self, action: DrafterAction, version: int) -> str | None:
        if self._actor is None:
            raise UnavailableError(f"the trainer is down: {self._down_reason}")
        try:
            call = self._actor.call(TrainerActor.change_drafter, action, version)
            return await asyncio.wait_for(call, CHANGE_SECONDS)
        except TimeoutError:
            raise UnavailableError("the trainer does not answer") from None
        except RayError as error:
            raise UnavailableError(f"the trainer failed: {describe_error(error)}") from None

    async def catch_up(self) -> None:
        """Wait until every stored trace has had its training, or a round has failed."""
        await self._call_across_restarts(TrainerActor.catch_up)

    async def wait_for_drafter(self) -> None:
        """Wait until the engine has the active drafter, or the first try at that has failed."""
        await self._call_across_restarts(TrainerActor.wait_for_first_attempt)

    async def stop(self) -> None:
        """Let the trainer save its checkpoint, and end it. Its last status stays available."""
        if self._final_status is None:
            self._stop_supervising()
            self._final_status = await self.status(LAST_STATUS_SECONDS)
            try:
                if self._actor:
                    await asyncio.wait_for(self._actor.call(TrainerActor.stop), STOP_SECONDS)
            except (RayError, TimeoutError) as error:
                log.warning("The trainer did not stop cleanly (%s)", type(error).__name__)
        self.kill()

    def kill(self) -> None:
        """End the trainer at once, and start no other until `start`."""
        self._stop_supervising()
        self._kill_actor("it has been stopped")

    def _stop_supervising(self) -> None:
        if self._supervision:
            self._supervision.cancel()

    def _kill_actor(self, reason: str) -> None:
        if self._actor:
            self._actor.kill()
        self._actor = None
        self._down_reason = reason

    def _spawn(self) -> asyncio.Future[None]:
        """Start a trainer, and return its `run` call."""
        options = for_trainer(self._setup.resources)
        self._actor = spawn(TrainerActor, options, Path.home(), Path.cwd())
        self._next_spawn.set()
        self._next_spawn = asyncio.Event()
        call = self._actor.call(TrainerActor.run, self._engine, self._setup, self._tenants_to_erase)
        run = asyncio.ensure_future(call)
        run.add_done_callback(_retrieve_exception)
        return run

    async def _call_if_up(self, method: Callable[[TrainerActor], None], timeout: float) -> None:
        """Call the trainer and wait for it, but go on if it is absent, slow or failing."""
        if self._actor:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(self._actor.call(method), timeout)

    async def _call_across_restarts(self, method: Callable[[TrainerActor], None]) -> None:
        for _ in range(CALL_ATTEMPTS):
            if await self._call_or_await_restart(method):
                return
        raise UserError("the trainer's process keeps ending; is there enough memory?")

    async def _call_or_await_restart(self, method: Callable[[TrainerActor], None]) -> bool:
        """Call the trainer and return True. If that fails, wait for the next and return False."""
        next_spawn = self._next_spawn
        if self._actor:
            with contextlib.suppress(RayError):
                await self._actor.call(method)
                return True
        await next_spawn.wait()
        return False

    async def _supervise(self, run: asyncio.Future[None]) -> None:
        backoff = MIN_BACKOFF_SECONDS
        while True:
            started_at = time.monotonic()
            reason = await self._wait_for_failure(run)
            self._kill_actor(reason)
            log.warning("The trainer is being restarted: %s", reason)
            if time.monotonic() - started_at > MAX_BACKOFF_SECONDS:
                backoff = MIN_BACKOFF_SECONDS
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            run = self._spawn()
            self.restarts += 1

    async def _wait_for_failure(self, run: asyncio.Future[None]) -> str:
        """Wait until the trainer has ended or has been silent for too long, and say which."""
        limit = self._setup.train.stuck_seconds
        silence = SilenceTimer(max_gap=limit / 8 + HEALTH_CHECK_SECONDS)
        silence.reset(-IMPORT_SECONDS)
        while silence.read() < limit:
            await asyncio.wait([run], timeout=limit / 8)
            if run.done():
                return describe_error(run.exception() or RayError())
            status = await self.status(HEALTH_CHECK_SECONDS)
            reported = status.get("silent_seconds")
            if reported is not None:  # which includes any time that both were stopped
                silence.reset(min(reported, max(silence.read(), 0)))
        return f"it was stuck for {limit:g} s"


def _unreachable(reason: str) -> TrainingStatus:
    return {"state": "unreachable", "error": reason, "steps": None}


def _retrieve_exception(run: asyncio.Future[None]) -> None:
    """Keep asyncio from logging the failure of a trainer that was killed on purpose."""
    if not run.cancelled():
        run.exception()
