"""Reads tensors from checked GGUF files, under the names and in the order that transformers has."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from conf.errors import UserError
from serving.models.families.qwen.qwen3_5 import Qwen35Spec
from serving.models.loader.checkpoint import (
    FIRST_ROWS,
    Checkpoint,
    Part,
    dequantised,
    select_columns,
)
from serving.models.loader.gguf.blocks import QUANTISED_TYPES
from serving.models.loader.gguf.stored_tensor import StoredTensor
from serving.models.loader.model_files import overridden
from serving.ops.quant.matrix import Matrix

if TYPE_CHECKING:
    from serving.tokenizer.tokenizer import Tokenizer

INTERLEAVED_ROPE = ("llama", "mixtral", "granite", "granitemoe", "smollm3")


@dataclass(frozen=True, kw_only=True)
class GgufCheckpoint(Checkpoint):
    path: Path  # of the first file, which has the metadata
    tensors: Mapping[str, StoredTensor]
    hf_config: Mapping[str, Any] | None  # None if no config.json gives the file's rope scaling

    @property
    def is_quantised(self) -> bool:
        return any(tensor.type in QUANTISED_TYPES for tensor in self.tensors.values())

    def _read_file(self, name: str, part: Part = ()) -> Matrix:
        """Read a tensor, and undo what llama.cpp's converter did to it."""
        stored, module = self.tensors[name], name.split(".")[-2]
        rows = torch.arange(stored.shape[0])
        is_recurrent = ".linear_attn." in name
        if self.spec.model_type in INTERLEAVED_ROPE and module in ("q_proj", "k_proj"):
            # llama.cpp rotates neighbours, so its converter interleaves the halves of each head.
            rows = rows.view(-1, self.spec.head_dim // 2, 2).transpose(1, 2).flatten()
        elif is_recurrent and module not in ("norm", "out_proj"):
            values = self._value_places(len(rows))
            rows[-len(values) :] = len(rows) - len(values) + values
        matrix = stored.read(rows[part[:1]])
        if is_recurrent and module == "out_proj":
            matrix = _reordered_columns(matrix, self._value_places(matrix.shape[1]))
        elif module == "A_log":
            matrix = dequantised(matrix).float().neg().log()
        elif self.spec.norm_offset and module.endswith("norm") and not is_recurrent:
            matrix = dequantised(matrix).float() - self.spec.norm_offset
        return select_columns(matrix, part)

    def _value_places(self, count: int) -> Tensor:
        """Say where the file has each value channel, or each head if there are so few rows.

        transformers keeps a key head's value heads together, and llama.cpp takes them in turn.
        """
        assert isinstance(self.spec, Qwen35Spec)
        delta = self.spec.delta
        places = torch.arange(min(count, delta.heads * delta.value_dim))
        return (
            places.view(delta.heads // delta.key_heads, delta.key_heads, -1)
            .transpose(0, 1)
            .flatten()
        )

    def config(self) -> dict[str, Any]:
        if self.hf_config is None:
            raise UserError(f"the rope factors in {self.path} cannot be written as a config.json")
        return overridden(dict(self.hf_config), self.overrides)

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


def _reordered_columns(matrix: Matrix, places: Tensor) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix[:, places]
    is_in_order = places.equal(torch.arange(len(places)))
    return matrix if is_in_order else replace(matrix, order=places.argsort())
