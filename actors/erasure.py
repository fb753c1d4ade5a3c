"""Erases tenants from every part in turn, and goes on trying until each has answered."""

import asyncio
import logging

from ray.exceptions import RayError

from actors.engine.client import RayEngineClient
from actors.trainer.supervisor import TrainerSupervisor, reason
from conf.schema import DEFAULT_TENANT
from datastore.home import Home
from serving.api.engine_client import UnavailableError

log = logging.getLogger(__name__)

RETRY_SECONDS = 5


class TenantEraser:
    """It is what starts the trainer, as none may run while there are traces to erase."""

    def __init__(self, home: Home, engine: RayEngineClient, trainer: TrainerSupervisor) -> None:
        self._home, self._engine, self._trainer = home, engine, trainer
        self._tenants, self._stage = home.read_erasures(), ""
        self._work = asyncio.create_task(self._erase())
        if not self._tenants:
            trainer.start()

    @property
    def progress(self) -> str | None:
        return f"erasing {', '.join(self._tenants)}: {self._stage}" if self._tenants else None

    async def erase(self, tenant: str, seconds: float) -> bool:
        tenants = sorted({*self._tenants, tenant})
        try:
            self._home.write_erasures(tenants)
        except OSError as error:
            raise UnavailableError(f"the erasure cannot be recorded: {error.strerror}") from None
        self.stop()
        self._tenants, self._work = tenants, asyncio.create_task(self._erase())
        await asyncio.wait([self._work], timeout=seconds)
        return not self._tenants

    async def finish(self) -> None:
        await asyncio.wait([self._work])

    def stop(self) -> None:
        self._work.cancel()

    async def _erase(self) -> None:
        while self._tenants:
            try:
                self._trainer.kill()
                self._stage = "waiting for the traces and indexes"
                await self._engine.ask("erase", self._tenants)
                self._stage = "waiting for the trainer and the registry"
                await self._trainer.start_by_retiring(self._tenants)
                if DEFAULT_TENANT in self._tenants:
                    self._home.log_cursors.unlink(missing_ok=True)
                self._home.write_erasures([])
                self._tenants = []
            except (RayError, OSError) as error:
                self._stage = reason(error)
                log.warning("An erasure will be tried again: %s", self._stage)
                await asyncio.sleep(RETRY_SECONDS)
