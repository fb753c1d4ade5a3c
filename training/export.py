"""Exports a version for another server."""

import tempfile
from pathlib import Path

from conf.errors import UserError
from datastore.registry import Registry, Version
from serving.models.drafter import BadDrafterError
from training.champion import load_drafter
from training.course import Course


def export(
    course: Course, registry: Registry, version: Version, out: Path, adapter: int | None = None
) -> None:
    """`out` appears whole or not at all."""
    try:
        weights = course.blueprint.open(load_drafter(registry, version))
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} cannot be exported: {reason}") from None
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        (folder := Path(scratch, "drafter")).mkdir()
        course.export(weights, folder, adapter)
        folder.rename(out)
