"""Erases tenants from every part of the server, and retries until each part has confirmed it."""

import asyncio
import logging

from ray.exceptions import RayError

from actors.engine.client import RayEngineClient
from actors.engine.control import EngineControl
from actors.rpc import describe_error
from actors.trainer.supervisor import TrainerSupervisor
from datastore import damaged
from datastore.files import DamagedFileError
from datastore.home import Home
from serving.api.engine_client import UnavailableError

log = logging.getLogger(__name__)

RETRY_SECONDS = 5
DAMAGED_RECORD = (
    "erasures.json is damaged, so some tenant may be half erased;"
    " ask again for each erasure that had not finished"
)


class TenantEraser:
    """Records each erasure in home before it begins, so that one survives a restart.

    It also starts the trainer, because none may run while there are traces left to erase.
    """

    def __init__(
        self, home: Home, engine: RayEngineClient[EngineControl], trainer: TrainerSupervisor
    ) -> None:
        self._home = home
        self._engine = engine
        self._trainer = trainer
        self._pending: list[str] = []
        self._record_error: str | None = None
        try:
            self._pending = home.read_erasures()
        except DamagedFileError:
            self._record_error = DAMAGED_RECORD
            log.error("Learning has stopped: %s", DAMAGED_RECORD)
        self._stage = ""
        self._task = asyncio.create_task(self._erase_pending())
        if not (self._pending or self._record_error):
            trainer.start()

    @property
    def progress(self) -> str | None:
        """What an unfinished erasure is waiting for, or None if there is none."""
        if not self._pending:
            return self._record_error
        return f"erasing {', '.join(self._pending)}: {self._stage}"

    async def erase(self, tenant: str, seconds: float) -> bool:
        """Start erasing a tenant, and return whether that has finished within the time."""
        pending = sorted({*self._pending, tenant})
        try:
            self._home.write_erasures(pending)
        except OSError as error:
            raise UnavailableError(f"the erasure cannot be recorded: {error.strerror}") from None
        self._task.cancel()
        self._pending = pending
        self._record_error = None
        self._task = asyncio.create_task(self._erase_pending())
        await asyncio.wait([self._task], timeout=seconds)
        return not self._pending

    async def wait(self) -> None:
        """Wait for the erasure under way, if there is one."""
        await asyncio.wait([self._task])

    def stop(self) -> None:
        self._task.cancel()

    async def _erase_pending(self) -> None:
        """Run the stages in order. Each may be repeated, so a failure starts them over."""
        while self._pending:
            try:
                self._trainer.kill()
                self._stage = "waiting for the traces and indexes"
                await self._engine.call(EngineControl.erase, self._pending)
                self._stage = "waiting for the trainer and the registry"
                await self._trainer.start_after_erasing(self._pending)
                for tenant in self._pending:
                    self._home.log_cursors_of(tenant).unlink(missing_ok=True)
                damaged.delete_all(self._home.path)  # any of it may be the tenant's
                self._home.write_erasures([])
                log.info("An erasure has finished")
                self._pending = []
            except (RayError, OSError) as error:
                self._stage = describe_error(error)
                log.warning("An erasure will be tried again: %s", self._stage)
                await asyncio.sleep(RETRY_SECONDS)
