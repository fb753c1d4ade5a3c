"""A checked model folder, small enough to hand to another process."""

from dataclasses import dataclass
from pathlib import Path

from safetensors import safe_open
from torch import Tensor

from serving.models.spec import ModelSpec


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    spec: ModelSpec
    files: dict[str, str]  # tensor name -> file name
    eos: frozenset[int]
    fingerprint: str  # the same for the same weights, wherever and however they are stored

    def tensor(self, name: str) -> Tensor:
        # Opened for each tensor, so the file's pages leave this process with the tensor.
        with safe_open(self.folder / self.files[name], "pt") as file:
            return file.get_tensor(name)
