"""Exports each promoted drafter to a folder, for a server that is not ours."""

import asyncio
import contextlib
import logging
import shutil
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from conf.errors import UserError, redact
from conf.schema import Config
from datastore.registry.model_registry import PINNED, Registry, Version, registry_errors
from datastore.traces.store import StoreAddress
from pipeline.launch.model import OpenedModel
from pipeline.launch.storage import Storage
from pipeline.learning.server_export import ServerExporter, run_export_command
from training.export.folder import export, origin, read_manifest

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime

log = logging.getLogger(__name__)

POLL_SECONDS = 2
RETRY_SECONDS = 30
LATEST = "latest"


def exportable(config: Config) -> Config:
    """Train only what can be exported. Without a `format`, that is an EAGLE-3 head by default."""
    if config.draft.sibling not in ("auto", "none"):
        return config
    sibling = config.draft.sibling if config.format else "none"
    return replace(config, draft=replace(config.draft, sibling=sibling, mtp=False))


def exporting(
    config: Config,
    model: OpenedModel,
    storage: Storage,
    runtime: "ServingRuntime",
    out: Path | None,
) -> AbstractAsyncContextManager[None]:
    """Export each champion to `out` during a block, if there is an `out`."""
    if out is None:
        return contextlib.nullcontext()
    return Exporter(config, model, storage.address, out).following(runtime)


class Exporter:
    """Writes version N to `out/vN`, and points the link `out/latest` at the one being served.

    With a `format`, that folder holds whatever was best for that server when N was made. A new
    reserve is exported too, as the kind that is slower here may be the faster there.
    """

    def __init__(
        self, config: Config, model: OpenedModel, address: StoreAddress, out: Path
    ) -> None:
        self._config = config
        self._model = model
        self._drafter_spec = model.drafter_spec
        self._address = address
        self._out = out
        self._champion: int | None = None  # the last one that was exported
        self._reserve: int | None = None  # likewise

    @cached_property
    def _registry(self) -> Registry:
        return Registry(self._config.mlflow.uri, self._address.home, self._drafter_spec.fingerprint)

    @cached_property
    def _for_server(self) -> ServerExporter:
        return ServerExporter(self._config, self._model, self._registry, self._address)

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
            registry = self._registry
            version = registry.version(number)
            if not folder.exists():
                self._write(version, folder)
            elif origin(folder) != (version.run_id, number):
                raise UserError(f"{folder} is not this home's export; choose another out")
            self._point_latest_at(folder)
            self._prune(registry)
        except registry_errors() as error:
            raise UserError(redact(f"version {number} was not exported: {error}")) from None
        log.info("Exported version %d to %s", number, folder)
        try:
            run_export_command(self._config, folder)
        except UserError as error:
            log.warning("%s", error)

    def _write(self, version: Version, folder: Path) -> None:
        if not self._config.format:
            export(self._drafter_spec, self._registry, version, folder)
            return
        latest = self._out / LATEST
        last = read_manifest(latest) if self._config.train.freeze_shapes else None
        kind = last.get("kind") if last else None
        log.info("%s", self._for_server.export(folder, read_at=latest, occasion=version, kind=kind))

    async def _poll(self, runtime: "ServingRuntime", stop: asyncio.Event) -> None:
        last_warning = ""
        while not stop.is_set():
            pause = POLL_SECONDS
            try:
                await self._export_if_new(runtime)
            except UserError as error:  # a full disk must not end the learning
                pause = RETRY_SECONDS
                if str(error) != last_warning:
                    last_warning = str(error)
                    log.warning("%s", last_warning)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), pause)

    async def _export_if_new(self, runtime: "ServingRuntime") -> None:
        served = (await runtime.engine_status())["drafter"]["version"]
        await asyncio.to_thread(self.follow, served)

    def follow(self, served: int | None) -> None:
        """Export the served version if that has changed, and then any reserve that is newer."""
        if served and served != self._champion:
            self.export_version(served)
        elif not served and self._champion:  # the only champion has been rolled back, or erased
            self._withdraw()
        self._champion = served
        if self._config.format and self._drafter_spec.sibling:
            self._follow_reserve(served)

    def _follow_reserve(self, served: int | None) -> None:
        try:
            versions = self._registry.versions()
            alias, _ = self._registry.serving()
        except registry_errors() as error:
            raise UserError(redact(f"the versions cannot be read: {error}")) from None
        newer = [version for version in versions if version.number > (served or 0)]
        if self._reserve and not served and self._reserve not in [each.number for each in newer]:
            self._withdraw()  # it has been erased
            self._reserve = None
        # After a pin or a rollback, the export stays with the version that was chosen.
        if alias == PINNED or not newer or not all(version.is_reserve for version in newer):
            return
        if newer[-1].number != self._reserve:
            self.export_version(newer[-1].number)
            self._reserve = newer[-1].number

    def _withdraw(self) -> None:
        (self._out / LATEST).unlink(missing_ok=True)
        with contextlib.suppress(*registry_errors()):
            self._prune(self._registry)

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
