"""The trainer's files under home. A trainer on another node works through a stand-in for this."""

import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from datastore.files import read_document, write_document
from serving.models.draft.drafter import DrafterSpec
from training.recipes.eagle3_folder import read_head

PROGRESS_FORMAT = 1


class TrainerStateStore:
    def __init__(self, home: Path, fingerprint: str) -> None:
        self._folder = home / "trainer"
        self._progress = self._folder / f"{fingerprint}.json"
        self._checkpoint = self._folder / f"{fingerprint}.safetensors"

    def read_progress(self) -> dict[str, Any] | None:
        return read_document(self._progress, PROGRESS_FORMAT)

    def write_progress(self, progress: dict[str, Any]) -> None:
        self._folder.mkdir(exist_ok=True)
        write_document(self._progress, PROGRESS_FORMAT, progress)

    def read_checkpoint(self, origin: str) -> tuple[dict[str, Tensor], dict[str, str]] | None:
        """None unless there is one that is `of` that origin."""
        try:
            with safe_open(self._checkpoint, "pt") as file:
                if (about := file.metadata() or {}).get("of") != origin:
                    return None
                return {key: file.get_tensor(key).clone() for key in file.keys()}, about  # noqa: SIM118
        except FileNotFoundError:
            return None

    def write_checkpoint(self, tensors: dict[str, Tensor], about: dict[str, str]) -> None:
        self._folder.mkdir(exist_ok=True)
        partial = self._checkpoint.with_suffix(".partial")
        try:
            save_file(tensors, partial, about)
            partial.replace(self._checkpoint)
        finally:
            partial.unlink(missing_ok=True)

    def discard_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)

    def read_start(self, drafter_spec: DrafterSpec) -> dict[str, Tensor]:
        return read_head(drafter_spec)

    def clear(self) -> None:
        """For every kind of drafter that the target has had."""
        if self._folder.exists():
            shutil.rmtree(self._folder)
