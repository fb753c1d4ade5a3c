"""Exports a registered version as a folder for another server. Its recipe writes the files."""

import tempfile
from pathlib import Path
from typing import NamedTuple

from conf.errors import UserError
from datastore.files import read_document, write_document
from datastore.registry.model_registry import Registry, Version
from serving.models.draft.drafter import BadDrafterError
from training.recipes.base import Recipe
from training.release.deployment import load_drafter

MANIFEST = "draftloop.json"
FORMAT = 1


class Origin(NamedTuple):
    run: str
    version: int


def export(
    recipe: Recipe,
    registry: Registry,
    version: Version,
    out: Path,
    topic_adapter: int | None = None,
) -> None:
    """Write a version to the folder `out`, which appears whole or not at all."""
    try:
        weights = recipe.drafter_spec.open(load_drafter(registry, version))
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} cannot be exported: {reason}") from None
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        folder = Path(scratch, "drafter")
        folder.mkdir()
        recipe.export(weights, folder, topic_adapter)
        manifest = {"drafter": registry.name, "run": version.run_id, "version": version.number}
        write_document(folder / MANIFEST, FORMAT, manifest)
        folder.rename(out)


def origin(folder: Path) -> Origin | None:
    """Return the run and the version that a folder was exported from, if it is an export."""
    manifest = read_document(folder / MANIFEST, FORMAT) if folder.is_dir() else None
    return Origin(manifest["run"], manifest["version"]) if manifest else None
