"""Exports a registered version as a folder for another server. Its recipe writes the files."""

import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

from conf.errors import UserError
from conf.schema import TrainConfig
from datastore.files import read_document, write_document
from datastore.registry.model_registry import Registry, Version
from serving.models.draft.drafter import BadDrafterError, DrafterSpec
from training.recipes.base import build_recipe
from training.release.deployment import load_drafter

MANIFEST = "draftloop.json"
FORMAT = 1


class Origin(NamedTuple):
    run: str
    version: int


def export(
    drafter_spec: DrafterSpec,
    registry: Registry,
    version: Version,
    out: Path,
    topic_adapter: int | None = None,
) -> None:
    """Write a version to the folder `out`, which appears whole or not at all."""
    kind = drafter_spec.kind_of(version.tags.get("target"))
    try:
        if drafter_spec.lacks_sibling_of(version.tags.get("target", "")):
            raise BadDrafterError("it needs the draft.sibling that it was trained from")
        weights = kind.open(load_drafter(registry, version))
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} cannot be exported: {reason}") from None
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        folder = Path(scratch, "drafter")
        folder.mkdir()
        build_recipe(kind, TrainConfig()).export(weights, folder, topic_adapter)
        manifest = {"drafter": registry.name, "run": version.run_id, "version": version.number}
        write_document(folder / MANIFEST, FORMAT, manifest)
        for file in folder.iterdir():  # safetensors ignores the umask
            shutil.copymode(folder / MANIFEST, file)
        folder.rename(out)


def origin(folder: Path) -> Origin | None:
    """Return the run and the version that a folder was exported from, if it is an export."""
    manifest = read_document(folder / MANIFEST, FORMAT) if folder.is_dir() else None
    return Origin(manifest["run"], manifest["version"]) if manifest else None
