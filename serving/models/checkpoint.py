"""A checked model folder, small enough to hand to another process."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from safetensors import safe_open
from torch import Tensor

from serving.models.spec import ModelSpec


class Weights(Protocol):
    """What a decoder is built from."""

    @property
    def spec(self) -> ModelSpec: ...

    def __contains__(self, name: str) -> bool: ...

    def tensor(self, name: str) -> Tensor:
        """A matrix is [outputs, inputs]."""


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    spec: ModelSpec
    files: Mapping[str, tuple[str, str]]  # a tensor's name -> its file, and its name there
    eos: frozenset[int]
    fingerprint: str  # the same for the same weights, wherever and however they are stored

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def tensor(self, name: str) -> Tensor:
        shard, stored = self.files[name]
        # Opened for each tensor, so the file's pages leave this process with the tensor.
        with safe_open(self.folder / shard, "pt") as file:
            tensor = file.get_tensor(stored)
        return tensor.T.contiguous() if self.spec.is_transposed(name) else tensor
