"""Reads tensors from a checked folder of compressed-tensors, AWQ, GPTQ or FP8 weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from safetensors import safe_open
from torch import Tensor

from serving.models.loader.checkpoint import FIRST_ROWS, Checkpoint, Part, select_columns
from serving.models.loader.quantised.folders import Scheme
from serving.ops.quant.matrix import Matrix


@dataclass(frozen=True, kw_only=True)
class QuantisedCheckpoint(Checkpoint):
    """`files` has one name for each quantised matrix, as if it were stored in floats.

    Such a name has no file if the matrix is stored only under others.
    """

    scheme: Scheme
    modules: Mapping[str, tuple[int, int]]  # the shapes of those that are quantised
    stored_files: Mapping[str, tuple[str, str]]  # like `files`, for the codes, scales and the rest

    @property
    def is_quantised(self) -> bool:
        return True

    def _read_file(self, name: str, part: Part = ()) -> Matrix:
        module = name.removesuffix(".weight")
        if module not in self.modules:
            return super()._read_file(name, part)
        matrix = self.scheme.read(module, self.modules[module], self._read_stored)
        return select_columns(matrix.rows(part[0]) if part else matrix, part)

    def _sample(self, name: str) -> bytes:
        """Take the first rows of each tensor that a matrix is stored as, without unpacking it."""
        module = name.removesuffix(".weight")
        if module not in self.modules:
            return super()._sample(name)
        names = sorted(stored for stored in self.stored_files if stored.startswith(f"{module}."))
        samples = (self._read_stored(stored, FIRST_ROWS).flatten() for stored in names)
        return b"".join(sample.view(torch.uint8).numpy().tobytes() for sample in samples)

    def _read_stored(self, name: str, part: Part = ()) -> Tensor:
        shard, stored = self.stored_files[name]
        with safe_open(self.folder / shard, "pt") as file:
            if part and file.get_slice(stored).get_shape():  # a scalar has no rows
                return file.get_slice(stored)[part].contiguous()
            return file.get_tensor(stored)
