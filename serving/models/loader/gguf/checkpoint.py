"""Reads tensors from checked GGUF files, under the names and in the order that transformers has."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from conf.errors import UserError
from serving.models.loader.checkpoint import (
    FIRST_ROWS,
    Checkpoint,
    Part,
    dequantised,
    select_columns,
)
from serving.models.loader.gguf.blocks import QUANTISED_TYPES
from serving.models.loader.gguf.stored_tensor import StoredTensor
from serving.ops.quant.matrix import Matrix

if TYPE_CHECKING:
    from serving.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    path: Path  # of the first file, which has the metadata
    tensors: Mapping[str, StoredTensor]
    hf_config: Mapping[str, Any] | None  # None if no config.json gives the file's rope scaling

    @property
    def is_quantised(self) -> bool:
        return any(tensor.type in QUANTISED_TYPES for tensor in self.tensors.values())

    def read(self, name: str, part: Part = ()) -> Matrix:
        stored = self.tensors[name]
        rows = torch.arange(stored.shape[0])
        if self.spec.model_type == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbours, so its converter interleaves the halves of each head.
            rows = rows.view(-1, self.spec.head_dim // 2, 2).transpose(1, 2).flatten()
        return select_columns(stored.read(rows[part[:1]]), part)

    def config(self) -> dict[str, Any]:
        if self.hf_config is None:
            raise UserError(f"the rope factors in {self.path} cannot be written as a config.json")
        return dict(self.hf_config)

    def load_tokenizer(self) -> "Tokenizer":
        # These take seconds to import, and a process that only reads weights needs none of them.
        from serving.models.loader.gguf.header import read_header
        from serving.tokenizer.gguf_vocabulary import build_tokenizer
        from serving.tokenizer.tokenizer import Tokenizer

        return Tokenizer(build_tokenizer(read_header(self.path).metadata, self.path))

    def save_config_and_tokenizer(self, folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(self.config(), indent=2) + "\n")
        self.load_tokenizer().save(folder)

    def _sample(self, name: str) -> bytes:
        return dequantised(self.read(name, FIRST_ROWS)).float().numpy().tobytes()
