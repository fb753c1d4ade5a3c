"""Exports each promoted drafter to a folder, for a server that is not ours."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from conf.errors import UserError, redact
from conf.schema import Config
from datastore.registry.model_registry import Registry, registry_errors
from serving.models.draft.drafter import DrafterSpec
from training.release.export import export, origin

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime

log = logging.getLogger(__name__)

POLL_SECONDS = 2
LATEST = "latest"


class Exporter:
    """Writes version N to `out/vN`, and points the link `out/latest` at the one being served."""

    def __init__(self, config: Config, drafter_spec: DrafterSpec, home: Path, out: Path) -> None:
        self._config = config
        self._drafter_spec = drafter_spec
        self._home = home
        self._out = out
        self._exported: int | None = None

    @contextlib.asynccontextmanager
    async def following(self, runtime: "ServingRuntime") -> AsyncIterator[None]:
        """Export each version that is served during the block, and the last one after it."""
        stop = asyncio.Event()
        polling = asyncio.create_task(self._poll(runtime, stop))
        try:
            yield
        finally:  # after a signal too
            stop.set()
            await asyncio.wait([polling])
            if not runtime.running.done():
                await runtime.stop_trainer()
                await self._export_if_new(runtime)

    def export_version(self, number: int) -> None:
        """Export a version unless it is there already, and make it the latest."""
        folder = self._out / f"v{number}"
        try:
            self._out.mkdir(exist_ok=True)
            registry = Registry(self._config.mlflow.uri, self._home, self._drafter_spec.fingerprint)
            version = registry.version(number)
            if not folder.exists():
                export(self._drafter_spec, registry, version, folder)
            elif origin(folder) != (version.run_id, number):
                raise UserError(f"{folder} is not this home's export; choose another out")
            self._point_latest_at(folder)
            self._prune(registry)
        except registry_errors() as error:
            raise UserError(redact(f"version {number} was not exported: {error}")) from None
        self._exported = number
        log.info("Exported version %d to %s", number, folder)

    async def _poll(self, runtime: "ServingRuntime", stop: asyncio.Event) -> None:
        last_warning = ""
        while not stop.is_set():
            try:
                await self._export_if_new(runtime)
            except UserError as error:  # a full disk must not end the learning
                if str(error) != last_warning:
                    last_warning = str(error)
                    log.warning("%s", last_warning)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), POLL_SECONDS)

    async def _export_if_new(self, runtime: "ServingRuntime") -> None:
        status = await runtime.engine_status()
        version = status["drafter"]["version"]
        if version and version != self._exported:
            await asyncio.to_thread(self.export_version, version)
        elif not version and self._exported:  # the only version has been rolled back
            (self._out / LATEST).unlink(missing_ok=True)
            self._exported = None

    def _point_latest_at(self, folder: Path) -> None:
        """Replace the link atomically, since another server may read it at any time."""
        link = self._out / f".{LATEST}"
        link.unlink(missing_ok=True)
        link.symlink_to(folder.name)
        link.replace(self._out / LATEST)

    def _prune(self, registry: Registry) -> None:
        """Remove the exports of versions that this registry has pruned, and nothing else."""
        registered = {version.number for version in registry.versions()}
        for folder in self._out.glob("v*"):
            if exported := origin(folder):
                run_id, number = exported
                was_pruned = folder.name == f"v{number}" and number not in registered
                if was_pruned and registry.has_run(run_id):
                    shutil.rmtree(folder)
