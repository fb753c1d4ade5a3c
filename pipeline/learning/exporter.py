"""Exports each champion to a folder, for a server that is not ours."""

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
from training.recipes.base import build_recipe
from training.release.export import export, origin

if TYPE_CHECKING:
    from actors.runtime import ServingRuntime

log = logging.getLogger(__name__)

POLL_SECONDS = 2
LATEST = "latest"


class Exporter:
    """`out/vN` is version N, and the link `out/latest` follows the one being served."""

    def __init__(
        self, config: Config, drafter_spec: DrafterSpec, home: Path, out: Path | None
    ) -> None:
        self._config, self._drafter_spec, self._home, self._out = config, drafter_spec, home, out
        self._published: int | None = None

    @contextlib.asynccontextmanager
    async def following(self, runtime: "ServingRuntime") -> AsyncIterator[None]:
        ending = asyncio.Event()

        async def check() -> None:
            version = (await runtime.engine_status())["drafter"]["version"]
            if self._out and version and version != self._published:
                await asyncio.to_thread(self._publish, self._out, version)

        async def keep_checking() -> None:
            last = ""
            while self._out and not ending.is_set():
                try:
                    await check()
                except UserError as error:  # a full disk must not end the learning
                    if str(error) != last:
                        log.warning("%s", last := str(error))
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(ending.wait(), POLL_SECONDS)

        checking = asyncio.create_task(keep_checking())
        try:
            yield
        finally:
            ending.set()
            await asyncio.wait([checking])
            if (
                self._out and not runtime.running.done()
            ):  # the last champion too, even after a signal
                await runtime.stop_trainer()
                await check()

    def _publish(self, out: Path, number: int) -> None:
        config, folder = self._config, out / f"v{number}"
        try:
            out.mkdir(exist_ok=True)
            registry = Registry(config.mlflow.uri, self._home, self._drafter_spec.fingerprint)
            version, recipe = (
                registry.version(number),
                build_recipe(self._drafter_spec, config.train),
            )
            if not folder.exists():
                export(recipe, registry, version, folder)
            elif origin(folder) != (version.run_id, number):
                raise UserError(f"{folder} is not this home's export; choose another out")
            (link := out / f".{LATEST}").unlink(missing_ok=True)
            link.symlink_to(folder.name)
            link.replace(out / LATEST)
            _prune(out, registry)
        except registry_errors() as error:
            raise UserError(redact(f"version {number} was not exported: {error}")) from None
        self._published = number
        log.info("Exported version %d to %s", number, folder)


def _prune(out: Path, registry: Registry) -> None:
    """Removes the exports of versions that this registry has pruned, and nothing else."""
    held = {version.number for version in registry.versions()}
    for folder in out.glob("v*"):
        run, number = origin(folder) or ("", 0)
        if folder.name == f"v{number}" and number not in held and registry.has_run(run):
            shutil.rmtree(folder)
