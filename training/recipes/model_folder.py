"""Writes a distilled small model as a folder that transformers, vLLM and SGLang load."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from serving.models.draft.draft_model import FineTunedWeights
from serving.models.loader.checkpoint import Checkpoint
from serving.models.loader.hub import SMALL_FILES


def write_model(base: Checkpoint, changes: Mapping[str, Tensor], folder: Path) -> None:
    """The base's own files, names and types, with the changes merged in."""
    changed, tensors = FineTunedWeights(base, changes), {}
    for name, (_, stored) in base.files.items():
        tensor = changed.tensor(name).to(base.tensor(name).dtype)
        tensors[stored] = (tensor.T if base.spec.is_transposed(name) else tensor).contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for file in (file for pattern in SMALL_FILES for file in base.folder.glob(pattern)):
        if not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
