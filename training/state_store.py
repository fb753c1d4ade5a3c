"""Reads and writes the trainer's files under home: its progress and its checkpoint."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from datastore.damaged import read_or_set_aside, set_aside
from datastore.files import write_document
from serving.models.draft.drafter import DrafterSpec
from serving.models.draft.eagle3_published import read_head

PROGRESS_FORMAT = 1


class CheckpointFile(NamedTuple):
    tensors: dict[str, Tensor]
    metadata: dict[str, str]


class TrainerStateStore:
    """All of the trainer's access to files, so that one on another node can go through a proxy.

    `kind` is added to the files' names, where a second kind of drafter shares the fingerprint.
    """

    def __init__(self, home: Path, fingerprint: str) -> None:
        self._home = home
        self._folder = home / "trainer"
        self._fingerprint = fingerprint

    def read_progress(self, kind: str = "") -> dict[str, Any] | None:
        return read_or_set_aside(self._home, self._path(kind, "json"), PROGRESS_FORMAT)

    def write_progress(self, progress: dict[str, Any], kind: str = "") -> None:
        self._folder.mkdir(exist_ok=True)
        write_document(self._path(kind, "json"), PROGRESS_FORMAT, progress)

    def read_checkpoint(self, origin: str, kind: str = "") -> CheckpointFile | None:
        """Read the checkpoint, if there is a sound one with this origin under "of"."""
        path = self._path(kind, "safetensors")
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("of") != origin:
                    return None
                names = file.keys()
                tensors = {name: file.get_tensor(name).clone() for name in names}
                return CheckpointFile(tensors, metadata)
        except FileNotFoundError:
            return None
        except SafetensorError as error:
            set_aside(self._home, path, error)
            return None

    def write_checkpoint(
        self, tensors: dict[str, Tensor], metadata: dict[str, str], kind: str = ""
    ) -> None:
        """Replace the checkpoint atomically."""
        self._folder.mkdir(exist_ok=True)
        partial = self._path(kind, "partial")
        try:
            save_file(tensors, partial, metadata)
            partial.replace(self._path(kind, "safetensors"))
        finally:
            partial.unlink(missing_ok=True)

    def discard_checkpoint(self, kind: str = "") -> None:
        self._path(kind, "safetensors").unlink(missing_ok=True)

    def read_start(self, drafter_spec: DrafterSpec) -> dict[str, Tensor]:
        """Read the head that train.start names."""
        return read_head(drafter_spec)

    def clear(self) -> None:
        """Delete the progress and checkpoints of every kind of drafter that the target has had."""
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def _path(self, kind: str, extension: str) -> Path:
        return self._folder / f"{self._fingerprint}{kind}.{extension}"
