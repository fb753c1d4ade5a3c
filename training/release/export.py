"""Exports a version for another server."""

import tempfile
from pathlib import Path

from conf.errors import UserError
from datastore.files import read_document, write_document
from datastore.registry.model_registry import Registry, Version
from serving.models.draft.drafter import BadDrafterError
from training.recipes.base import Recipe
from training.release.deployment import load_drafter

LABEL, FORMAT = "draftloop.json", 1


def export(
    recipe: Recipe, registry: Registry, version: Version, out: Path, adapter: int | None = None
) -> None:
    """`out` appears whole or not at all."""
    try:
        weights = recipe.drafter_spec.open(load_drafter(registry, version))
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} cannot be exported: {reason}") from None
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        (folder := Path(scratch, "drafter")).mkdir()
        recipe.export(weights, folder, adapter)
        about = {"drafter": registry.name, "run": version.run_id, "version": version.number}
        write_document(folder / LABEL, FORMAT, about)
        folder.rename(out)


def origin(folder: Path) -> tuple[str, int] | None:
    """The run and the version that a folder is the export of, if it is one."""
    about = read_document(folder / LABEL, FORMAT) if folder.is_dir() else None
    return (about["run"], about["version"]) if about else None
