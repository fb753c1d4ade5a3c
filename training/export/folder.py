"""Writes an export's folder, which appears whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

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
    """Write a version to the folder `out`, in its recipe's own form."""
    kind, weights = open_version(drafter_spec, registry, version)
    with new_folder(out, manifest_of(registry, version)) as folder:
        build_recipe(kind, TrainConfig()).export(weights, folder, topic_adapter)


def open_version(
    drafter_spec: DrafterSpec, registry: Registry, version: Version
) -> tuple[DrafterSpec, dict[str, Tensor]]:
    """Return a version's kind and its weights."""
    kind = drafter_spec.kind_of(version.tags.get("target"))
    try:
        if drafter_spec.lacks_sibling_of(version.tags.get("target", "")):
            raise BadDrafterError("it needs the draft.sibling that it was trained from")
        return kind, kind.open(load_drafter(registry, version))
    except BadDrafterError as reason:
        raise UserError(f"version {version.number} cannot be exported: {reason}") from None


def manifest_of(registry: Registry, version: Version | None) -> dict[str, Any]:
    run, number = (version.run_id, version.number) if version else (None, None)
    return {"drafter": registry.name, "run": run, "version": number}


@contextmanager
def new_folder(out: Path, manifest: dict[str, Any], private: str = "") -> Iterator[Path]:
    """Yield a folder to fill, which then becomes `out`. Only its owner may read `private`."""
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        folder = Path(scratch, "drafter")
        folder.mkdir()
        yield folder
        write_document(folder / MANIFEST, FORMAT, manifest)
        for file in folder.iterdir():  # safetensors ignores the umask
            shutil.copymode(folder / MANIFEST, file)
        if private:
            (folder / private).chmod(0o600)
        folder.rename(out)


def read_manifest(folder: Path) -> dict[str, Any] | None:
    return read_document(folder / MANIFEST, FORMAT) if folder.is_dir() else None


def origin(folder: Path) -> Origin | None:
    """Return the run and the version that a folder was exported from, if it is an export."""
    manifest = read_manifest(folder)
    return Origin(manifest["run"], manifest["version"]) if manifest and manifest["run"] else None
