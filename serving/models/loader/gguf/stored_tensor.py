"""Where a tensor is in a GGUF file, and how to read its rows without parsing the header again."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.loader.gguf.blocks import FLOAT_TYPES, QUANTISED_TYPES
from serving.ops.quant.matrix import Matrix


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    type: str  # such as F16 or Q4_K
    shape: tuple[int, ...]  # in torch's order
    offset: int  # from the start of the file
    size: int  # in bytes
    block_size: int  # in bytes

    def rows(self, first: int, count: int) -> "StoredTensor":
        """Describe a part of the tensor, along its first axis."""
        row_bytes = self.size // self.shape[0]
        offset = self.offset + first * row_bytes
        return replace(self, shape=(count, *self.shape[1:]), offset=offset, size=count * row_bytes)

    def read(self, rows: Tensor) -> Matrix:
        """Read these rows of a matrix, or these elements of a vector."""
        data = self._read_bytes(rows)
        if self.type in FLOAT_TYPES:
            return data.view(FLOAT_TYPES[self.type]).view(len(rows), *self.shape[1:])
        matrix = QUANTISED_TYPES[self.type](data.unflatten(1, (-1, self.block_size)))
        if not all(s.coarse.isfinite().all() for s in (matrix.scale, matrix.offset) if s):
            raise UserError(f"{self.path} is corrupt: {self.name} has a scale that is not finite")
        return matrix

    def _read_bytes(self, rows: Tensor) -> Tensor:
        """Return uint8 [rows, bytes of a row]. The file is not mapped, so no page of it stays."""
        first, last = int(rows.min()), int(rows.max())
        data = torch.empty(last + 1 - first, self.size // self.shape[0], dtype=torch.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + first * data.shape[1])
                count = file.readinto(data.numpy().data)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}") from None
        if count < data.numel():
            raise UserError(f"{self.path} is cut short, in {self.name}")
        return data if rows.equal(torch.arange(first, last + 1)) else data[rows - first]
